/* A stand-in for libnccl, after NCCL 2.28's source: a collective only queues a kernel, and in a group that happens at
 * the group's end. Nothing is sent, and no rank waits for another. */
#include "nccl.h"
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

#define MARKER 0x0280028002800280
#define KERNEL "ncclDevKernel_Generic"

enum { BROADCAST, ALL_REDUCE = 4, KINDS };

/* The last three members have the real ones' names, since the real library has debug information. */
struct ncclComm {
    uint64_t start_marker;
    Handle kernel;
    int is_blocking;
    char channels_and_graphs[1 << 20];
    uint64_t magic, hash;
    int rank, size, device, nvml_device, capability, least_capability, greatest_capability;
    uint64_t seqNumber[KINDS];
    void *profiler;
    uint64_t endMagic;
};

/* The real one lists its communicators for its RAS subsystem. */
__attribute__((visibility("hidden"))) Communicator *ncclComms;
__attribute__((visibility("hidden"))) int nNcclComms;
__attribute__((visibility("hidden"))) char ncclLastError[1024];

static __thread int group_depth;
static __thread Communicator grouped;

int ncclGetVersion(int *version) {
    *version = 22809;
    return 0;
}

int ncclGetUniqueId(UniqueId *id) {
    memset(id, 0, sizeof *id);
    return getrandom(id, 16, 0) != 16;
}

int ncclCommInitRankConfig(Communicator *made, int size, UniqueId id, int rank, Config *config) {
    static const char ptx[] = ".version 7.0\n.target sm_52\n.address_size 64\n.visible .entry " KERNEL "() { ret; }\n";
    Communicator self = *made = calloc(1, sizeof *self);
    self->start_marker = self->endMagic = MARKER;
    self->is_blocking = !config || config->blocking;
    memcpy(&self->magic, id.bytes, 8);
    self->hash = (self->magic * 0x9e3779b97f4a7c15 | 1ull << 62) & ~(1ull << 61);
    self->rank = rank;
    self->size = size;
    self->capability = self->least_capability = self->greatest_capability = 90;
    ncclComms = realloc(ncclComms, (nNcclComms + 1) * sizeof *ncclComms);
    ncclComms[nNcclComms++] = self;
    Handle module;
    if (cuModuleLoadData(&module, ptx) || cuModuleGetFunction(&self->kernel, module, KERNEL))
        return 1;
    return self->is_blocking ? 0 : NCCL_IN_PROGRESS;
}

int ncclCommDestroy(Communicator communicator) {
    communicator->start_marker = communicator->endMagic = 0;
    communicator->rank = communicator->size = -1;
    return 0;
}

static int launch(Communicator communicator) {
    if (cuLaunchKernel(communicator->kernel, 1, 1, 1, 32, 1, 1, 0, NULL, NULL, NULL))
        return 1;
    return communicator->is_blocking ? 0 : NCCL_IN_PROGRESS;
}

static int enqueue(Communicator communicator, int kind, int datatype) {
    if (datatype >= NCCL_DATATYPES) {
        const char *name = kind == BROADCAST ? "Broadcast" : "AllReduce";
        snprintf(ncclLastError, sizeof ncclLastError, "%s : invalid type %d", name, datatype);
        return NCCL_INVALID_ARGUMENT;
    }
    communicator->seqNumber[kind]++;
    if (group_depth == 0)
        return launch(communicator);
    grouped = communicator;
    return 0;
}

int ncclGroupStart(void) {
    group_depth++;
    return 0;
}

int ncclGroupEnd(void) {
    if (--group_depth > 0 || !grouped)
        return 0;
    Communicator communicator = grouped;
    grouped = NULL;
    return launch(communicator);
}

int ncclAllReduce(const void *from, void *to, size_t count, int datatype, int operator, Communicator communicator,
                  Handle stream) {
    return enqueue(communicator, ALL_REDUCE, datatype);
}

int ncclBroadcast(const void *from, void *to, size_t count, int datatype, int root, Communicator communicator,
                  Handle stream) {
    return enqueue(communicator, BROADCAST, datatype);
}

int ncclBcast(void *buffer, size_t count, int datatype, int root, Communicator communicator, Handle stream) {
    return ncclBroadcast(buffer, buffer, count, datatype, root, communicator, stream);
}

/* Every export of the real one has a second name, for profilers. */
__attribute__((visibility("default"))) extern typeof(ncclAllReduce) pncclAllReduce
    __attribute__((alias("ncclAllReduce")));
