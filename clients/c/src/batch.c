#include "batch.h"

#include <math.h>
#include <string.h>

static bool is_listed(json_t *names, const char *name) {
    size_t i;
    json_t *each;
    json_array_foreach (names, i, each)
        if (!strcmp(json_string_value(each), name)) return true;
    return false;
}

// onnxruntime's own message would not name the input.
static onnxgrad_status check_limit(const onnxgrad_tensor *tensor, json_t *limit) {
    if (!limit || tensor->type == ONNXGRAD_STRING) return ONNXGRAD_OK;
    double least = 0, most = 0, ignored = NAN;
    json_unpack(limit, "{s:F, s:F, s?F}", "least", &least, "most", &most, "ignored", &ignored);
    int64_t count = og_count_of(tensor->shape, tensor->rank);
    for (int64_t i = 0; i < count; i++) {
        double value = og_number_at(tensor, i);
        if (!(value >= least && value <= most) && value != ignored)
            return FAIL(BATCH, "'%s' holds %.16g, which is outside %.16g to %.16g", tensor->name,
                        value, least, most);
    }
    return ONNXGRAD_OK;
}

onnxgrad_status og_check_batch(const onnxgrad_tensors *batch, const onnxgrad_tensors *inputs,
                               json_t *limits, const og_manifest *manifest) {
    for (int32_t i = 0; i < batch->count; i++) {
        const char *name = batch->items[i].name;
        if (!og_find(inputs, name) && !is_listed(manifest->batch, name))
            return FAIL(BATCH, "the batch holds '%s', which is not an input", name);
        if (og_find(batch, name) != &batch->items[i])
            return FAIL(BATCH, "the batch holds '%s' twice", name);
    }
    bool has_rows = false;
    for (int32_t i = 0; i < inputs->count; i++) {
        const onnxgrad_tensor *wanted = &inputs->items[i], *given = og_find(batch, wanted->name);
        if (!given) return FAIL(BATCH, "the batch lacks '%s'", wanted->name);
        if (!og_fits(given, wanted))
            return FAIL(BATCH, "'%s' is %s, not %s", given->name, og_describe(given).text,
                        og_describe(wanted).text);
        // Without rows, a loss is 0 and some kernels hang. A later input, such as a cache, may be
        // empty.
        if (!has_rows && !given->bytes) return FAIL(BATCH, "'%s' is empty", given->name);
        has_rows |= given->rank > 0;
        TRY(check_limit(given, json_object_get(limits, given->name)));
    }
    return ONNXGRAD_OK;
}
