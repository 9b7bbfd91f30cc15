// Reaching onnxruntime, and turning its errors into ours.
#pragma once

#include <onnxruntime_c_api.h>

#include "errors.h"

// That of onnxruntime 1.22, the oldest that onnxgrad supports, whichever header this is built with.
enum { OG_RUNTIME_VERSION = 22 };

// NULL on an older onnxruntime, which og_start_runtime refuses.
static inline const OrtApi *og_api(void) { return OrtGetApiBase()->GetApi(OG_RUNTIME_VERSION); }

onnxgrad_status og_start_runtime(OrtEnv **environment);

// Releases the error, if there is one.
onnxgrad_status og_status_of(OrtStatus *error);

#define ORT(call) og_status_of(og_api()->call)
