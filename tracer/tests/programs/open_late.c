/* Opens the library ARGV[1] after the start, and calls each further argument as a function of one zero.
 * With WAIT set, it first says that it is ready and waits for a line. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    if (getenv("WAIT")) {
        puts("ready");
        fflush(stdout);
        getchar();
    }
    void *library = dlopen(argv[1], RTLD_NOW);
    if (!library)
        return fprintf(stderr, "%s\n", dlerror()), 1;
    for (int i = 2; i < argc; i++)
        ((int (*)(long))dlsym(library, argv[i]))(0);
}
