/* Opens libamdhip64 after the start, calls it, and prints the trace that it expects. It needs no device. */
#include "expectations.h"
#include <dlfcn.h>

struct Dim3 {
    unsigned x, y, z;
};
struct Extent {
    size_t width, height, depth;
};

int main(int argc, char **argv) {
    void *hip = dlopen(argv[1], RTLD_NOW);
    if (!hip)
        return fprintf(stderr, "%s\n", dlerror()), 1;
#define IMPORT(name, ...) int (*name)(__VA_ARGS__) = dlsym(hip, #name)
    IMPORT(hipInit, unsigned);
    IMPORT(hipGetDeviceCount, int *);
    IMPORT(hipRuntimeGetVersion, int *);
    IMPORT(hipSetDevice, int);
    IMPORT(hipMalloc, void **, size_t);
    IMPORT(hipMalloc3D, void *, struct Extent);
    IMPORT(hipMemAllocPitch, void **, size_t *, size_t, size_t, unsigned);
    IMPORT(hipMemcpy_spt, void *, const void *, size_t, int);
    IMPORT(hipModuleLoad, void **, const char *);
    IMPORT(hipLaunchKernel, const void *, struct Dim3, struct Dim3, void **, size_t, void *);
    IMPORT(hiprtcVersion, int *, int *);

    int number = 0, minor = 0;
    void *pointer = NULL, *pitched[4];
    size_t pitch = 0;
    TRY(hipInit, (0), "flags=u", 0);
    TRY(hipGetDeviceCount, (&number), "count>i", number);
    TRY(hipRuntimeGetVersion, (&number), "runtimeVersion>i", number);
    TRY(hiprtcVersion, (&number, &minor), "major>i minor>i", number, minor);
    TRY(hipSetDevice, (3), "deviceId=i", 3);
    TRY(hipMalloc, (&pointer, 4096), "ptr>p size=z", pointer, (size_t)4096);
    TRY(hipMalloc3D, (pitched, (struct Extent){64, 5, 6}), "pitchedDevPtr>j extent=j", "null",
        "{\"width\":64,\"height\":5,\"depth\":6}");
    TRY(hipMemAllocPitch, (&pointer, &pitch, 64, 8, 4), "dptr>p pitch>z widthInBytes=z height=z elementSizeBytes=u",
        pointer, pitch, (size_t)64, (size_t)8, 4);
    TRY(hipMemcpy_spt, (&number, &minor, 4, 0), "dst=p src=p sizeBytes=z kind=s", &number, &minor, (size_t)4,
        "hipMemcpyHostToHost");
    TRY(hipModuleLoad, (&pointer, "/no/such/file.co"), "module>p fname=s", pointer, "/no/such/file.co");
    TRY(hipLaunchKernel, (&number, (struct Dim3){2, 3, 4}, (struct Dim3){5, 6, 7}, pitched, 88, NULL),
        "function_address=p numBlocks=j dimBlocks=j args=p sharedMemBytes=z stream=p", &number,
        json("{\"x\":%d,\"y\":3,\"z\":4}", 2), "{\"x\":5,\"y\":6,\"z\":7}", pitched, (size_t)88, NULL);
}
