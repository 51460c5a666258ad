/* Lets a program print, as JSON lines, the trace that it expects of itself. */
#pragma once
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* `format` lists NAME=TYPE for what goes in, and NAME>TYPE for what comes out, which only a successful call has.
 * TYPE is i (int), u (unsigned), z (size_t), p (pointer), f (float), s (string) or j (JSON). */
static void expect(const char *name, int code, const char *format, ...) {
    va_list values;
    va_start(values, format);
    printf("{\"name\":\"%s\",\"code\":%d,\"args\":{", name, code);
    for (const char *separator = ""; *format; separator = ",") {
        int length = strcspn(format, "=>");
        char text[1024], type = format[length + 1];
        int unknown = format[length] == '>' && code != 0;
        if (type == 'i')
            sprintf(text, "%d", va_arg(values, int));
        else if (type == 'u')
            sprintf(text, "%u", va_arg(values, unsigned));
        else if (type == 'z')
            sprintf(text, "%zu", va_arg(values, size_t));
        else if (type == 'p')
            sprintf(text, "\"0x%zx\"", va_arg(values, size_t));
        else if (type == 'f')
            sprintf(text, "%#.17g", va_arg(values, double));
        else
            snprintf(text, sizeof text, type == 's' ? "\"%s\"" : "%s", va_arg(values, const char *));
        printf("%s\"%.*s\":%s", separator, length, format, unknown ? "null" : text);
        format += length + 2;
        format += *format == ' ';
    }
    puts("}}");
    va_end(values);
}

/* The values are evaluated after the call, so they hold what it wrote. */
#define TRY(function, arguments, ...)                                                                                  \
    do {                                                                                                               \
        int code = function arguments;                                                                                 \
        expect(#function, code, __VA_ARGS__);                                                                          \
    } while (0)

static const char *json(const char *format, ...) {
    static char texts[4][1024];
    static int next;
    char *text = texts[next++ % 4];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof texts[0], format, values);
    va_end(values);
    return text;
}
