#include "runtime.h"

#include <string.h>

#define COMPLAINT "onnxgrad says: "

onnxgrad_status og_start_runtime(OrtEnv **environment) {
    if (!og_api())
        return FAIL(RUNTIME, "onnxruntime %s is older than 1.%d",
                    OrtGetApiBase()->GetVersionString(), OG_RUNTIME_VERSION);
    return ORT(CreateEnv(ORT_LOGGING_LEVEL_ERROR, "onnxgrad", environment));
}

// A graph's own check fails in a node called "onnxgrad says: <text>.", perhaps with a number added.
static onnxgrad_status explain(const char *message) {
    const char *start = strstr(message, "Name:'" COMPLAINT);
    const char *end = start ? strstr(start, "' Status Message") : NULL;
    if (!end) return FAIL(RUNTIME, "onnxruntime failed: %s", message);
    start += strlen("Name:'" COMPLAINT);
    while (end > start && *--end != '.') continue;
    return FAIL(BATCH, "%.*s", (int)(end - start), start);
}

onnxgrad_status og_status_of(OrtStatus *error) {
    if (!error) return ONNXGRAD_OK;
    onnxgrad_status status = explain(og_api()->GetErrorMessage(error));
    og_api()->ReleaseStatus(error);
    return status;
}
