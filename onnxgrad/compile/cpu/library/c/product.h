// What product.c, which prepares a run of a Product node, shares with product_blocks.h.
#pragma once

#include "host.h"

#define PANEL 64  // columns: a block has a whole number of these
#define MOST_PANELS 6
#define MOST_DEPTH 384  // of a slice
#define TILE_ROWS 6     // that are multiplied at once
#define BAND_TILES 8    // of a transposed a, packed together so that whole cache lines are read
#define UNROLLED _Pragma("GCC unroll 16")
#define FETCH(address) __builtin_prefetch(address, 0, 2)

// One of the two steps is 1.
typedef struct {
    const float *data;
    int64_t row_step, column_step;
} Matrix;

// A matrix as MatMulNBits stores it: two numbers in a byte, and a scale for each block of a row.
typedef struct {
    const uint8_t *levels, *zeros;  // `zeros` may be NULL
    const float *scales;
    int64_t blocks, block_size;
} FourBits;

// Some rows and columns of y = a b + addend. With `four_bits`, b gives only the steps.
typedef struct {
    Matrix a, b, addend;
    const FourBits *four_bits;
    float *y;
    int64_t y_step, depth, first_row, end_row, first_column, end_column;
    float *kept;  // where all of b is to stay packed, if not NULL
    int64_t kept_width;
    bool is_packed;
} Block;

// A thread's memory for what it packs.
typedef struct {
    _Alignas(64) float strips[MOST_PANELS * MOST_DEPTH * PANEL];
    float band[BAND_TILES][MOST_DEPTH * TILE_ROWS + 16];
} Room;

void multiply_with_avx2(const Block *block, Room *own);
void multiply_with_avx512(const Block *block, Room *own);
