// The small part of onnxruntime's C interface that the operators use.
//
// That interface is a table of functions whose positions never change. Naming the positions here
// lets the library build without onnxruntime's headers, which its Python package does not ship.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MOST_AXES 8
#define INLINE static inline __attribute__((always_inline))
#define EXPORTED __attribute__((visibility("default")))

enum { FLOAT32 = 1, UINT8 = 2, INT64 = 7, BOOL = 9 };  // ONNX's codes for element types

typedef struct Status *Status;  // NULL means success
typedef struct Node Node;

typedef struct {
    void *data;
    int type, rank;
    int64_t sizes[MOST_AXES];
} Tensor;

typedef struct {
    size_t length;
    const int64_t *items;
} Integers;

// Memory that a step of a Recurrence keeps from one trip to the next.
typedef struct {
    float *numbers;
} Kept;

// One run of a node, or of a step inside a Recurrence.
typedef struct {
    void *context;  // onnxruntime's; NULL where the work must stay on this thread
    size_t inputs, outputs;
    Tensor *values;         // NULL for a node
    const int64_t *places;  // in `values`, of the inputs and then the outputs
    Kept *kept;
} Call;

// What an operator has to supply. All of its outputs are float32.
typedef struct {
    const char *name;
    const char *attribute;  // its one attribute, a list of integers
    Status (*run)(const Integers *settings, Call *call);
} Operator;

extern const Operator CHAIN, PRODUCT, ADD_ROWS, RECURRENCE, UNPOOL;

Status refusal(const char *message);
float *numbers(int64_t count);  // aligned for vectors; NULL if there is no memory
Status read_input(Call *call, size_t index, Tensor *x);
Status make_output(Call *call, size_t index, int rank, const int64_t *sizes, float **data);
// Calls `work` once for each task, on the session's threads.
Status run_tasks(Call *call, void (*work)(void *job, size_t task), size_t tasks, void *job);

#define TRY(action)                  \
    do {                             \
        Status failure = (action);   \
        if (failure) return failure; \
    } while (0)

INLINE int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
INLINE int64_t divided_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

INLINE int64_t product_of(const int64_t *sizes, int count) {
    int64_t product = 1;
    for (int axis = 0; axis < count; axis++) product *= sizes[axis];
    return product;
}

#ifdef __x86_64__
#define WITH_AVX2 __attribute__((target("avx2,fma")))
#define WITH_AVX512 __attribute__((target("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")))
#else
#define WITH_AVX2
#endif
// In a vector: 512 or 256 on x86-64, 0 without AVX2, and 128 elsewhere. Tests lower it.
EXPORTED extern int vector_bits;
