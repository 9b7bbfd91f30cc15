#include "state.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

#include "safetensors.h"

// The manifest's keys that `onnxgrad apply` looks for. The first few must agree with a state's.
static const char *const ORIGIN[] = {"model", "adaptation", "optimizer", "betas_crc32",
                                     "tied",  "rules",      "metadata",  "weights"};
enum { COMPARED = 4 };

typedef struct {
    char text[11];
} checksum;

static checksum checksum_of(const onnxgrad_tensors *tensors) {
    uint32_t sum = 0;
    for (int32_t i = 0; i < tensors->count; i++) {
        const onnxgrad_tensor *each = &tensors->items[i];
        uLong of_name = crc32_z(0, (const Bytef *)each->name, strlen(each->name));
        sum += (uint32_t)crc32_z(of_name, each->data, (size_t)each->bytes);
    }
    checksum result;
    snprintf(result.text, sizeof result.text, "%" PRIu32, sum);
    return result;
}

static const char *text_at(json_t *object, const char *key) {
    return json_string_value(json_object_get(object, key));
}

onnxgrad_tensor *og_state_tensor(const og_state *state, const char *name) {
    json_t *position = json_object_get(state->positions, name);
    return position ? &state->tensors.items[json_integer_value(position)] : NULL;
}

static onnxgrad_status check_origin(const char *path, json_t *about, json_t *manifest) {
    if (!json_is_object(about))
        return FAIL(STATE, "%s is damaged: its metadata 'onnxgrad' is not a JSON object", path);
    json_t *format = json_object_get(about, "format");
    if (format) TRY(og_check_format(path, json_integer_value(format)));
    const char *kind = text_at(about, "kind");
    if (kind && strcmp(kind, "state"))
        return FAIL(STATE, "%s is a %s, not the state of an export", path, kind);
    for (size_t i = 0; i < COMPARED; i++) {
        json_t *own = json_object_get(about, ORIGIN[i]);
        json_t *wanted = json_object_get(manifest, ORIGIN[i]);
        if (own && wanted && !json_equal(own, wanted))
            return FAIL(STATE, "%s is the state of another export: its '%s' differs", path,
                        ORIGIN[i]);
    }
    return ONNXGRAD_OK;
}

static onnxgrad_status check_metadata(const char *path, const og_state *state, json_t *manifest) {
    const char *format = text_at(state->metadata, "format");
    const char *about = text_at(state->metadata, "onnxgrad");
    const char *crc = text_at(state->metadata, "crc32");
    // Other writers put a word here, such as "np" or "pt".
    if (format && *format >= '0' && *format <= '9')
        TRY(og_check_format(path, strtoll(format, NULL, 10)));
    if (about) {
        json_t *parsed = json_loads(about, JSON_REJECT_DUPLICATES, NULL);
        onnxgrad_status status = check_origin(path, parsed, manifest);
        json_decref(parsed);
        TRY(status);
    }
    if (crc && strcmp(crc, checksum_of(&state->tensors).text))
        return FAIL(STATE, "%s is damaged: its tensors do not match its crc32", path);
    return ONNXGRAD_OK;
}

// A state that came without its origin is saved with it, so that it can be applied anywhere.
static onnxgrad_status complete_metadata(json_t *metadata, json_t *manifest) {
    bool failed = json_object_set_new(metadata, "format", json_sprintf("%d", OG_FORMAT));
    if (json_object_get(metadata, "onnxgrad")) return failed ? NO_MEMORY : ONNXGRAD_OK;
    json_t *about = json_pack("{s:i, s:s}", "format", OG_FORMAT, "kind", "state");
    for (size_t i = 0; i < sizeof ORIGIN / sizeof *ORIGIN; i++) {
        json_t *value = json_object_get(manifest, ORIGIN[i]);
        failed |= value && json_object_set(about, ORIGIN[i], value);
    }
    size_t size = json_dumpb(about, NULL, 0, 0);
    char *text = size ? malloc(size) : NULL;
    failed = failed || !text || json_dumpb(about, text, size, 0) != size ||
             json_object_set_new(metadata, "onnxgrad", json_stringn(text, size));
    free(text);
    json_decref(about);
    return failed ? NO_MEMORY : ONNXGRAD_OK;
}

