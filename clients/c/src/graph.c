#include "graph.h"

#include <stdlib.h>

#include "files.h"
#include "values.h"

static onnxgrad_status configure(OrtSessionOptions *options, int32_t threads) {
    TRY(ORT(SetIntraOpNumThreads(options, threads)));
    // Errors reach the caller as messages, so they are not printed too.
    TRY(ORT(SetSessionLogSeverityLevel(options, ORT_LOGGING_LEVEL_FATAL)));
    // A memory pattern is kept for each batch shape, and holds every activation at once.
    TRY(ORT(DisableMemPattern(options)));
    // Idle workers would spin on the cores that the app or the next session needs.
    return ORT(AddSessionConfigEntry(options, "session.force_spinning_stop", "1"));
}

static onnxgrad_status describe(const OrtSession *session, bool is_input, size_t index,
                                onnxgrad_tensors *list) {
    OrtAllocator *allocator;
    char *name;
    OrtTypeInfo *type = NULL;
    const OrtTensorTypeAndShapeInfo *info = NULL;
    TRY(ORT(GetAllocatorWithDefaultOptions(&allocator)));
    TRY(is_input ? ORT(SessionGetInputName(session, index, allocator, &name))
                 : ORT(SessionGetOutputName(session, index, allocator, &name)));
    onnxgrad_status status = is_input ? ORT(SessionGetInputTypeInfo(session, index, &type))
                                      : ORT(SessionGetOutputTypeInfo(session, index, &type));
    if (!status) status = ORT(CastTypeInfoToTensorInfo(type, &info));
    if (!status) status = og_append_described(list, name, info);
    // onnxruntime reports an unknown rank as 0.
    if (!status && !og_last(list)->rank) og_last(list)->rank = -1;
    og_api()->ReleaseTypeInfo(type);
    allocator->Free(allocator, name);
    return status;
}

onnxgrad_status og_load_graph(const OrtEnv *environment, const char *path, int32_t threads,
                              og_graph *graph) {
    OrtSessionOptions *options;
    TRY(ORT(CreateSessionOptions(&options)));
    og_path_char *native = og_native_path(path);
    onnxgrad_status status = native ? configure(options, threads) : NO_MEMORY;
    if (!status) status = ORT(CreateSession(environment, native, options, &graph->session));
    free(native);
    og_api()->ReleaseSessionOptions(options);
    TRY(status);
    size_t inputs, outputs;
    TRY(ORT(SessionGetInputCount(graph->session, &inputs)));
    TRY(ORT(SessionGetOutputCount(graph->session, &outputs)));
    for (size_t i = 0; i < inputs; i++) TRY(describe(graph->session, true, i, &graph->inputs));
    for (size_t i = 0; i < outputs; i++) TRY(describe(graph->session, false, i, &graph->outputs));
    return ONNXGRAD_OK;
}

void og_free_graph(og_graph *graph) {
    if (graph->session) og_api()->ReleaseSession(graph->session);
    graph->session = NULL;
    og_clear(&graph->inputs);
    og_clear(&graph->outputs);
}

// `names` and `values` have room for the feeds, and after them for the fetches.
static onnxgrad_status run(const og_graph *graph, const onnxgrad_tensor *const *feeds,
                           size_t feed_count, const og_fetch *fetches, size_t fetch_count,
                           const char **names, OrtValue **values) {
    for (size_t i = 0; i < feed_count; i++) {
        names[i] = feeds[i]->name;
        TRY(og_value_of(feeds[i], &values[i]));
    }
    OrtValue **results = values + feed_count;
    for (size_t i = 0; i < fetch_count; i++) {
        names[feed_count + i] = fetches[i].output;
        if (fetches[i].target) TRY(og_value_of(fetches[i].target, &results[i]));
    }
    TRY(ORT(Run(graph->session, NULL, names, (const OrtValue *const *)values, feed_count,
                names + feed_count, fetch_count, results)));
    for (size_t i = 0; i < fetch_count; i++)
        if (!fetches[i].target) TRY(og_append_value(fetches[i].list, fetches[i].name, results[i]));
    return ONNXGRAD_OK;
}

onnxgrad_status og_run_graph(const og_graph *graph, const onnxgrad_tensor *const *feeds,
                             size_t feed_count, const og_fetch *fetches, size_t fetch_count) {
    size_t count = feed_count + fetch_count;
    const char **names = calloc(count + 1, sizeof *names);
    OrtValue **values = calloc(count + 1, sizeof *values);
    onnxgrad_status status =
        names && values ? run(graph, feeds, feed_count, fetches, fetch_count, names, values)
                        : NO_MEMORY;
    for (size_t i = 0; values && i < count; i++) og_api()->ReleaseValue(values[i]);
    free((void *)names);
    free(values);
    return status;
}
