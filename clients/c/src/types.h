// Element types: their names, their sizes and their values.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "onnxgrad.h"

typedef struct {
    onnxgrad_type code;
    const char *name;       // in a manifest
    const char *file_name;  // in a safetensors file
    int size;               // 0 for text
    bool is_float;
} og_type;

// Each gives NULL if there is no such type.
const og_type *og_type_of(onnxgrad_type code);
const og_type *og_type_named(const char *name);
const og_type *og_type_in_file(const char *file_name);

// The number of elements, or -1 if a size is negative or their bytes could not be addressed.
int64_t og_count_of(const int64_t *shape, int32_t rank);

// An element of a tensor that is not text.
double og_number_at(const onnxgrad_tensor *tensor, int64_t index);

bool og_all_finite(const onnxgrad_tensor *tensor);
