// Lists of named tensors: batches, results, descriptions of inputs, and the state.
#pragma once

#include "errors.h"
#include "types.h"

struct onnxgrad_tensors {
    onnxgrad_tensor *items;
    int32_t count, capacity;
};

// Appends a copy. If it has no data, `bytes` are allocated for the caller to fill.
onnxgrad_status og_append(onnxgrad_tensors *list, onnxgrad_tensor tensor);

static inline onnxgrad_tensor *og_last(onnxgrad_tensors *list) {
    return &list->items[list->count - 1];
}

// The first of this name, or NULL. It takes linear time, so the state has an index instead.
const onnxgrad_tensor *og_find(const onnxgrad_tensors *list, const char *name);

// Frees the tensors, and leaves the list empty.
void og_clear(onnxgrad_tensors *list);

// Whether a tensor has the type and shape of `wanted`, in which -1 is a free size or rank.
bool og_fits(const onnxgrad_tensor *tensor, const onnxgrad_tensor *wanted);

// A type and shape for a message, such as "float32 [?, 4]".
typedef struct {
    char text[200];
} og_description;
og_description og_describe(const onnxgrad_tensor *tensor);
