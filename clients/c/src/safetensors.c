#include "safetensors.h"

#include <stdlib.h>
#include <string.h>

#include "files.h"

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "safetensors files are little-endian"
#endif

#define METADATA "__metadata__"
#define DAMAGED(reason, ...) FAIL(STATE, "%s is damaged: " reason, __VA_ARGS__)
enum { MOST_HEADER_BYTES = 100000000, MOST_AXES = 64 };

typedef struct {
    const char *name, *dtype;
    json_t *shape;
    json_int_t begin, end;
} entry;

static int by_offsets(const void *first, const void *second) {
    const entry *a = first, *b = second;
    if (a->begin != b->begin) return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

// `left` is the size of the file, and becomes that of its data.
static onnxgrad_status read_header(const char *path, FILE *file, int64_t *left, json_t **header) {
    int64_t size;
    if (fread(&size, 8, 1, file) != 1 || size < 2 || size > *left - 8 || size > MOST_HEADER_BYTES)
        return FAIL(STATE, "%s is cut short, or is not a safetensors file", path);
    *left -= 8 + size;
    char *text = malloc((size_t)size);
    if (!text) return NO_MEMORY;
    json_error_t error;
    *header = json_loadb(text, fread(text, 1, (size_t)size, file), JSON_REJECT_DUPLICATES, &error);
    free(text);
    if (!*header) return DAMAGED("its header is not JSON: %s", path, error.text);
    return json_is_object(*header) ? ONNXGRAD_OK : DAMAGED("its header is not an object", path);
}

static onnxgrad_status take_metadata(const char *path, json_t *header, json_t **metadata) {
    json_t *found = json_object_get(header, METADATA), *value;
    *metadata = found && !json_is_null(found) ? json_incref(found) : json_object();
    json_object_del(header, METADATA);
    if (!*metadata) return NO_MEMORY;
    if (!json_is_object(*metadata)) return DAMAGED("its metadata is not an object", path);
    const char *key;
    json_object_foreach (*metadata, key, value)
        if (!json_is_string(value)) return DAMAGED("its metadata '%s' is not text", path, key);
    return ONNXGRAD_OK;
}

static onnxgrad_status read_tensor(const char *path, FILE *file, const entry *each,
                                   onnxgrad_tensors *tensors) {
    const og_type *type = og_type_in_file(each->dtype);
    if (!type) return DAMAGED("'%s' has the unknown type %s", path, each->name, each->dtype);
    int64_t shape[MOST_AXES];
    int32_t rank = (int32_t)json_array_size(each->shape);
    for (int32_t axis = 0; axis < rank; axis++) {
        json_t *size = json_array_get(each->shape, (size_t)axis);
        shape[axis] = json_is_integer(size) ? json_integer_value(size) : -1;
    }
    int64_t count = og_count_of(shape, rank), bytes = each->end - each->begin;
    if (count < 0 || count * type->size != bytes)
        return DAMAGED("the shape of '%s' does not fit its bytes", path, each->name);
    TRY(og_append(tensors, (onnxgrad_tensor){each->name, shape, NULL, bytes, type->code, rank}));
    if (fread((void *)og_last(tensors)->data, 1, (size_t)bytes, file) != (size_t)bytes)
        return FAIL(IO, "cannot read '%s' from %s", each->name, path);
    return ONNXGRAD_OK;
}

// The tensors must fill the data exactly, so no more is allocated than the file holds.
static onnxgrad_status read_tensors(const char *path, FILE *file, int64_t data_size, json_t *header,
                                    entry *entries, onnxgrad_tensors *tensors) {
    size_t count = 0;
    const char *name;
    json_t *value;
    json_object_foreach (header, name, value) {
        entry *each = &entries[count++];
        each->name = name;
        if (json_unpack(value, "{s:s, s:o, s:[II!]}", "dtype", &each->dtype, "shape", &each->shape,
                        "data_offsets", &each->begin, &each->end) ||
            !json_is_array(each->shape) || json_array_size(each->shape) > MOST_AXES)
            return DAMAGED("the entry of '%s' is malformed", path, name);
    }
    qsort(entries, count, sizeof *entries, by_offsets);
    int64_t position = 0;
    for (const entry *each = entries; each < entries + count; position = each++->end) {
        if (each->begin != position || each->end < position)
            return DAMAGED("the offsets of '%s' overlap or leave a gap", path, each->name);
        if (each->end > data_size) return DAMAGED("it is cut short in '%s'", path, each->name);
        TRY(read_tensor(path, file, each, tensors));
    }
    return position == data_size ? ONNXGRAD_OK : DAMAGED("bytes follow its last tensor", path);
}

onnxgrad_status og_read_safetensors(const char *path, onnxgrad_tensors *tensors,
                                    json_t **metadata) {
    FILE *file;
    int64_t size;
    TRY(og_open_to_read(path, &file, &size));
    json_t *header = NULL;
    onnxgrad_status status = read_header(path, file, &size, &header);
    if (!status) status = take_metadata(path, header, metadata);
    entry *entries = calloc(json_object_size(header) + 1, sizeof *entries);
    if (!status && !entries) status = NO_MEMORY;
    if (!status) status = read_tensors(path, file, size, header, entries, tensors);
    free(entries);
    json_decref(header);
    fclose(file);
    return status;
}

typedef struct {
    const onnxgrad_tensor **tensors;
    int32_t count;
    char *header;
    size_t header_size;
} layout;

// Wide types go first, so that each tensor is aligned for a reader that maps the file.
static int by_width_and_name(const void *first, const void *second) {
    const onnxgrad_tensor *const *a = first, *const *b = second;
    int wider = og_type_of((*b)->type)->size - og_type_of((*a)->type)->size;
    return wider ? wider : strcmp((*a)->name, (*b)->name);
}

static json_t *entry_of(const onnxgrad_tensor *tensor, json_int_t begin) {
    json_t *shape = json_array();
    for (int32_t axis = 0; axis < tensor->rank; axis++) {
        if (json_array_append_new(shape, json_integer(tensor->shape[axis]))) {
            json_decref(shape);
            return NULL;
        }
    }
    return json_pack("{s:s, s:o, s:[II]}", "dtype", og_type_of(tensor->type)->file_name, "shape",
                     shape, "data_offsets", begin, (json_int_t)(begin + tensor->bytes));
}

static bool make_header(layout *plan, json_t *metadata) {
    json_t *header = json_pack("{s:O}", METADATA, metadata);
    bool failed = !header;
    json_int_t position = 0;
    for (int32_t i = 0; !failed && i < plan->count; position += plan->tensors[i++]->bytes)
        failed = json_object_set_new(header, plan->tensors[i]->name,
                                     entry_of(plan->tensors[i], position));
    size_t size = failed ? 0 : json_dumpb(header, NULL, 0, JSON_COMPACT);
    plan->header_size = (size + 7) / 8 * 8;
    plan->header = size ? malloc(plan->header_size) : NULL;
    if (plan->header) memset(plan->header, ' ', plan->header_size);
    bool made = plan->header && json_dumpb(header, plan->header, size, JSON_COMPACT) == size;
    json_decref(header);
    return made;
}

static bool fill(FILE *file, const void *content) {
    const layout *plan = content;
    uint64_t size = plan->header_size;
    bool written = fwrite(&size, 8, 1, file) && fwrite(plan->header, plan->header_size, 1, file);
    for (int32_t i = 0; written && i < plan->count; i++) {
        size_t bytes = (size_t)plan->tensors[i]->bytes;
        written = fwrite(plan->tensors[i]->data, 1, bytes, file) == bytes;
    }
    return written;
}

onnxgrad_status og_write_safetensors(const char *path, const onnxgrad_tensors *tensors,
                                     json_t *metadata) {
    layout plan = {.count = tensors->count};
    plan.tensors = calloc((size_t)plan.count + 1, sizeof *plan.tensors);
    if (!plan.tensors) return NO_MEMORY;
    for (int32_t i = 0; i < plan.count; i++) plan.tensors[i] = &tensors->items[i];
    qsort((void *)plan.tensors, (size_t)plan.count, sizeof *plan.tensors, by_width_and_name);
    onnxgrad_status status =
        make_header(&plan, metadata) ? og_write_aside(path, fill, &plan) : NO_MEMORY;
    free(plan.header);
    free((void *)plan.tensors);
    return status;
}
