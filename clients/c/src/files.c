#define _XOPEN_SOURCE 700
#define _DARWIN_C_SOURCE
#define _FILE_OFFSET_BITS 64

#include "files.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

char *og_join(const char *first, const char *second, const char *third) {
    size_t size = strlen(first) + strlen(second) + strlen(third) + 1;
    char *joined = malloc(size);
    if (joined) snprintf(joined, size, "%s%s%s", first, second, third);
    return joined;
}

// The static functions of each system set errno if they fail.
#ifdef _WIN32
#include <io.h>
#include <process.h>
#include <windows.h>

og_path_char *og_native_path(const char *path) {
    int size = MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, path, -1, NULL, 0);
    wchar_t *wide = size ? malloc((size_t)size * sizeof *wide) : NULL;
    if (wide) MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, size);
    else errno = size ? ENOMEM : EILSEQ;
    return wide;
}

static char *resolved(const char *path) {
    wchar_t *wide = og_native_path(path);
    wchar_t *full = wide && !_waccess(wide, 0) ? _wfullpath(NULL, wide, 0) : NULL;
    int size = full ? WideCharToMultiByte(CP_UTF8, 0, full, -1, NULL, 0, NULL, NULL) : 0;
    char *result = size ? malloc((size_t)size) : NULL;
    if (result) WideCharToMultiByte(CP_UTF8, 0, full, -1, result, size, NULL, NULL);
    free(wide);
    free(full);
    return result;
}

static FILE *open_file(const char *path, bool is_new) {
    wchar_t *wide = og_native_path(path);
    FILE *file = wide ? _wfopen(wide, is_new ? L"wbxN" : L"rbN") : NULL;
    free(wide);
    return file;
}

static int64_t size_of(FILE *file) { return _filelengthi64(_fileno(file)); }
static bool flush_to_disk(FILE *file) { return !_commit(_fileno(file)); }
static int process_id(void) { return _getpid(); }

static bool replace(const char *source, const char *target) {
    wchar_t *from = og_native_path(source), *to = og_native_path(target);
    DWORD flags = MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH;
    bool done = from && to && MoveFileExW(from, to, flags);
    free(from);
    free(to);
    if (!done) errno = EACCES;
    return done;
}

static void discard(const char *path) {
    wchar_t *wide = og_native_path(path);
    if (wide) _wremove(wide);
    free(wide);
}
#else
#include <libgen.h>
#include <unistd.h>

og_path_char *og_native_path(const char *path) { return strdup(path); }
static char *resolved(const char *path) { return realpath(path, NULL); }
static FILE *open_file(const char *path, bool is_new) { return fopen(path, is_new ? "wbx" : "rb"); }

static int64_t size_of(FILE *file) {
    struct stat about;
    if (fstat(fileno(file), &about)) return -1;
    if (S_ISREG(about.st_mode)) return about.st_size;
    errno = S_ISDIR(about.st_mode) ? EISDIR : EINVAL;
    return -1;
}

static bool flush_to_disk(FILE *file) {
#ifdef F_FULLFSYNC  // Apple's fsync stops at the drive's cache
    if (!fcntl(fileno(file), F_FULLFSYNC)) return true;
#endif
    return !fsync(fileno(file));
}

static int process_id(void) { return (int)getpid(); }

static bool replace(const char *source, const char *target) {
    if (rename(source, target)) return false;
    // This makes the new name last. Not every file system can, and the file is whole anyway.
    char *copy = strdup(target);
    int folder = copy ? open(dirname(copy), O_RDONLY) : -1;
    if (folder >= 0) {
        fsync(folder);
        close(folder);
    }
    free(copy);
    return true;
}

static void discard(const char *path) { remove(path); }
#endif

onnxgrad_status og_absolute_path(const char *path, char **absolute) {
    *absolute = resolved(path);
    return *absolute ? ONNXGRAD_OK : FAIL(IO, "cannot open %s: %s", path, strerror(errno));
}

bool og_is_missing(const char *path) {
    FILE *file = open_file(path, false);
    if (file) fclose(file);
    return !file && (errno == ENOENT || errno == ENOTDIR);
}

onnxgrad_status og_open_to_read(const char *path, FILE **file, int64_t *size) {
    *file = open_file(path, false);
    if (*file && (*size = size_of(*file)) >= 0) return ONNXGRAD_OK;
    onnxgrad_status status = FAIL(IO, "cannot read %s: %s", path, strerror(errno));
    if (*file) fclose(*file);
    return status;
}

// Another thread may be saving to the same path, and a killed process may have left its file.
static FILE *create_beside(const char *path, char **aside) {
    for (int attempt = 0; attempt < 1000; attempt++) {
        char suffix[40];
        snprintf(suffix, sizeof suffix, ".%d-%d", process_id(), attempt);
        free(*aside);
        *aside = og_join(path, suffix, ".part");
        FILE *file = *aside ? open_file(*aside, true) : NULL;
        if (file || errno != EEXIST) return file;
    }
    return NULL;
}

static onnxgrad_status cannot_write(const char *path) {
    return FAIL(IO, "cannot write %s: %s", path, strerror(errno));
}

onnxgrad_status og_write_aside(const char *path, bool (*fill)(FILE *, const void *),
                               const void *content) {
    char *aside = NULL;
    FILE *file = create_beside(path, &aside);
    bool written = file && fill(file, content) && !fflush(file) && flush_to_disk(file);
    onnxgrad_status status = written ? ONNXGRAD_OK : cannot_write(path);
    if (file && fclose(file) && !status) status = cannot_write(path);
    if (!status && !replace(aside, path)) status = cannot_write(path);
    if (file && status) discard(aside);
    free(aside);
    return status;
}
