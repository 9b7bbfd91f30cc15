// manifest.json. See docs/formats.md.
#pragma once

#include <jansson.h>

#include "tensors.h"

enum { OG_FORMAT = 1 };

// The texts and JSON values belong to `root`. Their types have been checked.
typedef struct {
    json_t *root, *batch, *state, *weights;
    const char *loss, *learning_rate;
    // Each of these is NULL in some exports.
    json_t *metrics, *limits, *inputs, *predict_inputs, *predict_outputs, *predict_limits;
    const char *gradient_norm, *shared_weights;
} og_manifest;

// The caller releases `root`, also after a failure.
onnxgrad_status og_read_manifest(const char *folder, og_manifest *manifest);

// Appends `inputs` or `predict_inputs` as tensors without data.
onnxgrad_status og_declared_inputs(json_t *inputs, onnxgrad_tensors *list);

// Refuses any format but this library's.
onnxgrad_status og_check_format(const char *path, json_int_t format);
