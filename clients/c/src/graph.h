// One graph of the folder as an onnxruntime session.
#pragma once

#include "runtime.h"
#include "tensors.h"

typedef struct {
    OrtSession *session;
    onnxgrad_tensors inputs, outputs;  // without data
} og_graph;

// The caller frees `graph`, also after a failure.
onnxgrad_status og_load_graph(const OrtEnv *environment, const char *path, int32_t threads,
                              og_graph *graph);
void og_free_graph(og_graph *graph);

typedef struct {
    const char *output;
    const onnxgrad_tensor *target;  // the memory to write it to,
    onnxgrad_tensors *list;         // or else the list that gets a copy,
    const char *name;               // under this name
} og_fetch;

onnxgrad_status og_run_graph(const og_graph *graph, const onnxgrad_tensor *const *feeds,
                             size_t feed_count, const og_fetch *fetches, size_t fetch_count);
