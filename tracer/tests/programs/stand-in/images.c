/* Reading PTX, cubins and uncompressed fatbins, and writing the cubin that a link produces. */
#include "stand_in.h"
#include <ctype.h>
#include <elf.h>
#include <stdarg.h>
#include <stdint.h>

enum { EM_CUDA_MACHINE = 190, IS_KERNEL = 0x10 };

struct Log find_log(unsigned count, int *options, void **values) {
    struct Log log = {0};
    for (unsigned i = 0; i < count; i++) {
        if (options[i] == JIT_ERROR_LOG)
            log.buffer = values[i];
        if (options[i] == JIT_ERROR_LOG_BYTES)
            log.capacity = (size_t)values[i], log.length = values + i;
        if (options[i] == JIT_INFO_LOG || options[i] == JIT_ERROR_LOG)
            *(char *)values[i] = 0;
        if (options[i] == JIT_INFO_LOG_BYTES || options[i] == JIT_ERROR_LOG_BYTES)
            values[i] = 0;
    }
    return log;
}

void write_log(struct Log log, const char *format, ...) {
    if (!log.buffer || !log.length)
        return;
    va_list values;
    va_start(values, format);
    vsnprintf(log.buffer, log.capacity, format, values);
    va_end(values);
    *log.length = (void *)strlen(log.buffer);
}

int read_file(const char *path, char **bytes) {
    FILE *file = fopen(path, "r");
    if (!file)
        return FILE_NOT_FOUND;
    fseek(file, 0, SEEK_END);
    long size = ftell(file);
    rewind(file);
    *bytes = calloc(1, size + 65536);
    size_t got = fread(*bytes, 1, size, file);
    fclose(file);
    return got ? SUCCESS : INVALID_IMAGE;
}

struct Symbol *find_symbol(struct Code *code, const char *name, int undefined) {
    for (struct Symbol *symbol = code->symbols; symbol < code->symbols + code->count; symbol++)
        if ((symbol->kind == UNDEFINED) == undefined && !strcmp(symbol->name, name))
            return symbol;
    return NULL;
}

static struct Symbol *add_symbol(struct Code *code, const char *name, size_t length, int kind) {
    if (code->count == MAX_SYMBOLS)
        abort();
    code->symbols[code->count] = (struct Symbol){strndup(name, length), kind, 8, 1024, 0};
    return &code->symbols[code->count++];
}

/* The first word on the line that is neither a directive, a number, nor in brackets. */
static const char *declared_name(const char *line, size_t *length) {
    for (;; line += *length) {
        line += strspn(line, " \t");
        *length = *line == '(' ? strcspn(line, ")") + 1 : strcspn(line, " \t(;[\r\n");
        if (!*length || (*line != '.' && *line != '(' && !isdigit(*line)))
            return line;
    }
}

static int is_statement(const char *word, size_t length) {
    const char *opcodes[] = {"ld", "st", "mov", "add", "mul", "fma", "call", "ret", "cvta", "bra", "setp", "trap"};
    for (size_t i = 0; i < sizeof opcodes / sizeof *opcodes; i++)
        if (strcspn(word, ". ;") == strlen(opcodes[i]) && !strncmp(word, opcodes[i], strlen(opcodes[i])))
            return 1;
    return !length || strchr(".{}()/@$", *word);
}

static int read_ptx(const char *text, struct Code *code, struct Log log) {
    /* Like the real one, this runs off the end of text that has no NUL. */
    const char *end = text + strlen(text), *version = strstr(text, ".version "), *target = strstr(text, ".target sm_");
    if (getenv("CUDA_DISABLE_PTX_JIT"))
        return JIT_COMPILATION_DISABLED;
    int major = 0, minor = 0, number = 0, depth = 0, architecture = target ? atoi(target + 11) : 0;
    sscanf(version, ".version %d.%d", &major, &minor);
    if (major * 10 + minor > NEWEST_PTX) {
        write_log(log, "ptxas application ptx input, line 1; fatal   : Unsupported .version %d.%d; current version is '9.0'",
                  major, minor);
        return UNSUPPORTED_PTX_VERSION;
    }
    if (architecture > ARCHITECTURE) {
        write_log(log, "ptxas fatal   : SM version specified by .target is higher than default SM version assumed");
        return INVALID_PTX;
    }
    struct Symbol *symbol = NULL;
    for (const char *line = text; line < end; line += strcspn(line, "\n") + 1) {
        const char *word = line + strspn(line, " \t"), *line_end = line + strcspn(line, "\n");
        size_t length = strcspn(word, " \t;\r\n");
        number++;
        if (!is_statement(word, length)) {
            write_log(log, "ptxas application ptx input, line %d; fatal   : Parsing error near '%.*s': syntax error\n"
                           "ptxas fatal   : Ptx assembly aborted due to errors", number, (int)length, word);
            return INVALID_PTX;
        }
        if (!depth && (!strncmp(word, ".visible", 8) || !strncmp(word, ".extern", 7) || !strncmp(word, ".entry", 6))) {
            const char *name = declared_name(word, &length);
            int is_kernel = memmem(word, name - word, ".entry", 6) != NULL;
            symbol = add_symbol(code, name, length, is_kernel ? KERNEL : word[1] == 'e' ? UNDEFINED : DEFINED);
        }
        if (symbol) {
            sscanf(word, ".maxntid %d", &symbol->max_threads);
            sscanf(word, ".maxnreg %d", &symbol->registers);
            symbol->faults |= !strncmp(word, "st.global.u32 [%null]", 21);
        }
        for (const char *c = line; c < line_end; c++)
            depth += (*c == '{') - (*c == '}');
    }
    if (depth)
        write_log(log, "ptxas application ptx input, line %d; fatal   : Parsing error near '': syntax error\n"
                       "ptxas fatal   : Ptx assembly aborted due to errors", number);
    return depth ? INVALID_PTX : SUCCESS;
}

