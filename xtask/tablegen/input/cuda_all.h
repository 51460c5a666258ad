/* Declares the older versions and the per-thread variants of each function too. */
#define __CUDA_API_VERSION_INTERNAL

#include <stdint.h>
typedef uint32_t VdpDevice, VdpVideoSurface, VdpOutputSurface;
typedef int VdpGetProcAddress(void);

#include <cuda.h>
#include <cudaEGL.h>
#include <cudaGL.h>
#include <cudaProfiler.h>
#include <cudaVDPAU.h>