// The names of the state, as the keys of an object. NULL if memory runs out.
static json_t *names_in(const og_manifest *manifest) {
    json_t *names = json_pack("{s:n}", manifest->learning_rate), *weight;
    bool failed = json_object_update(names, manifest->state);
    size_t i;
    json_array_foreach (manifest->weights, i, weight)
        failed |= json_object_set(names, json_string_value(weight), weight) != 0;
    if (failed) json_decref(names);
    return failed ? NULL : names;
}

static onnxgrad_status check_names(const char *path, json_t *present, json_t *wanted) {
    const char *name;
    json_t *unused;
    json_object_foreach (wanted, name, unused)
        if (!json_object_get(present, name)) return FAIL(STATE, "%s lacks '%s'", path, name);
    json_object_foreach (present, name, unused)
        if (!json_object_get(wanted, name))
            return FAIL(STATE, "%s holds '%s', which this export lacks", path, name);
    return ONNXGRAD_OK;
}

static onnxgrad_status check_alike(const char *path, const onnxgrad_tensor *own,
                                   const og_state *current) {
    const onnxgrad_tensor *wanted = og_state_tensor(current, own->name);
    if (og_fits(own, wanted)) return ONNXGRAD_OK;
    return FAIL(STATE, "%s: '%s' is %s, not %s", path, own->name, og_describe(own).text,
                og_describe(wanted).text);
}

// Infinity is allowed, since a model may store a mask that way.
static onnxgrad_status check_no_nan(const char *path, const onnxgrad_tensor *tensor) {
    if (og_all_finite(tensor)) return ONNXGRAD_OK;
    for (int64_t i = og_count_of(tensor->shape, tensor->rank); i--;)
        if (isnan(og_number_at(tensor, i)))
            return FAIL(STATE, "%s: '%s' holds NaN", path, tensor->name);
    return ONNXGRAD_OK;
}

static onnxgrad_status find_scalars(const char *path, og_state *state,
                                    const og_manifest *manifest) {
    const onnxgrad_tensor *rate = state->rate = og_state_tensor(state, manifest->learning_rate);
    if (rate->rank || (rate->type != ONNXGRAD_FLOAT32 && rate->type != ONNXGRAD_FLOAT64) ||
        !og_all_finite(rate) || og_number_at(rate, 0) < 0)
        return FAIL(STATE, "%s: '%s' is not a finite float of at least 0", path, rate->name);
    // It is not called "step" if the model uses that name, but it is the only integer.
    const char *name;
    json_t *output;
    json_object_foreach (manifest->state, name, output) {
        onnxgrad_tensor *each = og_state_tensor(state, name);
        if (each->type == ONNXGRAD_INT64 && !each->rank) state->step_count = each;
    }
    if (!state->step_count) return FAIL(STATE, "%s has no int64 step count", path);
    if (og_number_at(state->step_count, 0) < 0)
        return FAIL(STATE, "%s: '%s' is negative", path, state->step_count->name);
    return ONNXGRAD_OK;
}

onnxgrad_status og_read_state(const char *path, const og_manifest *manifest,
                              const og_state *current, og_state *state) {
    *state = (og_state){.positions = json_object()};
    onnxgrad_tensors *tensors = &state->tensors;
    TRY(og_read_safetensors(path, tensors, &state->metadata));
    TRY(check_metadata(path, state, manifest->root));
    for (int32_t i = 0; i < tensors->count; i++)
        if (json_object_set_new(state->positions, tensors->items[i].name, json_integer(i)))
            return NO_MEMORY;
    json_t *names = names_in(manifest);
    onnxgrad_status status = names ? check_names(path, state->positions, names) : NO_MEMORY;
    json_decref(names);
    TRY(status);
    for (int32_t i = 0; i < tensors->count; i++) {
        if (current) TRY(check_alike(path, &tensors->items[i], current));
        TRY(check_no_nan(path, &tensors->items[i]));
    }
    TRY(find_scalars(path, state, manifest));
    return complete_metadata(state->metadata, manifest->root);
}

onnxgrad_status og_write_state(const char *path, const og_state *state) {
    json_t *crc = json_string(checksum_of(&state->tensors).text);
    if (json_object_set_new(state->metadata, "crc32", crc)) return NO_MEMORY;
    return og_write_safetensors(path, &state->tensors, state->metadata);
}

void og_free_state(og_state *state) {
    og_clear(&state->tensors);
    json_decref(state->positions);
    json_decref(state->metadata);
}
