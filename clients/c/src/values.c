#include "values.h"

#include <stdlib.h>
#include <string.h>

#include "files.h"

static onnxgrad_status text_value_of(const onnxgrad_tensor *tensor, OrtAllocator *allocator,
                                     OrtValue **value) {
    TRY(ORT(CreateTensorAsOrtValue(allocator, tensor->shape, (size_t)tensor->rank,
                                   ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING, value)));
    const char *text = tensor->data, *end = text + tensor->bytes;
    for (size_t i = 0; text < end; text += strlen(text) + 1)
        TRY(ORT(FillStringTensorElement(*value, text, i++)));
    return ONNXGRAD_OK;
}

onnxgrad_status og_value_of(const onnxgrad_tensor *tensor, OrtValue **value) {
    OrtAllocator *allocator;
    const OrtMemoryInfo *memory;
    TRY(ORT(GetAllocatorWithDefaultOptions(&allocator)));
    if (tensor->type == ONNXGRAD_STRING) return text_value_of(tensor, allocator, value);
    TRY(ORT(AllocatorGetInfo(allocator, &memory)));
    return ORT(CreateTensorWithDataAsOrtValue(memory, (void *)tensor->data, (size_t)tensor->bytes,
                                              tensor->shape, (size_t)tensor->rank,
                                              (ONNXTensorElementDataType)tensor->type, value));
}

static onnxgrad_status append_other(onnxgrad_tensors *list, const char *name) {
    return og_append(list, (onnxgrad_tensor){.name = name, .type = ONNXGRAD_OTHER});
}

onnxgrad_status og_append_described(onnxgrad_tensors *list, const char *name,
                                    const OrtTensorTypeAndShapeInfo *info) {
    ONNXTensorElementDataType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
    size_t rank;
    if (info) TRY(ORT(GetTensorElementType(info, &type)));
    if (!og_type_of(type)) return append_other(list, name);
    TRY(ORT(GetDimensionsCount(info, &rank)));
    TRY(og_append(list, (onnxgrad_tensor){.name = name, .type = type, .rank = (int32_t)rank}));
    return ORT(GetDimensions(info, (int64_t *)og_last(list)->shape, rank));
}

static onnxgrad_status allocate(onnxgrad_tensor *tensor, size_t bytes) {
    void *data = realloc((void *)tensor->data, bytes ? bytes : 1);
    if (!data) return NO_MEMORY;
    tensor->data = data;
    tensor->bytes = (int64_t)bytes;
    return ONNXGRAD_OK;
}

static onnxgrad_status copy_texts(onnxgrad_tensor *tensor, size_t count, const OrtValue *value) {
    size_t length;
    TRY(ORT(GetStringTensorDataLength(value, &length)));
    TRY(allocate(tensor, length + count));
    char *text = (char *)tensor->data;
    for (size_t i = 0; i < count; i++, text += length + 1) {
        TRY(ORT(GetStringTensorElementLength(value, i, &length)));
        TRY(ORT(GetStringTensorElement(value, length, i, text)));
        if (memchr(text, 0, length))
            return FAIL(RUNTIME, "a text of '%s' holds a zero byte", tensor->name);
        text[length] = '\0';
    }
    return ONNXGRAD_OK;
}

static onnxgrad_status append_tensor(onnxgrad_tensors *list, const char *name, OrtValue *value) {
    OrtTensorTypeAndShapeInfo *info;
    TRY(ORT(GetTensorTypeAndShape(value, &info)));
    onnxgrad_status status = og_append_described(list, name, info);
    og_api()->ReleaseTensorTypeAndShapeInfo(info);
    if (status || og_last(list)->type == ONNXGRAD_OTHER) return status;
    onnxgrad_tensor *tensor = og_last(list);
    size_t count = (size_t)og_count_of(tensor->shape, tensor->rank);
    if (tensor->type == ONNXGRAD_STRING) return copy_texts(tensor, count, value);
    void *data;
    TRY(allocate(tensor, count * (size_t)og_type_of(tensor->type)->size));
    TRY(ORT(GetTensorMutableData(value, &data)));
    if (count) memcpy((void *)tensor->data, data, (size_t)tensor->bytes);
    return ONNXGRAD_OK;
}

// Appends the keys and the values of one item of a sequence, if it is a map.
static onnxgrad_status append_map(onnxgrad_tensors *parts, const OrtValue *sequence, size_t index) {
    OrtAllocator *allocator;
    OrtValue *map;
    ONNXType kind;
    TRY(ORT(GetAllocatorWithDefaultOptions(&allocator)));
    TRY(ORT(GetValue(sequence, (int)index, allocator, &map)));
    onnxgrad_status status = ORT(GetValueType(map, &kind));
    for (int side = 0; !status && kind == ONNX_TYPE_MAP && side < 2; side++) {
        OrtValue *part = NULL;
        status = ORT(GetValue(map, side, allocator, &part));
        if (!status) status = append_tensor(parts, "", part);
        og_api()->ReleaseValue(part);
    }
    og_api()->ReleaseValue(map);
    return status;
}

// `parts` holds each row's keys and values in turn.
static onnxgrad_status append_table(onnxgrad_tensors *list, const char *name,
                                    const onnxgrad_tensors *parts) {
    if (!parts->count) return append_other(list, name);
    onnxgrad_tensor keys = parts->items[0], first = parts->items[1];
    for (int32_t i = 0; i < parts->count; i += 2) {
        const onnxgrad_tensor *own = &parts->items[i];
        if (own->bytes != keys.bytes || memcmp(own->data, keys.data, (size_t)keys.bytes) ||
            own[1].bytes != first.bytes)
            return append_other(list, name);
    }
    int64_t rows = parts->count / 2, shape[] = {rows, first.shape[0]};
    TRY(og_append(list, (onnxgrad_tensor){name, shape, NULL, rows * first.bytes, first.type, 2}));
    char *table = (char *)og_last(list)->data;
    for (int64_t row = 0; row < rows; row++)
        memcpy(table + row * first.bytes, parts->items[2 * row + 1].data, (size_t)first.bytes);
    keys.name = og_join(name, ".", "keys");
    onnxgrad_status status = keys.name ? og_append(list, keys) : NO_MEMORY;
    free((void *)keys.name);
    return status;
}

onnxgrad_status og_append_value(onnxgrad_tensors *list, const char *name, OrtValue *value) {
    int is_there;
    ONNXType kind = ONNX_TYPE_UNKNOWN;
    TRY(ORT(HasValue(value, &is_there)));
    if (is_there) TRY(ORT(GetValueType(value, &kind)));
    if (kind == ONNX_TYPE_TENSOR) return append_tensor(list, name, value);
    if (kind != ONNX_TYPE_SEQUENCE) return append_other(list, name);
    size_t count;
    TRY(ORT(GetValueCount(value, &count)));
    onnxgrad_tensors parts = {0};
    onnxgrad_status status = ONNXGRAD_OK;
    for (size_t i = 0; !status && i < count; i++) status = append_map(&parts, value, i);
    if (!status) status = append_table(list, name, &parts);
    og_clear(&parts);
    return status;
}
