#include "manifest.h"

#include <stdlib.h>

#include "files.h"

static bool is_list_of_names(json_t *list) {
    size_t i;
    json_t *name;
    json_array_foreach (list, i, name)
        if (!json_is_string(name)) return false;
    return json_is_array(list);
}

static bool is_object_of(json_t *object, bool (*is_right)(json_t *)) {
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value)
        if (!is_right(value)) return false;
    return json_is_object(object);
}

static bool is_name(json_t *value) { return json_is_string(value); }

static bool is_limit(json_t *value) {
    double number;
    return !json_unpack(value, "{s:F, s:F, s?F}", "least", &number, "most", &number, "ignored",
                        &number);
}

static bool is_input(json_t *value) {
    const char *dtype;
    json_t *shape, *size;
    if (json_unpack(value, "{s:s, s:o}", "dtype", &dtype, "shape", &shape)) return false;
    size_t axis;
    json_array_foreach (shape, axis, size)
        if (!json_is_integer(size) && !is_name(size)) return false;
    return json_is_array(shape) || json_is_null(shape);
}

static bool describes_batch(json_t *inputs, json_t *batch) {
    size_t i;
    json_t *name;
    json_array_foreach (batch, i, name)
        if (!json_object_get(inputs, json_string_value(name))) return false;
    return is_object_of(inputs, is_input) && json_object_size(inputs) == json_array_size(batch);
}

static const char *malformed_key(const og_manifest *m) {
    if (!is_list_of_names(m->batch)) return "batch";
    if (!is_list_of_names(m->weights)) return "weights";
    if (!is_object_of(m->state, is_name)) return "state";
    if (m->metrics && !is_object_of(m->metrics, is_name)) return "metrics";
    if (m->limits && !is_object_of(m->limits, is_limit)) return "limits";
    if (m->inputs && !describes_batch(m->inputs, m->batch)) return "inputs";
    if (m->predict_inputs &&
        !(is_object_of(m->predict_inputs, is_input) && is_list_of_names(m->predict_outputs)))
        return "predict";
    if (m->predict_limits && !is_object_of(m->predict_limits, is_limit)) return "predict";
    return NULL;
}

onnxgrad_status og_check_format(const char *path, json_int_t format) {
    if (format == OG_FORMAT) return ONNXGRAD_OK;
    if (format < OG_FORMAT) return FAIL(FORMAT, "%s has no valid format number", path);
    return FAIL(FORMAT, "%s has format %lld, not %d: upgrade the onnxgrad library to read it", path,
                (long long)format, OG_FORMAT);
}

// A FILE cannot be handed to a Windows DLL that has another C runtime.
static size_t read_some(void *buffer, size_t size, void *file) {
    return fread(buffer, 1, size, file);
}

static onnxgrad_status read_from(const char *path, og_manifest *m) {
    if (og_is_missing(path)) return FAIL(FORMAT, "not an exported folder: there is no %s", path);
    FILE *file;
    int64_t size;
    json_error_t error;
    TRY(og_open_to_read(path, &file, &size));
    m->root = json_load_callback(read_some, file, JSON_REJECT_DUPLICATES, &error);
    fclose(file);
    if (!m->root) return FAIL(FORMAT, "%s is not JSON: %s", path, error.text);
    TRY(og_check_format(path, json_integer_value(json_object_get(m->root, "format"))));
    if (json_unpack_ex(m->root, &error, 0,
                       "{s:o, s:o, s:o, s:s, s:s, s?o, s?o, s?o, s?{s:o, s:o, s?o}, s?s, s?s}",  //
                       "batch", &m->batch, "state", &m->state, "weights", &m->weights,           //
                       "loss", &m->loss, "learning_rate", &m->learning_rate,                     //
                       "metrics", &m->metrics, "limits", &m->limits, "inputs", &m->inputs,       //
                       "predict", "inputs", &m->predict_inputs, "outputs", &m->predict_outputs,
                       "limits", &m->predict_limits,  //
                       "gradient_norm", &m->gradient_norm, "shared_weights", &m->shared_weights))
        return FAIL(FORMAT, "%s is not the manifest of an export: %s", path, error.text);
    const char *key = malformed_key(m);
    return key ? FAIL(FORMAT, "%s has a malformed '%s'", path, key) : ONNXGRAD_OK;
}

onnxgrad_status og_read_manifest(const char *folder, og_manifest *manifest) {
    *manifest = (og_manifest){0};
    char *path = og_join(folder, "/", "manifest.json");
    onnxgrad_status status = path ? read_from(path, manifest) : NO_MEMORY;
    free(path);
    return status;
}

onnxgrad_status og_declared_inputs(json_t *inputs, onnxgrad_tensors *list) {
    const char *name;
    json_t *input, *size;
    json_object_foreach (inputs, name, input) {
        json_t *shape = json_object_get(input, "shape");
        const char *dtype = json_string_value(json_object_get(input, "dtype"));
        const og_type *type = og_type_named(dtype);
        if (!type) return FAIL(FORMAT, "the input '%s' has the unsupported type %s", name, dtype);
        int32_t rank = json_is_null(shape) ? -1 : (int32_t)json_array_size(shape);
        TRY(og_append(list, (onnxgrad_tensor){.name = name, .type = type->code, .rank = rank}));
        int64_t *sizes = (int64_t *)og_last(list)->shape;
        size_t axis;
        json_array_foreach (shape, axis, size)
            sizes[axis] = json_is_integer(size) ? json_integer_value(size) : -1;
    }
    return ONNXGRAD_OK;
}
