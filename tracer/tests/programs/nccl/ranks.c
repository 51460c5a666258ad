/* Two ranks, each in a process of its own, act out the scene that the argument names. */
#include "nccl.h"
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static pthread_barrier_t *both;
static Communicator communicator;

static void all_reduce(int datatype) { ncclAllReduce(NULL, NULL, 1024, datatype, NCCL_SUM, communicator, NULL); }

/* On a GPU, the wait lasts until the other rank has come too. */
static void step(void) {
    all_reduce(NCCL_FLOAT32);
    pthread_barrier_wait(both);
    cuStreamSynchronize(NULL);
}

static void await_line(void) {
    puts("ready");
    fflush(stdout);
    getchar();
}

static void act(const char *scene, int rank) {
    step();
    if (!strcmp(scene, "one-refused")) {
        ncclGroupStart();
        all_reduce(NCCL_FLOAT32);
        ncclBcast(NULL, 8, NCCL_FLOAT32, 0, communicator, NULL);
        ncclGroupEnd();
        all_reduce(NCCL_DATATYPES);
    } else if (!strcmp(scene, "refused-late")) {
        for (int i = 0; i < 200; i++)
            all_reduce(NCCL_FLOAT32);
        all_reduce(NCCL_DATATYPES);
    } else if (!strncmp(scene, "different", 9)) {
        if (rank == 0)
            all_reduce(NCCL_FLOAT32);
        else
            ncclBroadcast(NULL, NULL, 1024, NCCL_FLOAT32, 0, communicator, NULL);
        pthread_barrier_wait(both);
        if (rank == 0 && !strcmp(scene, "different-and-stuck"))
            await_line();
    } else if (!strcmp(scene, "absent")) {
        if (rank == 0)
            all_reduce(NCCL_FLOAT32);
        sleep(3);
    } else if (!strcmp(scene, "late")) {
        if (rank == 0)
            await_line();
        pthread_barrier_wait(both);
        step();
        sleep(2);
    }
    pthread_barrier_wait(both);
}

static int run_rank(const char *scene, UniqueId id, int rank) {
    Handle context;
    Config config = {.size = sizeof config, .blocking = rank == 0};
    if (cuInit(0) || cuCtxCreate_v2(&context, 0, 0))
        return 1;
    if (ncclCommInitRankConfig(&communicator, 2, id, rank, &config) != (config.blocking ? 0 : NCCL_IN_PROGRESS))
        return 1;
    act(scene, rank);
    return ncclCommDestroy(communicator);
}

int main(int argc, char **argv) {
    int version, status;
    if (argc < 2 || !strcmp(argv[1], "unused"))
        return ncclGetVersion(&version) || cuInit(0);

    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    both = mmap(NULL, sizeof *both, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrier_init(both, &shared, 2);
    UniqueId id;
    ncclGetUniqueId(&id);
    pid_t child = fork();
    /* Neither is left waiting for ever if the other is killed. */
    alarm(120);
    if (child == 0)
        return run_rank(argv[1], id, 1);
    return run_rank(argv[1], id, 0) || waitpid(child, &status, 0) != child || status != 0;
}
