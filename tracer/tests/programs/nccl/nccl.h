/* The part of NCCL's interface that the tests use. */
#pragma once
#include "../driver.h"

typedef struct ncclComm *Communicator;
typedef struct {
    char bytes[128];
} UniqueId;
/* Of the real one, only the first fields. */
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking;
} Config;

enum { NCCL_INVALID_ARGUMENT = 4, NCCL_IN_PROGRESS = 7 };
enum { NCCL_FLOAT32 = 7, NCCL_DATATYPES = 12 };
enum { NCCL_SUM };

#pragma GCC visibility push(default)
int ncclGetVersion(int *version);
int ncclGetUniqueId(UniqueId *id);
int ncclCommInitRankConfig(Communicator *made, int size, UniqueId id, int rank, Config *config);
int ncclCommDestroy(Communicator communicator);
int ncclGroupStart(void);
int ncclGroupEnd(void);
int ncclAllReduce(const void *from, void *to, size_t count, int datatype, int operator, Communicator communicator,
                  Handle stream);
int ncclBroadcast(const void *from, void *to, size_t count, int datatype, int root, Communicator communicator,
                  Handle stream);
int ncclBcast(void *buffer, size_t count, int datatype, int root, Communicator communicator, Handle stream);
#pragma GCC visibility pop
