/* The sample that `cargo xtask demo` traces: it links, loads, launches, allocates, and has one load that fails. */
#include "driver.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PTX(target) ".version 7.0\n.target " target "\n.address_size 64\n"
#define MUST(call)                                                                                                     \
    do {                                                                                                               \
        int code = call;                                                                                               \
        if (code) {                                                                                                    \
            fprintf(stderr, "demo: %s gave %d\n", #call, code);                                                        \
            exit(1);                                                                                                   \
        }                                                                                                              \
    } while (0)

static char kernel_ptx[] = PTX("sm_52") ".extern .func mark(.param .u64 p);\n"
                                        ".visible .entry _Z4fillPi(.param .u64 p) {\n"
                                        "  .reg .b64 %rd;\n"
                                        "  .param .u64 argument;\n"
                                        "  ld.param.u64 %rd, [p];\n"
                                        "  st.param.u64 [argument], %rd;\n"
                                        "  call mark, (argument);\n"
                                        "  ret;\n"
                                        "}\n";
static char helper_ptx[] = PTX("sm_52") ".visible .func mark(.param .u64 p) {\n"
                                        "  .reg .b64 %rd;\n"
                                        "  ld.param.u64 %rd, [p];\n"
                                        "  st.global.u32 [%rd], 42;\n"
                                        "  ret;\n"
                                        "}\n";
/* The kernel calls a helper that was never linked in. */
static const char *const unlinked_ptx = kernel_ptx;

int main(int argc, char **argv) {
    Handle context, link, module, function, broken;
    MUST(cuInit(0));
    if (argc > 1 && !strcmp(argv[1], "--probe"))
        return 0;
    int version, major, minor;
    MUST(cuDriverGetVersion(&version));
    MUST(cuDeviceComputeCapability(&major, &minor, 0));
    MUST(cuCtxCreate_v2(&context, 0, 0));

    void *cubin;
    size_t cubin_bytes;
    MUST(cuLinkCreate_v2(0, NULL, NULL, &link));
    MUST(cuLinkAddData_v2(link, INPUT_PTX, kernel_ptx, sizeof kernel_ptx, "fill.ptx", 0, NULL, NULL));
    MUST(cuLinkAddData_v2(link, INPUT_PTX, helper_ptx, sizeof helper_ptx, "mark.ptx", 0, NULL, NULL));
    MUST(cuLinkComplete(link, &cubin, &cubin_bytes));
    MUST(cuModuleLoadData(&module, cubin));
    MUST(cuLinkDestroy(link));
    MUST(cuModuleGetFunction(&function, module, "_Z4fillPi"));

    DevicePointer result, scratch;
    void *parameters[] = {&result};
    MUST(cuMemAlloc_v2(&result, 1 << 20));
    MUST(cuMemAlloc_v2(&scratch, 16 << 20));
    for (int i = 0; i < 3; i++)
        MUST(cuLaunchKernel(function, 4, 1, 1, 128, 1, 1, 0, NULL, parameters, NULL));
    MUST(cuCtxSynchronize());
    MUST(cuMemFree_v2(scratch));

    return cuModuleLoadData(&broken, unlinked_ptx) == SUCCESS;
}
