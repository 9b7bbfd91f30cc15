#include "runtime.h"

#include <string.h>

#define COMPLAINT "onnxgrad says: "

onnxgrad_status og_start_runtime(OrtEnv **environment) {
    if (!og_api())
        return FAIL(RUNTIME, "onnxruntime %s is older than 1.%d",
                    OrtGetApiBase()->GetVersionString(), OG_RUNTIME_VERSION);
    return ORT(CreateEnv(ORT_LOGGING_LEVEL_ERROR, "onnxgrad", environment));
}

// A graph's own check fails in a node whose name holds "onnxgrad says: <text>.", and after that no
// other full stop.
static onnxgrad_status explain(const char *message) {
    const char *name = strstr(message, "Name:'");
    const char *end = name ? strstr(name, "' Status Message") : NULL;
    const char *start = end ? strstr(name, COMPLAINT) : NULL;
    if (start && start < end) {
        start += strlen(COMPLAINT);
        while (end > start && *--end != '.') continue;
        return FAIL(BATCH, "%.*s", (int)(end - start), start);
    }
    if (strstr(message, "out of data bounds") || strstr(message, "Out of range value in index"))
        return FAIL(BATCH, "the batch holds a label or an index that is out of range: %s", message);
    return FAIL(RUNTIME, "onnxruntime failed: %s", message);
}

onnxgrad_status og_status_of(OrtStatus *error) {
    if (!error) return ONNXGRAD_OK;
    onnxgrad_status status = explain(og_api()->GetErrorMessage(error));
    og_api()->ReleaseStatus(error);
    return status;
}
