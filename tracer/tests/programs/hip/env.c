/* `env --chdir=FOLDER NAME=VALUE... PROGRAM...`, to be linked with ROCm 7's loader. gputrace holds a program at its first
 * library only if its loader is the system's or the command's own. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int count, char **words) {
    if (count < 3 || chdir(words[1] + strlen("--chdir=")))
        return 125;
    for (words += 2; *words && strchr(*words, '='); words++)
        putenv(*words);
    execv(*words, words);
    return 127;
}
