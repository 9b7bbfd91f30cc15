// Between our tensors and onnxruntime's values.
#pragma once

#include "runtime.h"
#include "tensors.h"

// The value shares the tensor's memory, unless it is text. The caller releases it, also after a
// failure.
onnxgrad_status og_value_of(const onnxgrad_tensor *tensor, OrtValue **value);

// Appends a tensor of this type and shape, without data.
onnxgrad_status og_append_described(onnxgrad_tensors *list, const char *name,
                                    const OrtTensorTypeAndShapeInfo *info);

// Appends a copy. A sequence of maps becomes a table and "<name>.keys".
onnxgrad_status og_append_value(onnxgrad_tensors *list, const char *name, OrtValue *value);
