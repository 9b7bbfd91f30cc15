#include "trainer.h"

#include <float.h>
#include <inttypes.h>
#include <stdlib.h>

#include "files.h"

static const char *const GRAPH_FILES[] = {"train.onnx", "eval.onnx", "predict.onnx"};

static onnxgrad_status open_folder(onnxgrad_trainer *trainer, const char *folder) {
    // The graphs are loaded later, perhaps from another working directory.
    TRY(og_absolute_path(folder, &trainer->folder));
    TRY(og_read_manifest(trainer->folder, &trainer->manifest));
    char *path = og_join(trainer->folder, "/", "state.safetensors");
    if (!path) return NO_MEMORY;
    onnxgrad_status status = og_read_state(path, &trainer->manifest, NULL, &trainer->state);
    free(path);
    return status ? status : og_start_runtime(&trainer->environment);
}

onnxgrad_status onnxgrad_open(const char *folder, int32_t threads, onnxgrad_trainer **trainer) {
    REQUIRE(trainer);
    *trainer = NULL;
    REQUIRE(folder);
    if (threads < 0) return FAIL(USAGE, "threads must be at least 0, not %" PRId32, threads);
    onnxgrad_trainer *opened = calloc(1, sizeof *opened);
    if (!opened) return NO_MEMORY;
    opened->threads = threads;
    onnxgrad_status status = open_folder(opened, folder);
    if (status) onnxgrad_close(opened);
    else *trainer = opened;
    return status;
}

void onnxgrad_close(onnxgrad_trainer *trainer) {
    if (!trainer) return;
    for (int i = 0; i < OG_GRAPH_COUNT; i++) og_free_graph(&trainer->graphs[i]);
    if (trainer->environment) og_api()->ReleaseEnv(trainer->environment);
    og_clear(&trainer->next_state);
    og_free_state(&trainer->state);
    json_decref(trainer->manifest.root);
    free(trainer->folder);
    free(trainer);
}

static onnxgrad_status check_readable(const onnxgrad_trainer *trainer, const char *name) {
    FILE *file;
    int64_t size;
    char *path = og_join(trainer->folder, "/", name);
    onnxgrad_status status = path ? og_open_to_read(path, &file, &size) : NO_MEMORY;
    if (!status) fclose(file);
    free(path);
    return status;
}

// The graph of a later export might accept this state, and train something else.
static onnxgrad_status check_same_export(const onnxgrad_trainer *trainer) {
    og_manifest now;
    onnxgrad_status status = og_read_manifest(trainer->folder, &now);
    if (!status && !json_equal(now.root, trainer->manifest.root))
        status = FAIL(IO, "%s has been replaced since it was opened", trainer->folder);
    json_decref(now.root);
    return status;
}

// A client may have saved over state.safetensors, so only the graph knows the true shapes.
static onnxgrad_status check_state_fits(const onnxgrad_trainer *trainer, const og_graph *graph) {
    for (int32_t i = 0; i < graph->inputs.count; i++) {
        const onnxgrad_tensor *wanted = &graph->inputs.items[i];
        const onnxgrad_tensor *own = og_state_tensor(&trainer->state, wanted->name);
        if (own && !og_fits(own, wanted))
            return FAIL(STATE, "%s/state.safetensors: '%s' is %s, not %s", trainer->folder,
                        own->name, og_describe(own).text, og_describe(wanted).text);
    }
    return ONNXGRAD_OK;
}

onnxgrad_status og_start(onnxgrad_trainer *trainer, og_purpose purpose) {
    og_graph *graph = &trainer->graphs[purpose];
    if (graph->session) return ONNXGRAD_OK;
    const char *shared = trainer->manifest.shared_weights;
    TRY(check_readable(trainer, GRAPH_FILES[purpose]));
    if (shared) TRY(check_readable(trainer, shared));
    char *path = og_join(trainer->folder, "/", GRAPH_FILES[purpose]);
    if (!path) return NO_MEMORY;
    onnxgrad_status status = og_load_graph(trainer->environment, path, trainer->threads, graph);
    free(path);
    if (!status) status = check_same_export(trainer);
    if (!status) status = check_state_fits(trainer, graph);
    if (status) og_free_graph(graph);
    return status;
}