/* From the attribute in .nv.info that gives a symbol's register count. */
static int registers_of(const char *cubin, uint32_t symbol) {
    const uint32_t attribute[] = {0x00082f04, symbol};
    const char *found = memmem(cubin, ((const Elf64_Ehdr *)cubin)->e_shoff, attribute, sizeof attribute);
    return found ? (unsigned char)found[sizeof attribute] : 8;
}

static int read_cubin(const char *bytes, struct Code *code) {
    const Elf64_Ehdr *header = (const void *)bytes;
    const Elf64_Shdr *sections = (const void *)(bytes + header->e_shoff), *table = NULL;
    if (header->e_machine != EM_CUDA_MACHINE)
        return INVALID_IMAGE;
    for (int i = 0; i < header->e_shnum; i++)
        if (sections[i].sh_type == SHT_SYMTAB)
            table = sections + i;
    if (!table)
        return INVALID_IMAGE;
    if ((header->e_flags >> (header->e_ident[EI_ABIVERSION] >= 8 ? 8 : 0) & 0xff) != ARCHITECTURE)
        return NO_BINARY_FOR_GPU;
    const Elf64_Sym *symbols = (const void *)(bytes + table->sh_offset);
    for (const Elf64_Sym *symbol = symbols; symbol < symbols + table->sh_size / sizeof *symbol; symbol++) {
        const char *name = bytes + sections[table->sh_link].sh_offset + symbol->st_name;
        if (ELF64_ST_BIND(symbol->st_info) == STB_GLOBAL)
            add_symbol(code, name, strlen(name), !symbol->st_shndx ? UNDEFINED : symbol->st_other == IS_KERNEL ? KERNEL : DEFINED)
                ->registers = registers_of(bytes, symbol - symbols);
    }
    return SUCCESS;
}

static int read_fatbin(const char *bytes, struct Code *code, struct Log log) {
    struct Entry {
        uint16_t kind, version;
        uint32_t header_bytes;
        uint64_t payload_bytes;
        uint32_t unused[3], architecture;
    };
    const char *ptx = NULL, *end = bytes + 16 + *(const uint64_t *)(bytes + 8);
    for (const char *at = bytes + 16; at < end;) {
        const struct Entry *entry = (const void *)at;
        if (!entry->header_bytes)
            return INVALID_IMAGE;
        if (entry->kind == 2 && entry->architecture == ARCHITECTURE)
            return read_cubin(at + entry->header_bytes, code);
        if (entry->kind == 1 && entry->architecture <= ARCHITECTURE)
            ptx = at + entry->header_bytes;
        at += entry->header_bytes + entry->payload_bytes;
    }
    return ptx ? read_ptx(ptx, code, log) : NO_BINARY_FOR_GPU;
}

static int type_of(const char *image) {
    if (!strncmp(image, ELFMAG, SELFMAG))
        return INPUT_CUBIN;
    if (!strncmp(image, "\x50\xed\x55\xba", 4))
        return INPUT_FATBIN;
    while (*(image += strspn(image, " \t\r\n")) == '/' && image[1] == '/')
        image += strcspn(image, "\n");
    return strncmp(image, ".version", 8) ? -1 : INPUT_PTX;
}

int read_image(const char *image, int type, struct Code *code, struct Log log) {
    if (!image)
        return INVALID_VALUE;
    int actual = type_of(image);
    if (actual < 0 || (type >= 0 && type != actual))
        return type == INPUT_PTX && actual == INPUT_CUBIN ? NO_BINARY_FOR_GPU : INVALID_IMAGE;
    return actual == INPUT_PTX ? read_ptx(image, code, log) : actual == INPUT_CUBIN ? read_cubin(image, code) : read_fatbin(image, code, log);
}

size_t write_cubin(const struct Code *code, void **cubin) {
    struct File {
        Elf64_Ehdr header;
        Elf64_Sym symbols[MAX_SYMBOLS + 1];
        char names[4096];
        Elf64_Shdr sections[3];
    } *file = *cubin;
    *file = (struct File){
        .header = {{0x7f, 'E', 'L', 'F', ELFCLASS64, ELFDATA2LSB, EV_CURRENT, 0x41, 8}, ET_EXEC, EM_CUDA_MACHINE, EV_CURRENT,
                   .e_shoff = offsetof(struct File, sections), .e_flags = 0x6000004 | ARCHITECTURE << 8,
                   .e_ehsize = sizeof file->header, .e_shentsize = sizeof(Elf64_Shdr), .e_shnum = 3, .e_shstrndx = 1},
        .sections = {[1] = {.sh_type = SHT_STRTAB, .sh_offset = offsetof(struct File, names), .sh_size = sizeof file->names},
                     [2] = {.sh_type = SHT_SYMTAB, .sh_offset = offsetof(struct File, symbols), .sh_link = 1, .sh_info = 1,
                            .sh_size = sizeof(Elf64_Sym), .sh_entsize = sizeof(Elf64_Sym)}},
    };
    char *name = file->names + 1;
    Elf64_Sym *symbol = file->symbols + 1;
    for (const struct Symbol *own = code->symbols; own < code->symbols + code->count; own++) {
        if (own->kind == UNDEFINED)
            continue;
        *symbol++ = (Elf64_Sym){name - file->names, ELF64_ST_INFO(STB_GLOBAL, STT_FUNC), own->kind == KERNEL ? IS_KERNEL : 0, 1, 0, 0};
        name = stpcpy(name, own->name) + 1;
        file->sections[2].sh_size += sizeof *symbol;
    }
    return sizeof *file;
}
