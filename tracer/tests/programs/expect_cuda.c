/* Calls the driver functions that people wrap by hand, and more, and prints the trace that it expects.
 * It carries on whatever they return, so it also runs on a real driver that has no device. */
#define _GNU_SOURCE
#include "driver.h"
#include "expectations.h"
#include <stdint.h>
#include <sys/mman.h>

static char ptx[] = ".version 7.0\n.target sm_52\n.address_size 64\n"
                    ".visible .global .u32 counter;\n"
                    ".visible .entry idle(.param .u32 n) {\n  ret;\n}\n";
static Handle context, module, function, stream;

/* A string whose NUL is the last byte before an unmapped page. */
static const char *against_guard(const char *text) {
    char *pages = mmap(NULL, 8192, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    munmap(pages + 4096, 4096);
    return strcpy(pages + 4095 - strlen(text), text);
}

static void on_stream(Handle stream, int status, void *data) {}

static void devices(void) {
    int number = 0, minor = 0;
    size_t bytes = 0;
    char text[64] = "";
    const char *name = "";
    struct DeviceProperties p = {0};
    TRY(cuDeviceGetCount, (&number), "count>i", number);
    TRY(cuInit, (0), "Flags=u", 0);
    TRY(cuDriverGetVersion, (&number), "driverVersion>i", number);
    TRY(cuGetErrorName, (209, &name), "error=s pStr>s", "CUDA_ERROR_NO_BINARY_FOR_GPU", name);
    TRY(cuGetErrorString, (2, &name), "error=s pStr>s", "CUDA_ERROR_OUT_OF_MEMORY", name);
    TRY(cuDeviceGetCount, (&number), "count>i", number);
    TRY(cuDeviceGet, (&number, -7), "device>i ordinal=i", number, -7);
    TRY(cuDeviceGet, (&number, 0), "device>i ordinal=i", number, 0);
    TRY(cuDeviceGetName, (text, 64, 0), "name>s len=i dev=i", text, 64, 0);
    TRY(cuDeviceGetPCIBusId, (text, 64, 0), "pciBusId>s len=i dev=i", text, 64, 0);
    TRY(cuDeviceGetAttribute, (&number, 10, 0), "pi>i attrib=s dev=i", number, "CU_DEVICE_ATTRIBUTE_WARP_SIZE", 0);
    TRY(cuDeviceGetAttribute, (&number, 9999, 0), "pi>i attrib=i dev=i", number, 9999, 0);
    TRY(cuDeviceComputeCapability, (&number, &minor, 0), "major>i minor>i dev=i", number, minor, 0);
    TRY(cuDeviceTotalMem_v2, (&bytes, 0), "bytes>z dev=i", bytes, 0);
    TRY(cuDeviceCanAccessPeer, (&number, 0, 0), "canAccessPeer>i dev=i peerDev=i", number, 0, 0);
    TRY(cuDeviceGetProperties, (&p, 0), "prop>j dev=i",
        json("{\"maxThreadsPerBlock\":%d,\"maxThreadsDim\":[%d,%d,%d],\"maxGridSize\":[%d,%d,%d],"
             "\"sharedMemPerBlock\":%d,\"totalConstantMemory\":%d,\"SIMDWidth\":%d,\"memPitch\":%d,"
             "\"regsPerBlock\":%d,\"clockRate\":%d,\"textureAlign\":%d}",
             p.max_threads, p.max_block[0], p.max_block[1], p.max_block[2], p.max_grid[0], p.max_grid[1],
             p.max_grid[2], p.shared, p.constant, p.simd, p.pitch, p.registers, p.clock, p.alignment),
        0);
}

static void contexts(void) {
    Handle primary = NULL, current = NULL;
    unsigned flags = 0;
    int number = 0;
    TRY(cuDevicePrimaryCtxSetFlags, (0, 4), "dev=i flags=u", 0, 4);
    TRY(cuDevicePrimaryCtxRetain, (&primary, 0), "pctx>p dev=i", primary, 0);
    TRY(cuDevicePrimaryCtxGetState, (0, &flags, &number), "dev=i flags>u active>i", 0, flags, number);
    TRY(cuCtxCreate_v2, (&context, 0, 0), "pctx>p flags=u dev=i", context, 0, 0);
    TRY(cuCtxPushCurrent_v2, (primary), "ctx=p", primary);
    TRY(cuCtxPopCurrent_v2, (&current), "pctx>p", current);
    TRY(cuCtxEnablePeerAccess, (primary, 0), "peerContext=p Flags=u", primary, 0);
    TRY(cuDevicePrimaryCtxRelease, (0), "dev=i", 0);
    TRY(cuCtxSetCurrent, (context), "ctx=p", context);
    TRY(cuCtxGetCurrent, (&current), "pctx>p", current);
    TRY(cuCtxGetDevice, (&number), "device>i", number);
    TRY(cuCtxGetApiVersion, (context, &flags), "ctx=p version>u", context, flags);
    TRY(cuCtxSetSharedMemConfig, (1), "config=s", "CU_SHARED_MEM_CONFIG_FOUR_BYTE_BANK_SIZE");
    TRY(cuCtxGetSharedMemConfig, (&number), "pConfig>s", number == 1 ? "CU_SHARED_MEM_CONFIG_FOUR_BYTE_BANK_SIZE" : "?");
    TRY(cuStreamCreate, (&stream, 1), "phStream>p Flags=u", stream, 1);
}

static void code(void) {
    static char log[256];
    int options[] = {JIT_ERROR_LOG, JIT_ERROR_LOG_BYTES};
    void *values[] = {log, (void *)sizeof log}, *cubin = NULL;
    const char *options_json = "[\"CU_JIT_ERROR_LOG_BUFFER\",\"CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES\"]";
    Handle link = NULL, other = NULL;
    DevicePointer address = 0;
    size_t bytes = 0;
    TRY(cuModuleLoadDataEx, (&module, ptx, 2, options, values), "module>p image=p numOptions=u options=j optionValues=j",
        module, ptx, 2, options_json, json("[\"%p\",\"0x100\"]", log));
    TRY(cuModuleGetFunction, (&function, module, against_guard("idle")), "hfunc>p hmod=p name=s", function, module, "idle");
    TRY(cuModuleGetGlobal_v2, (&address, &bytes, module, "counter"), "dptr>p bytes>z hmod=p name=s", address, bytes,
        module, "counter");
    TRY(cuModuleLoad, (&other, "/no/such/file.ptx"), "module>p fname=s", other, "/no/such/file.ptx");
    TRY(cuModuleLoadFatBinary, (&other, ptx), "module>p fatCubin=p", other, ptx);
    TRY(cuLinkCreate_v2, (0, NULL, NULL, &link), "numOptions=u options=j optionValues=j stateOut>p", 0, "[]", "[]", link);
    TRY(cuLinkAddData_v2, (link, INPUT_PTX, ptx, sizeof ptx, "idle.ptx", 0, NULL, NULL),
        "state=p type=s data=p size=z name=s numOptions=u options=j optionValues=j", link, "CU_JIT_INPUT_PTX", ptx,
        sizeof ptx, "idle.ptx", 0, "[]", "[]");
    TRY(cuLinkComplete, (link, &cubin, &bytes), "state=p cubinOut>p sizeOut>z", link, cubin, bytes);
    TRY(cuModuleLoadData, (&other, cubin), "module>p image=p", other, cubin);
    TRY(cuLinkDestroy, (link), "state=p", link);
    TRY(cuModuleUnload, (other), "hmod=p", other);
}

static void launches(void) {
    int number = 0, block = 0;
    void *parameters[] = {&number};
    const char *shape = "f=p gridDimX=u gridDimY=u gridDimZ=u blockDimX=u blockDimY=u blockDimZ=u sharedMemBytes=u "
                        "hStream=p kernelParams=p extra=p";
    struct LaunchAttribute cluster = {.id = 4, .value = {2, 1, 1}};
    struct LaunchConfig config = {{8, 3, 2}, {16, 4, 2}, 512, stream, &cluster, 1};
    TRY(cuFuncGetAttribute, (&number, 0, function), "pi>i attrib=s hfunc=p", number,
        "CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK", function);
    TRY(cuFuncSetCacheConfig, (function, 2), "hfunc=p config=s", function, "CU_FUNC_CACHE_PREFER_L1");
    TRY(cuOccupancyMaxActiveBlocksPerMultiprocessor, (&number, function, 128, 64),
        "numBlocks>i func=p blockSize=i dynamicSMemSize=z", number, function, 128, (size_t)64);
    TRY(cuOccupancyMaxPotentialBlockSize, (&number, &block, function, NULL, 32, 256),
        "minGridSize>i blockSize>i func=p blockSizeToDynamicSMemSize=p dynamicSMemSize=z blockSizeLimit=i", number,
        block, function, NULL, (size_t)32, 256);
    TRY(cuLaunchKernel, (function, 2, 3, 4, 5, 6, 7, 8, stream, parameters, NULL), shape, function, 2, 3, 4, 5, 6, 7, 8,
        stream, parameters, NULL);
    TRY(cuLaunchKernel_ptsz, (function, 9, 1, 1, 32, 1, 1, 0, NULL, parameters, NULL), shape, function, 9, 1, 1, 32, 1,
        1, 0, NULL, parameters, NULL);
    TRY(cuLaunchKernelEx, (&config, function, parameters, NULL), "config=j f=p kernelParams=p extra=p",
        json("{\"gridDimX\":8,\"gridDimY\":3,\"gridDimZ\":2,\"blockDimX\":16,\"blockDimY\":4,\"blockDimZ\":2,"
             "\"sharedMemBytes\":512,\"hStream\":\"0x%zx\",\"attrs\":[{\"id\":\"CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION\","
             "\"value\":{\"x\":2,\"y\":1,\"z\":1}}],\"numAttrs\":1}",
             (size_t)stream),
        function, parameters, NULL);
    TRY(cuFuncSetBlockShape, (function, 8, 4, 2), "hfunc=p x=i y=i z=i", function, 8, 4, 2);
    TRY(cuFuncSetSharedSize, (function, 96), "hfunc=p bytes=u", function, 96);
    TRY(cuParamSetv, (function, 0, &number, 4), "hfunc=p offset=i ptr=p numbytes=u", function, 0, &number, 4);
    TRY(cuParamSetSize, (function, 4), "hfunc=p numbytes=u", function, 4);
    TRY(cuLaunchGrid, (function, 5, 6), "f=p grid_width=i grid_height=i", function, 5, 6);
    TRY(cuCtxSynchronize, (), "");
}

static void memory(void) {
    static char registered[8192] __attribute__((aligned(4096)));
    DevicePointer device = 0, managed = 0, base = 0;
    void *host = NULL, *mapped = NULL;
    size_t bytes = 0, total = 0;
    unsigned flags = 0;
    TRY(cuMemAlloc_v2, (&device, 4096), "dptr>p bytesize=z", device, (size_t)4096);
    TRY(cuMemAlloc_v2, (&base, 1ull << 40), "dptr>p bytesize=z", base, 1ull << 40);
    TRY(cuMemAllocManaged, (&managed, 8192, 1), "dptr>p bytesize=z flags=u", managed, (size_t)8192, 1);
    TRY(cuMemAllocHost_v2, (&host, 1024), "pp>p bytesize=z", host, (size_t)1024);
    TRY(cuMemHostAlloc, (&mapped, 2048, 2), "pp>p bytesize=z Flags=u", mapped, (size_t)2048, 2);
    TRY(cuMemHostGetFlags, (&flags, mapped), "pFlags>u p=p", flags, mapped);
    TRY(cuMemHostGetDevicePointer_v2, (&base, mapped, 0), "pdptr>p p=p Flags=u", base, mapped, 0);
    TRY(cuMemHostRegister, (registered, 8192, 0), "p=p bytesize=z Flags=u", registered, (size_t)8192, 0);
    TRY(cuMemHostUnregister, (registered), "p=p", registered);
    TRY(cuMemGetAddressRange_v2, (&base, &bytes, device + 8), "pbase>p psize>z dptr=p", base, bytes, device + 8);
    TRY(cuMemGetInfo_v2, (&bytes, &total), "free>z total>z", bytes, total);
    TRY(cuPointerGetAttribute, (&flags, 2, device), "data>u attribute=s ptr=p", flags, "CU_POINTER_ATTRIBUTE_MEMORY_TYPE",
        device);
    TRY(cuMemcpyHtoD_v2, (device, registered, 100), "dstDevice=p srcHost=p ByteCount=z", device, registered, (size_t)100);
    TRY(cuMemcpyDtoH_v2, (host, device, 200), "dstHost=p srcDevice=p ByteCount=z", host, device, (size_t)200);
    TRY(cuMemcpyDtoDAsync_v2, (device + 512, device, 300, stream), "dstDevice=p srcDevice=p ByteCount=z hStream=p",
        device + 512, device, (size_t)300, stream);
    TRY(cuMemcpyDtoD, (0x1000, 0x2000, 16), "dstDevice=s srcDevice=s ByteCount=u", "0x1000", "0x2000", 16);
    TRY(cuMemcpyDtoHAsync, (host, 0x2000, 16, stream), "dstHost=p srcDevice=s ByteCount=u hStream=p", host, "0x2000", 16,
        stream);
    TRY(cuMemcpyHtoDAsync, (0x1000, host, 16, stream), "dstDevice=s srcHost=p ByteCount=u hStream=p", "0x1000", host, 16,
        stream);
    TRY(cuMemsetD8_v2, (device, 0xfe, 10), "dstDevice=p uc=u N=z", device, 0xfe, (size_t)10);
    TRY(cuMemsetD32_v2, (device, 0xfffffffe, 11), "dstDevice=p ui=u N=z", device, 0xfffffffe, (size_t)11);
    TRY(cuMemsetD8Async, (device, 1, 12, stream), "dstDevice=p uc=u N=z hStream=p", device, 1, (size_t)12, stream);
    TRY(cuMemsetD32Async, (device, 2, 13, stream), "dstDevice=p ui=u N=z hStream=p", device, 2, (size_t)13, stream);
    TRY(cuMemFreeHost, (host), "p=p", host);
    TRY(cuMemFree_v2, (device), "dptr=p", device);
}

static void streams(void) {
    Handle start = NULL, end = NULL;
    float elapsed = 0;
    TRY(cuEventCreate, (&start, 0), "phEvent>p Flags=u", start, 0);
    TRY(cuEventCreate, (&end, 1), "phEvent>p Flags=u", end, 1);
    TRY(cuEventRecord, (start, stream), "hEvent=p hStream=p", start, stream);
    TRY(cuStreamAddCallback, (stream, on_stream, &elapsed, 0), "hStream=p callback=p userData=p flags=u", stream,
        on_stream, &elapsed, 0);
    TRY(cuEventRecord, (end, stream), "hEvent=p hStream=p", end, stream);
    TRY(cuStreamWaitEvent, (NULL, end, 0), "hStream=p hEvent=p Flags=u", NULL, end, 0);
    TRY(cuEventSynchronize, (end), "hEvent=p", end);
    TRY(cuEventQuery, (end), "hEvent=p", end);
    TRY(cuEventElapsedTime, (&elapsed, start, end), "pMilliseconds>f hStart=p hEnd=p", elapsed, start, end);
    TRY(cuStreamSynchronize, (stream), "hStream=p", stream);
    TRY(cuStreamQuery, (stream), "hStream=p", stream);
    TRY(cuEventDestroy_v2, (start), "hEvent=p", start);
    TRY(cuStreamDestroy_v2, (stream), "hStream=p", stream);
}

int main(void) {
    devices();
    contexts();
    code();
    launches();
    memory();
    streams();
    TRY(cuCtxDestroy_v2, (context), "ctx=p", context);
}
