#include "types.h"

#include <math.h>
#include <string.h>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "-ffast-math would remove the checks for NaN"
#endif

static const og_type TYPES[] = {
    {ONNXGRAD_FLOAT32, "float32", "F32", 4, true}, {ONNXGRAD_FLOAT64, "float64", "F64", 8, true},
    {ONNXGRAD_FLOAT16, "float16", "F16", 2, true}, {ONNXGRAD_BFLOAT16, "bfloat16", "BF16", 2, true},
    {ONNXGRAD_INT64, "int64", "I64", 8, false},    {ONNXGRAD_INT32, "int32", "I32", 4, false},
    {ONNXGRAD_INT16, "int16", "I16", 2, false},    {ONNXGRAD_INT8, "int8", "I8", 1, false},
    {ONNXGRAD_UINT64, "uint64", "U64", 8, false},  {ONNXGRAD_UINT32, "uint32", "U32", 4, false},
    {ONNXGRAD_UINT16, "uint16", "U16", 2, false},  {ONNXGRAD_UINT8, "uint8", "U8", 1, false},
    {ONNXGRAD_BOOL, "bool", "BOOL", 1, false},     {ONNXGRAD_STRING, "string", NULL, 0, false},
};
static const og_type *const END = TYPES + sizeof TYPES / sizeof *TYPES;

const og_type *og_type_of(onnxgrad_type code) {
    for (const og_type *type = TYPES; type < END; type++)
        if (type->code == code) return type;
    return NULL;
}

const og_type *og_type_named(const char *name) {
    for (const og_type *type = TYPES; type < END; type++)
        if (!strcmp(type->name, name)) return type;
    return NULL;
}

const og_type *og_type_in_file(const char *file_name) {
    for (const og_type *type = TYPES; type < END; type++)
        if (type->file_name && !strcmp(type->file_name, file_name)) return type;
    return NULL;
}

int64_t og_count_of(const int64_t *shape, int32_t rank) {
    const int64_t most = PTRDIFF_MAX / 8;
    int64_t count = 1;
    bool is_empty = false;
    for (int32_t axis = 0; axis < rank; axis++) {
        if (shape[axis] < 0 || shape[axis] > most / count) return -1;
        if (shape[axis]) count *= shape[axis];
        else is_empty = true;
    }
    return is_empty ? 0 : count;
}

static double from_float16(uint16_t bits) {
    int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = exponent ? ldexp(fraction + 1024, exponent - 25) : ldexp(fraction, -24);
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return bits >> 15 ? -size : size;
}

static double from_bfloat16(uint16_t bits) {
    union {
        uint32_t bits;
        float number;
    } wide = {(uint32_t)bits << 16};
    return wide.number;
}

double og_number_at(const onnxgrad_tensor *tensor, int64_t index) {
#define AT(type) ((const type *)tensor->data)[index]
    // clang-format off
    switch (tensor->type) {
    case ONNXGRAD_FLOAT32: return AT(float);
    case ONNXGRAD_FLOAT64: return AT(double);
    case ONNXGRAD_FLOAT16: return from_float16(AT(uint16_t));
    case ONNXGRAD_BFLOAT16: return from_bfloat16(AT(uint16_t));
    case ONNXGRAD_INT64: return (double)AT(int64_t);
    case ONNXGRAD_INT32: return AT(int32_t);
    case ONNXGRAD_INT16: return AT(int16_t);
    case ONNXGRAD_INT8: return AT(int8_t);
    case ONNXGRAD_UINT64: return (double)AT(uint64_t);
    case ONNXGRAD_UINT32: return AT(uint32_t);
    case ONNXGRAD_UINT16: return AT(uint16_t);
    default: return AT(uint8_t);
    }
    // clang-format on
#undef AT
}

bool og_all_finite(const onnxgrad_tensor *tensor) {
    if (!og_type_of(tensor->type)->is_float) return true;
    int64_t count = og_count_of(tensor->shape, tensor->rank);
    int found = 0;
    // Every step scans the whole state, so the common type has a loop that compilers vectorize.
    if (tensor->type == ONNXGRAD_FLOAT32) {
        const float *numbers = tensor->data;
        for (int64_t i = 0; i < count; i++) found |= !isfinite(numbers[i]);
    } else {
        for (int64_t i = 0; i < count; i++) found |= !isfinite(og_number_at(tensor, i));
    }
    return !found;
}
