// What chain.c, which prepares a run of a Chain node, shares with chain_tiles.c, which does it.
#pragma once

#include "host.h"

#define MOST_TENSORS 32
#define MOST_REGISTERS 64

// Each takes its operands from registers a, b and c, and is named as in ONNX. A truth is 0 or 1.
#define FORMULAS(X)                \
    X(Add, a + b)                  \
    X(Sub, a - b)                  \
    X(Mul, a *b)                   \
    X(Div, a / b)                  \
    X(Neg, -a)                     \
    X(Abs, fabsf(a))               \
    X(Sqrt, sqrtf(a))              \
    X(Max, greater_of(a, b))       \
    X(Min, lesser_of(a, b))        \
    X(Exp, exponential(a))         \
    X(Sigmoid, sigmoid(a))         \
    X(Tanh, hyperbolic_tangent(a)) \
    X(Erf, error_function(a))      \
    X(Less, a < b ? 1 : 0)         \
    X(LessOrEqual, a <= b ? 1 : 0) \
    X(Equal, a == b ? 1 : 0)       \
    X(Where, a != 0 ? b : c)

#define MOVES(X)                                                          \
    X(Load, "part b of c equal parts of the last axis of input a")        \
    X(Store, "the register, as part b of c of output a")                  \
    X(StoreColumnSums, "the sum of all the register's rows, as output a") \
    X(RowSum, "of register a")                                            \
    X(RowMean, "of register a")                                           \
    X(RowMax, "of register a")                                            \
    X(Widen, "the narrow register a, with its number in every column")

#define AS_CODE(name, meaning) name,
enum { FORMULAS(AS_CODE) MOVES(AS_CODE) INSTRUCTION_COUNT };

// A narrow register holds one number for each row.
typedef struct {
    int64_t code, is_narrow, target, a, b, c;
} Instruction;

// An input as it is broadcast to the node's shape.
typedef struct {
    const void *data;
    bool is_bool, same_in_all_rows, rows_follow_on;
    int64_t length;  // of a row
    int64_t strides[MOST_AXES];
} Source;

// The node's shape is taken as a matrix, and that is cut into tiles which fit the fastest cache.
typedef struct {
    const Instruction *program;
    int64_t length, registers, rank, sizes[MOST_AXES];
    int64_t rows, width, tile_rows, tile_width, tiles_across, tiles, tasks;
    Source sources[MOST_TENSORS];
    float *results[MOST_TENSORS];  // for column sums, one row for each task
    bool out_of_memory;
} Job;

void run_tiles(void *job, size_t task);
