// The training state, and the checks that a file must pass to become it.
#pragma once

#include "manifest.h"

typedef struct {
    onnxgrad_tensors tensors;
    json_t *positions;  // of each name in `tensors`
    json_t *metadata;
    onnxgrad_tensor *rate, *step_count;
} og_state;

// The types and shapes must be those of `current`, if it is given. The caller frees `state`, also
// after a failure.
onnxgrad_status og_read_state(const char *path, const og_manifest *manifest,
                              const og_state *current, og_state *state);
onnxgrad_status og_write_state(const char *path, const og_state *state);
void og_free_state(og_state *state);

// NULL if there is none.
onnxgrad_tensor *og_state_tensor(const og_state *state, const char *name);
