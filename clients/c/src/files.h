// What differs between operating systems: UTF-8 paths, and replacing a file safely.
#pragma once

#include <stdbool.h>
#include <stdio.h>

#include "errors.h"

#ifdef _WIN32
typedef wchar_t og_path_char;
#else
typedef char og_path_char;
#endif

// The caller frees these three. The first two are NULL if they cannot be made.
char *og_join(const char *first, const char *second, const char *third);
og_path_char *og_native_path(const char *path);
onnxgrad_status og_absolute_path(const char *path, char **absolute);

bool og_is_missing(const char *path);
onnxgrad_status og_open_to_read(const char *path, FILE **file, int64_t *size);

// Has `fill` write a file beside `path`, flushes it to the disk and renames it.
onnxgrad_status og_write_aside(const char *path, bool (*fill)(FILE *, const void *),
                               const void *content);