onnxgrad_status og_batch_inputs(onnxgrad_trainer *trainer, og_purpose purpose,
                                onnxgrad_tensors *list) {
    const og_manifest *manifest = &trainer->manifest;
    json_t *declared = purpose == OG_PREDICT ? manifest->predict_inputs : manifest->inputs, *name;
    if (declared) return og_declared_inputs(declared, list);
    if (purpose == OG_PREDICT)
        return FAIL(USAGE, "%s has no predict.onnx: export it again, or use evaluate",
                    trainer->folder);
    // In an early export, only the graphs describe the inputs.
    TRY(og_start(trainer, purpose));
    size_t i;
    json_array_foreach (manifest->batch, i, name) {
        const char *text = json_string_value(name);
        const onnxgrad_tensor *input = og_find(&trainer->graphs[purpose].inputs, text);
        if (!input) return FAIL(FORMAT, "%s has no input '%s'", GRAPH_FILES[purpose], text);
        TRY(og_append(list, *input));
    }
    return ONNXGRAD_OK;
}

static onnxgrad_status list_inputs(onnxgrad_trainer *trainer, og_purpose purpose,
                                   onnxgrad_tensors **inputs) {
    REQUIRE(inputs);
    *inputs = NULL;
    REQUIRE(trainer);
    onnxgrad_tensors *list;
    TRY(onnxgrad_tensors_create(&list));
    onnxgrad_status status = og_batch_inputs(trainer, purpose, list);
    if (status) onnxgrad_tensors_free(list);
    else *inputs = list;
    return status;
}

onnxgrad_status onnxgrad_inputs(onnxgrad_trainer *trainer, onnxgrad_tensors **inputs) {
    return list_inputs(trainer, OG_TRAIN, inputs);
}

onnxgrad_status onnxgrad_predict_inputs(onnxgrad_trainer *trainer, onnxgrad_tensors **inputs) {
    return list_inputs(trainer, OG_PREDICT, inputs);
}

onnxgrad_status onnxgrad_save_state(const onnxgrad_trainer *trainer, const char *path) {
    REQUIRE(trainer);
    REQUIRE(path);
    return og_write_state(path, &trainer->state);
}

onnxgrad_status onnxgrad_restore_state(onnxgrad_trainer *trainer, const char *path) {
    REQUIRE(trainer);
    REQUIRE(path);
    og_state read;
    onnxgrad_status status = og_read_state(path, &trainer->manifest, &trainer->state, &read);
    og_free_state(status ? &read : &trainer->state);
    if (!status) trainer->state = read;
    return status;
}

onnxgrad_status onnxgrad_get_learning_rate(const onnxgrad_trainer *trainer, double *rate) {
    REQUIRE(trainer);
    REQUIRE(rate);
    *rate = og_number_at(trainer->state.rate, 0);
    return ONNXGRAD_OK;
}

onnxgrad_status onnxgrad_set_learning_rate(onnxgrad_trainer *trainer, double rate) {
    REQUIRE(trainer);
    const onnxgrad_tensor *own = trainer->state.rate;
    bool is_wide = own->type == ONNXGRAD_FLOAT64;
    if (!(rate >= 0 && rate <= (is_wide ? DBL_MAX : FLT_MAX)))
        return FAIL(USAGE, "the learning rate must be finite and at least 0, not %g", rate);
    if (is_wide) *(double *)own->data = rate;
    else *(float *)own->data = (float)rate;
    return ONNXGRAD_OK;
}

onnxgrad_status onnxgrad_get_step_count(const onnxgrad_trainer *trainer, int64_t *count) {
    REQUIRE(trainer);
    REQUIRE(count);
    *count = *(const int64_t *)trainer->state.step_count->data;
    return ONNXGRAD_OK;
}
