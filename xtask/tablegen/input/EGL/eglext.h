/* What cudaEGL.h needs from the EGL extensions. */
typedef void *EGLImageKHR, *EGLStreamKHR, *EGLSyncKHR;
