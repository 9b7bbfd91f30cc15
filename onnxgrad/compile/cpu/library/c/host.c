// Registering the operators with onnxruntime, and calling it back.
#include "host.h"

#include <stdlib.h>

#define DOMAIN_NAME "onnxgrad.native"
#define API_VERSION 17  // the first that lends an operator the session's threads

// Raise it here and in runtime/library.py when a node's inputs or settings change their meaning.
EXPORTED const int library_version = 1;

enum {
    CREATE_STATUS = 0,
    CREATE_CUSTOM_OP_DOMAIN = 26,
    CUSTOM_OP_DOMAIN_ADD = 27,
    ADD_CUSTOM_OP_DOMAIN = 28,
    GET_TENSOR_MUTABLE_DATA = 51,
    GET_TENSOR_ELEMENT_TYPE = 60,
    GET_DIMENSIONS_COUNT = 61,
    GET_DIMENSIONS = 62,
    GET_TENSOR_TYPE_AND_SHAPE = 65,
    CONTEXT_GET_INPUT_COUNT = 88,
    CONTEXT_GET_OUTPUT_COUNT = 89,
    CONTEXT_GET_INPUT = 90,
    CONTEXT_GET_OUTPUT = 91,
    RELEASE_TENSOR_TYPE_AND_SHAPE_INFO = 99,
    INFO_GET_ATTRIBUTE_ARRAY_INT64 = 163,
    CONTEXT_PARALLEL_FOR = 274,
};
enum { ANY_TYPE = 0, INVALID_ARGUMENT = 2, VARIADIC = 2 };

typedef void (*const *Table)(void);
static Table table;
#define HOST(position, ...) ((Status (*)(__VA_ARGS__))table[position])

Status refusal(const char *message) {
    return HOST(CREATE_STATUS, int, const char *)(INVALID_ARGUMENT, message);
}

float *numbers(int64_t count) { return aligned_alloc(64, (count / 16 + 1) * 64); }

Status read_input(Call *call, size_t index, Tensor *x) {
    void *value = NULL, *about;
    size_t rank;
    if (index >= call->inputs) return refusal("an input is missing");
    if (call->values) return *x = call->values[call->places[index]], NULL;
    TRY(HOST(CONTEXT_GET_INPUT, void *, size_t, void **)(call->context, index, &value));
    if (!value) return refusal("an input is missing");
    TRY(HOST(GET_TENSOR_MUTABLE_DATA, void *, void **)(value, &x->data));
    TRY(HOST(GET_TENSOR_TYPE_AND_SHAPE, void *, void **)(value, &about));
    HOST(GET_TENSOR_ELEMENT_TYPE, void *, int *)(about, &x->type);
    HOST(GET_DIMENSIONS_COUNT, void *, size_t *)(about, &rank);
    HOST(GET_DIMENSIONS, void *, int64_t *, size_t)(about, x->sizes, smaller(rank, MOST_AXES));
    ((void (*)(void *))table[RELEASE_TENSOR_TYPE_AND_SHAPE_INFO])(about);
    x->rank = (int)rank;
    return rank > MOST_AXES ? refusal("an input has too many axes") : NULL;
}

Status make_output(Call *call, size_t index, int rank, const int64_t *sizes, float **data) {
    void *value = NULL;
    if (index >= call->outputs) return refusal("an output is missing");
    if (call->values) {
        Tensor *y = &call->values[call->places[call->inputs + index]];
        *data = y->data;
        bool fits = product_of(sizes, rank) == product_of(y->sizes, y->rank);
        return fits ? NULL : refusal("a value in its loop changes its shape");
    }
    TRY(HOST(CONTEXT_GET_OUTPUT, void *, size_t, const int64_t *, size_t, void **)(
        call->context, index, sizes, rank, &value));
    if (!value) return refusal("an output is missing");
    return HOST(GET_TENSOR_MUTABLE_DATA, void *, float **)(value, data);
}

Status run_tasks(Call *call, void (*work)(void *, size_t), size_t tasks, void *job) {
    if (tasks > 1 && call->context)
        return HOST(CONTEXT_PARALLEL_FOR, void *, void (*)(void *, size_t), size_t, size_t, void *)(
            call->context, work, tasks, 0, job);
    for (size_t task = 0; task < tasks; task++) work(job, task);
    return NULL;
}

int vector_bits = 128;

#ifdef __x86_64__
__attribute__((constructor)) static void find_vector_bits(void) {
    __builtin_cpu_init();
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                  __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    vector_bits = avx512 ? 512 : avx2 ? 256 : 0;
}
#endif

