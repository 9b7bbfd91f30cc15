// Refusing a batch that does not fit.
#pragma once

#include "manifest.h"

// The batch must hold each of `inputs`, and may hold the manifest's other batch keys.
onnxgrad_status og_check_batch(const onnxgrad_tensors *batch, const onnxgrad_tensors *inputs,
                               json_t *limits, const og_manifest *manifest);
