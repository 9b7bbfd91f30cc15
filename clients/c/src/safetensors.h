// Reading and writing the safetensors format.
#pragma once

#include <jansson.h>

#include "tensors.h"

// `metadata` becomes an object of texts. The caller frees both results, also after a failure.
onnxgrad_status og_read_safetensors(const char *path, onnxgrad_tensors *tensors, json_t **metadata);
onnxgrad_status og_write_safetensors(const char *path, const onnxgrad_tensors *tensors,
                                     json_t *metadata);
