// An open folder.
#pragma once

#include "graph.h"
#include "state.h"

typedef enum { OG_TRAIN, OG_EVAL, OG_PREDICT, OG_GRAPH_COUNT } og_purpose;

struct onnxgrad_trainer {
    char *folder;
    int32_t threads;
    og_manifest manifest;
    og_state state;
    onnxgrad_tensors next_state;  // where a step writes, in the order of the manifest's `state`
    OrtEnv *environment;
    og_graph graphs[OG_GRAPH_COUNT];
};

// Loads the graph, unless that has been done.
onnxgrad_status og_start(onnxgrad_trainer *trainer, og_purpose purpose);

// Appends the inputs that a batch must hold, as tensors without data.
onnxgrad_status og_batch_inputs(onnxgrad_trainer *trainer, og_purpose purpose,
                                onnxgrad_tensors *list);