// onnxruntime's OrtCustomOp as of API_VERSION, and then the operator that it describes.
typedef struct Entry Entry;
typedef struct {
    const Operator *op;
    Integers settings;
} Kernel;
struct Entry {
    uint32_t version;
    void *older_create;
    const char *(*name)(const Entry *);
    const char *(*provider)(const Entry *);
    int (*input_type)(const Entry *, size_t);
    size_t (*input_kinds)(const Entry *);
    int (*output_type)(const Entry *, size_t);
    size_t (*output_kinds)(const Entry *);
    void *older_compute;
    void (*destroy)(Kernel *);
    int (*input_arity)(const Entry *, size_t);
    int (*output_arity)(const Entry *, size_t);
    int (*input_memory)(const Entry *, size_t);
    int (*least_inputs)(const Entry *);
    int (*inputs_are_alike)(const Entry *);
    int (*least_outputs)(const Entry *);
    int (*outputs_are_alike)(const Entry *);
    Status (*create)(const Entry *, Table, const Node *, Kernel **);
    Status (*compute)(Kernel *, void *);
    void *infer_shapes, *first_opset, *last_opset, *newer_fields[4];
    const Operator *op;
};

static Status create(const Entry *entry, Table unused, const Node *node, Kernel **made) {
    Status (*read)(const Node *, const char *, int64_t *, size_t *) =
        HOST(INFO_GET_ATTRIBUTE_ARRAY_INT64, const Node *, const char *, int64_t *, size_t *);
    size_t length = 0;
    TRY(read(node, entry->op->attribute, NULL, &length));
    Kernel *kernel = *made = malloc(sizeof(Kernel) + length * sizeof(int64_t));
    if (!kernel) return refusal("out of memory");
    *kernel = (Kernel){entry->op, {length, (int64_t *)(kernel + 1)}};
    return read(node, entry->op->attribute, (int64_t *)(kernel + 1), &length);
}

static Status compute(Kernel *kernel, void *context) {
    Call call = {context};
    TRY(HOST(CONTEXT_GET_INPUT_COUNT, void *, size_t *)(context, &call.inputs));
    TRY(HOST(CONTEXT_GET_OUTPUT_COUNT, void *, size_t *)(context, &call.outputs));
    return kernel->op->run(&kernel->settings, &call);
}

static void destroy(Kernel *kernel) { free(kernel); }
static const char *name(const Entry *entry) { return entry->op->name; }
static const char *on_the_cpu(const Entry *entry) { return NULL; }
static size_t one_kind(const Entry *entry) { return 1; }
static int any_type(const Entry *entry, size_t index) { return ANY_TYPE; }
static int float32(const Entry *entry, size_t index) { return FLOAT32; }
static int variadic(const Entry *entry, size_t index) { return VARIADIC; }
static int default_memory(const Entry *entry, size_t index) { return 0; }
static int one(const Entry *entry) { return 1; }
static int zero(const Entry *entry) { return 0; }

#define ENTRY(described)             \
    {.version = API_VERSION,         \
     .name = name,                   \
     .provider = on_the_cpu,         \
     .input_type = any_type,         \
     .input_kinds = one_kind,        \
     .output_type = float32,         \
     .output_kinds = one_kind,       \
     .destroy = destroy,             \
     .input_arity = variadic,        \
     .output_arity = variadic,       \
     .input_memory = default_memory, \
     .least_inputs = one,            \
     .inputs_are_alike = zero,       \
     .least_outputs = one,           \
     .outputs_are_alike = one,       \
     .create = create,               \
     .compute = compute,             \
     .op = &described}

static const Entry entries[] = {ENTRY(CHAIN), ENTRY(PRODUCT), ENTRY(ADD_ROWS), ENTRY(RECURRENCE),
                                ENTRY(UNPOOL)};

// onnxruntime calls this for each session, which Python's lock keeps from happening twice at once.
EXPORTED Status RegisterCustomOps(void *options, Table (*const *get_table)(uint32_t)) {
    static void *domain;
    if (!domain) {
        table = (*get_table)(API_VERSION);
        TRY(HOST(CREATE_CUSTOM_OP_DOMAIN, const char *, void **)(DOMAIN_NAME, &domain));
        for (size_t index = 0; index < sizeof entries / sizeof *entries; index++)
            TRY(HOST(CUSTOM_OP_DOMAIN_ADD, void *, const Entry *)(domain, &entries[index]));
    }
    return HOST(ADD_CUSTOM_OP_DOMAIN, void *, void *)(options, domain);
}
