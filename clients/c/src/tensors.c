#include "tensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Never NULL for 0 bytes, so that NULL always means failure.
static void *copy_of(const void *source, size_t bytes) {
    void *copy = malloc(bytes ? bytes : 1);
    return copy && source ? memcpy(copy, source, bytes) : copy;
}

static void free_tensor(onnxgrad_tensor *tensor) {
    free((void *)tensor->name);
    free((void *)tensor->shape);
    free((void *)tensor->data);
}

onnxgrad_status og_append(onnxgrad_tensors *list, onnxgrad_tensor tensor) {
    if (list->count == list->capacity) {
        if (list->capacity > 1 << 24) return NO_MEMORY;
        int32_t capacity = list->capacity * 2 + 4;
        onnxgrad_tensor *items = realloc(list->items, (size_t)capacity * sizeof *items);
        if (!items) return NO_MEMORY;
        list->items = items;
        list->capacity = capacity;
    }
    size_t axes = tensor.rank > 0 ? (size_t)tensor.rank : 0;
    tensor.name = copy_of(tensor.name, strlen(tensor.name) + 1);
    tensor.shape = copy_of(tensor.shape, axes * sizeof *tensor.shape);
    tensor.data = copy_of(tensor.data, (size_t)tensor.bytes);
    if (!tensor.name || !tensor.shape || !tensor.data) {
        free_tensor(&tensor);
        return NO_MEMORY;
    }
    list->items[list->count++] = tensor;
    return ONNXGRAD_OK;
}

const onnxgrad_tensor *og_find(const onnxgrad_tensors *list, const char *name) {
    for (int32_t i = 0; i < list->count; i++)
        if (!strcmp(list->items[i].name, name)) return &list->items[i];
    return NULL;
}

void og_clear(onnxgrad_tensors *list) {
    for (int32_t i = 0; i < list->count; i++) free_tensor(&list->items[i]);
    free(list->items);
    *list = (onnxgrad_tensors){0};
}

bool og_fits(const onnxgrad_tensor *tensor, const onnxgrad_tensor *wanted) {
    if (tensor->type != wanted->type) return false;
    if (wanted->rank >= 0 && tensor->rank != wanted->rank) return false;
    for (int32_t axis = 0; axis < wanted->rank; axis++)
        if (wanted->shape[axis] >= 0 && tensor->shape[axis] != wanted->shape[axis]) return false;
    return true;
}

og_description og_describe(const onnxgrad_tensor *tensor) {
    og_description result;
    const og_type *type = og_type_of(tensor->type);
    char *at = result.text, *end = at + sizeof result.text;
    at += snprintf(at, (size_t)(end - at), "%s", type ? type->name : "another type");
    if (tensor->rank < 0) return result;
    at += snprintf(at, (size_t)(end - at), " [");
    int32_t axis = 0;
    for (; axis < tensor->rank && end - at > 32; axis++) {
        const char *comma = axis ? ", " : "";
        if (tensor->shape[axis] < 0) at += snprintf(at, (size_t)(end - at), "%s?", comma);
        else at += snprintf(at, (size_t)(end - at), "%s%" PRId64, comma, tensor->shape[axis]);
    }
    snprintf(at, (size_t)(end - at), "%s]", axis < tensor->rank ? ", ..." : "");
    return result;
}

static onnxgrad_status check_data(const onnxgrad_tensor *tensor) {
    const og_type *type = og_type_of(tensor->type);
    const char *name = tensor->name;
    const uint8_t *data = tensor->data;
    if (!type) return FAIL(BATCH, "'%s' has the unknown type %" PRId32, name, tensor->type);
    int64_t count = og_count_of(tensor->shape, tensor->rank);
    if (tensor->rank < 0 || count < 0)
        return FAIL(BATCH, "'%s' has a negative rank or size, or too many elements", name);
    if (type->code == ONNXGRAD_STRING) {
        int64_t texts = 0;
        for (int64_t i = 0; i < tensor->bytes; i++) texts += !data[i];
        if (texts == count && (count ? !data[tensor->bytes - 1] : !tensor->bytes))
            return ONNXGRAD_OK;
        return FAIL(BATCH, "'%s' must hold %" PRId64 " texts, each ended by a zero byte", name,
                    count);
    }
    if (tensor->bytes != count * type->size)
        return FAIL(BATCH, "'%s' has %" PRId64 " bytes, but %s takes %" PRId64, name, tensor->bytes,
                    og_describe(tensor).text, count * type->size);
    for (int64_t i = 0; type->code == ONNXGRAD_BOOL && i < count; i++)
        if (data[i] > 1) return FAIL(BATCH, "'%s' holds %d, but a bool is 0 or 1", name, data[i]);
    return ONNXGRAD_OK;
}

onnxgrad_status onnxgrad_tensors_create(onnxgrad_tensors **list) {
    REQUIRE(list);
    *list = calloc(1, sizeof **list);
    return *list ? ONNXGRAD_OK : NO_MEMORY;
}

onnxgrad_status onnxgrad_tensors_add(onnxgrad_tensors *list, const char *name, onnxgrad_type type,
                                     const int64_t *shape, int32_t rank, const void *data,
                                     int64_t bytes) {
    REQUIRE(list);
    REQUIRE(name);
    if (rank > 0) REQUIRE(shape);
    if (bytes > 0) REQUIRE(data);
    onnxgrad_tensor tensor = {name, shape, data, bytes, type, rank};
    TRY(check_data(&tensor));
    return og_append(list, tensor);
}

int32_t onnxgrad_tensors_count(const onnxgrad_tensors *list) { return list ? list->count : 0; }

onnxgrad_status onnxgrad_tensors_get(const onnxgrad_tensors *list, int32_t index,
                                     onnxgrad_tensor *tensor) {
    REQUIRE(list);
    REQUIRE(tensor);
    if (index < 0 || index >= list->count)
        return FAIL(USAGE, "a list of %" PRId32 " has no tensor %" PRId32, list->count, index);
    *tensor = list->items[index];
    return ONNXGRAD_OK;
}

onnxgrad_status onnxgrad_tensors_find(const onnxgrad_tensors *list, const char *name,
                                      onnxgrad_tensor *tensor) {
    REQUIRE(list);
    REQUIRE(name);
    REQUIRE(tensor);
    const onnxgrad_tensor *found = og_find(list, name);
    if (!found) return FAIL(USAGE, "the list has no tensor '%s'", name);
    *tensor = *found;
    return ONNXGRAD_OK;
}

void onnxgrad_tensors_free(onnxgrad_tensors *list) {
    if (list) og_clear(list);
    free(list);
}
