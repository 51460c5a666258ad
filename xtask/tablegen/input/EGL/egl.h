/* What cudaEGL.h needs from EGL. */
typedef int EGLint;
