/* Runs its arguments as steps, such as `init load a.ptx get idle launch`, and prints the code of each call.
 * Files are relative to the current folder. The steps are listed in `run`. */
#define _GNU_SOURCE
#include "driver.h"
#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

/* A kernel that is in the program and is never loaded. */
const char unloaded_ptx[] = ".version 7.0\n.target sm_52\n.address_size 64\n.visible .entry second_pipeline() {\n  ret;\n}\n";

static Handle context, module, function, linker, stream, graph, executable, node;
static DevicePointer allocation;
static int is_library, is_quiet, log_options[] = {JIT_ERROR_LOG, JIT_ERROR_LOG_BYTES, JIT_INFO_LOG, JIT_INFO_LOG_BYTES};
static unsigned log_option_count;
static char error_log[2048], info_log[2048];
static void *log_values[4], *link_output;
static size_t file_bytes;
static jmp_buf escape;

static int report(int code) {
    if (!is_quiet)
        dprintf(1, "%d\n", code);
    return code;
}

/* Follows the file's bytes with enough zeroes for any header's claims. */
static char *read_file(const char *path) {
    struct stat status;
    int file = open(path, O_RDONLY);
    if (file < 0 || fstat(file, &status))
        perror(path), exit(90);
    char *bytes = calloc(1, (file_bytes = status.st_size) + 65536);
    if (read(file, bytes, file_bytes) != (ssize_t)file_bytes)
        exit(90);
    close(file);
    return bytes;
}

