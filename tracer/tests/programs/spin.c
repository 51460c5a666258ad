/* `spin THREADS CALLS launch|version [NS]` calls flat out, and prints the nanoseconds that a call took a thread.
 * It works for NS after each call, as a real driver would within it.
 * The kernel's name is as long as PyTorch's usual ones. Without a GPU, a real driver refuses each launch. */
#include "driver.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#define KERNEL "_ZN2at6native29vectorized_elementwise_kernelILi4ENS0_15CUDAFunctor_addIfEESt5arrayIPcLm3EEEEviT0_T1_"

static Handle context, function;
static long calls, work_ns;
static int launches;

static double now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static void work(void) {
    for (double start = now_ns(); now_ns() - start < work_ns;) {
    }
}

static void *spin(void *unused) {
    int version;
    cuCtxSetCurrent(context);
    for (long i = 0; i < calls; i++) {
        launches ? cuLaunchKernel(function, 128, 1, 1, 256, 1, 1, 0, NULL, NULL, NULL) : cuDriverGetVersion(&version);
        if (work_ns)
            work();
    }
    return NULL;
}

int main(int argc, char **argv) {
    Handle module;
    int count = atoi(argv[1]);
    pthread_t threads[count];
    calls = atol(argv[2]), launches = *argv[3] == 'l', work_ns = argc > 4 ? atol(argv[4]) : 0;
    if (!cuInit(0) && !cuCtxCreate_v2(&context, 0, 0) &&
        !cuModuleLoadData(&module, ".version 7.0\n.target sm_52\n.address_size 64\n.visible .entry " KERNEL "() {\n  ret;\n}\n"))
        cuModuleGetFunction(&function, module, KERNEL);
    double start = now_ns();
    for (int i = 0; i < count; i++)
        pthread_create(threads + i, NULL, spin, NULL);
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
    printf("%.1f\n", (now_ns() - start) / calls);
}
