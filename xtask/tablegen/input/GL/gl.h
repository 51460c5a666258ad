/* What cudaGL.h needs from OpenGL. */
typedef unsigned int GLuint, GLenum;