/* The file's bytes, with no NUL, right before a page that cannot be read. */
static char *against_guard(const char *path) {
    char *bytes = read_file(path);
    size_t room = (file_bytes + 4095) / 4096 * 4096;
    char *pages = mmap(NULL, room + (1 << 20), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mprotect(pages, room, PROT_READ | PROT_WRITE);
    return memcpy(pages + room - file_bytes, bytes, file_bytes);
}

static void **fresh_logs(void) {
    memcpy(log_values, (void *[]){error_log, (void *)sizeof error_log, info_log, (void *)sizeof info_log}, sizeof log_values);
    return log_values;
}

static void load(const void *image) {
    is_library = 0;
    module = NULL;
    report(log_option_count ? cuModuleLoadDataEx(&module, image, log_option_count, log_options, fresh_logs())
                            : cuModuleLoadData(&module, image));
}

/* The buffer is overwritten and freed at once. */
static void discard(char *bytes) {
    explicit_bzero(bytes, file_bytes);
    free(bytes);
}

static int input_type(const char *name) {
    const char *names[] = {"cubin", "ptx", "fatbin", "object", "library"};
    int type = 0;
    while (strcmp(names[type], name))
        type++;
    return type;
}

static int launch(const char *shape) {
    unsigned g[3] = {1, 1, 1}, b[3] = {32, 1, 1}, shared = 0;
    sscanf(shape, "%u,%u,%u/%u,%u,%u/%u", g, g + 1, g + 2, b, b + 1, b + 2, &shared);
    DevicePointer argument = allocation;
    void *parameters[] = {&argument, &argument};
    return cuLaunchKernel(function, g[0], g[1], g[2], b[0], b[1], b[2], shared, stream, parameters, NULL);
}

/* The list of arguments has its first entry at the end of one page, and its second on the next. */
static int launch_across_pages(void) {
    const size_t page = sysconf(_SC_PAGESIZE);
    DevicePointer first = allocation, second = allocation + 256;
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    void **parameters = (void **)(pages + page) - 1;
    parameters[0] = &first, parameters[1] = &second;
    return cuLaunchKernel(function, 1, 1, 1, 32, 1, 1, 0, stream, parameters, NULL);
}

static struct KernelNode *kernel_node(void) {
    static void *parameters[] = {&allocation, &allocation};
    static struct KernelNode kernel;
    kernel = (struct KernelNode){.function = function, .grid = {1, 1, 1}, .block = {32, 1, 1}, .parameters = parameters};
    return &kernel;
}

static size_t call_again(int block) {
    int version;
    return cuDriverGetVersion(&version);
}

static size_t jump_out(int block) { longjmp(escape, 1); }

static size_t block_forever(int block) {
    dprintf(1, "blocked\n");
    return pause();
}

static size_t crash(int block) { return raise(SIGSEGV); }

/* The driver calls `callback` from inside the call. */
static void call_back(size_t (*callback)(int)) {
    int grid, block;
    if (!setjmp(escape))
        report(cuOccupancyMaxPotentialBlockSize(&grid, &block, function, callback, 0, 32));
}

static void unload_library(void) { report(cuLibraryUnload(module)); }

static char **run(char **step);

static void *run_thread(void *steps) { return run(steps); }

/* The step after the `end` that closes this block. */
static char **after_block(char **step) {
    for (int depth = 1; *step && depth; step++)
        depth += (!strcmp(*step, "fork") || !strcmp(*step, "repeat") || !strcmp(*step, "threads")) - !strcmp(*step, "end");
    return step;
}

#define IS(name) (!strcmp(verb, name))

static char **run_control(const char *verb, char **step) {
    if (IS("repeat")) {
        for (long left = atol(*step++); left > 0; left--)
            run(step);
        return after_block(step);
    } else if (IS("threads")) {
        pthread_t threads[64];
        int count = atoi(*step++);
        for (int i = 0; i < count; i++)
            pthread_create(threads + i, NULL, run_thread, step);
        for (int i = 0; i < count; i++)
            pthread_join(threads[i], NULL);
        return after_block(step);
    } else if (IS("fork")) {
        if (!fork())
            run(step), _exit(0);
        wait(NULL);
        return after_block(step);
    } else if (IS("exec")) {
        execv("/proc/self/exe", step - 1);
    } else if (IS("ready")) {
        char line;
        dprintf(1, "ready\n");
        while (read(0, &line, 1) == 1 && line != '\n')
            continue;
    } else if (IS("quiet")) {
        is_quiet = 1;
    } else if (IS("sleep")) {
        usleep(1000 * atoi(*step++));
    } else if (IS("exit")) {
        _exit(atoi(*step));
    } else if (IS("call-back")) {
        const char *how = *step++;
        call_back(*how == 'n' ? call_again : *how == 'j' ? jump_out : *how == 'b' ? block_forever : crash);
    } else {
        return NULL;
    }
    return step;
}

static char **run_code(const char *verb, char **step) {
    char *bytes;
    if (IS("logs")) {
        log_option_count = 4;
    } else if (IS("print-logs")) {
        dprintf(2, "%zu [%s] %zu [%s]\n", (size_t)log_values[1], error_log, (size_t)log_values[3], info_log);
    } else if (IS("load")) {
        load(bytes = read_file(*step++));
        discard(bytes);
    } else if (IS("load-guarded")) {
        load(against_guard(*step++));
    } else if (IS("load-mapped")) {
        free(read_file(*step));
        load(bytes = mmap(NULL, file_bytes, PROT_READ, MAP_PRIVATE, open(*step++, O_RDONLY), 0));
        munmap(bytes, file_bytes);
    } else if (IS("load-string")) {
        load(*step++);
    } else if (IS("load-empty")) {
        load("");
    } else if (IS("load-file")) {
        is_library = 0;
        report(cuModuleLoad(&module, *step++));
    } else if (IS("library")) {
        is_library = 1;
        report(cuLibraryLoadData(&module, read_file(*step++), log_options, fresh_logs(), log_option_count, NULL, NULL, 0));
    } else if (IS("unload")) {
        report(is_library ? cuLibraryUnload(module) : cuModuleUnload(module));
    } else if (IS("unload-at-exit")) {
        atexit(unload_library);
    } else if (IS("get")) {
        function = NULL;
        report((is_library ? cuLibraryGetKernel : cuModuleGetFunction)(&function, module, *step++));
    } else if (IS("get-global")) {
        DevicePointer address;
        report(cuModuleGetGlobal_v2(&address, NULL, module, *step++));
    } else if (IS("link")) {
        report(cuLinkCreate_v2(log_option_count, log_options, fresh_logs(), &linker));
    } else if (IS("add")) {
        bytes = read_file(step[1]);
        report(cuLinkAddData_v2(linker, input_type(step[0]), bytes, file_bytes + 1, step[1], 0, NULL, NULL));
        discard(bytes);
        step += 2;
    } else if (IS("add-file")) {
        report(cuLinkAddFile_v2(linker, input_type(step[0]), step[1], 0, NULL, NULL));
        step += 2;
    } else if (IS("complete")) {
        link_output = NULL;
        report(cuLinkComplete(linker, &link_output, &file_bytes));
    } else if (IS("copy-output")) {
        link_output = memcpy(malloc(file_bytes), link_output, file_bytes);
    } else if (IS("load-output")) {
        load(link_output);
    } else if (IS("destroy-link")) {
        report(cuLinkDestroy(linker));
    } else {
        return NULL;
    }
    return step;
}

static char **run_work(const char *verb, char **step) {
    int number;
    if (IS("init")) {
        /* One code for the usual start of a program. */
        int code = cuInit(0);
        code = code ? code : cuDriverGetVersion(&number);
        code = code ? code : cuDeviceGetAttribute(&number, ATTRIBUTE_CAPABILITY_MAJOR, 0);
        code = code ? code : cuDeviceGetAttribute(&number, ATTRIBUTE_CAPABILITY_MINOR, 0);
        report(code ? code : cuCtxCreate_v2(&context, 0, 0));
    } else if (IS("bare-init")) {
        report(cuInit(0));
    } else if (IS("count-devices")) {
        report(cuDeviceGetCount(&number));
    } else if (IS("device")) {
        report(cuDeviceGet(&number, atoi(*step++)));
    } else if (IS("setenv")) {
        putenv(*step++);
    } else if (IS("new-context")) {
        report(cuCtxCreate_v2(&context, 0, 0));
    } else if (IS("use-context")) {
        report(cuCtxSetCurrent(context));
    } else if (IS("destroy-context")) {
        report(cuCtxDestroy_v2(context));
    } else if (IS("launch")) {
        report(launch(""));
    } else if (IS("launch-across-pages")) {
        report(launch_across_pages());
    } else if (IS("launch-shape")) {
        report(launch(*step++));
    } else if (IS("allow-shared")) {
        report(cuFuncSetAttribute(function, 8, atoi(*step++)));
    } else if (IS("sync")) {
        report(cuCtxSynchronize());
    } else if (IS("alloc")) {
        report(cuMemAlloc_v2(&allocation, atoll(*step++)));
    } else if (IS("free")) {
        report(cuMemFree_v2(allocation));
    } else if (IS("clear")) {
        report(cuMemsetD8_v2(allocation, 0, atoll(*step++)));
    } else if (IS("free-inside")) {
        report(cuMemFree_v2(allocation + 256));
    } else if (IS("free-as-host")) {
        report(cuMemFreeHost((void *)allocation));
    } else if (IS("stream")) {
        report(cuStreamCreate(&stream, 1));
    } else if (IS("destroy-stream")) {
        report(cuStreamDestroy_v2(stream));
    } else if (IS("sync-stream")) {
        report(cuStreamSynchronize(stream));
    } else if (IS("query-stream")) {
        report(cuStreamQuery(stream));
    } else if (IS("begin-capture")) {
        report(cuStreamBeginCapture_v2(stream, 0));
    } else if (IS("end-capture")) {
        report(cuStreamEndCapture(stream, &graph));
    } else if (IS("graph")) {
        report(cuGraphCreate(&graph, 0));
    } else if (IS("add-node")) {
        report(cuGraphAddKernelNode_v2(&node, graph, NULL, 0, kernel_node()));
    } else if (IS("clone-graph")) {
        report(cuGraphClone(&graph, graph));
    } else if (IS("nest-graph")) {
        Handle child = graph;
        report(cuGraphCreate(&graph, 0) || cuGraphAddChildGraphNode(&node, graph, NULL, 0, child));
    } else if (IS("instantiate")) {
        report(cuGraphInstantiateWithFlags(&executable, graph, 0));
    } else if (IS("update-node")) {
        report(cuGraphExecKernelNodeSetParams_v2(executable, node, kernel_node()));
    } else if (IS("replay")) {
        report(cuGraphLaunch(executable, stream));
    } else {
        return NULL;
    }
    return step;
}

static char **run(char **step) {
    while (*step && strcmp(*step, "end")) {
        const char *verb = *step++;
        char **next = run_work(verb, step);
        next = next ? next : run_code(verb, step);
        if (!(step = next ? next : run_control(verb, step)))
            dprintf(2, "steps: no step %s\n", verb), exit(91);
    }
    return step;
}

int main(int argc, char **argv) { run(argv + 1); }
