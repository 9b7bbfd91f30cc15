// Multiplying one block of a product. Each product_*.c includes this for its kind of vector.
//
// A slice of b is first packed into strips that stay in the core's own cache. Each number of y is
// summed in the same order wherever the blocks are cut, so threads do not change the result.

#define STRIP (VECTORS * LANES)  // columns that are multiplied at once

// Numbers of b that lie together in memory, from `start` in the given `line`.
TARGET INLINE Vector numbers_of_b(const Block *block, int64_t line, int64_t line_step,
                                  int64_t start, int64_t count, bool four_bits) {
    if (!four_bits) return load_first(block->b.data + line * line_step + start, count);
    const FourBits *packed = block->four_bits;
    int64_t group = start >> __builtin_ctzll(packed->block_size);
    int zero = 8;
    if (packed->zeros)
        zero = packed->zeros[line * ((packed->blocks + 1) / 2) + group / 2] >> group % 2 * 4 & 15;
    const uint8_t *levels = packed->levels + ((line * line_step + start) >> 1);
    return expanded(levels, zero, packed->scales[line * packed->blocks + group]);
}

// `room` is the number of rows that each strip has space for.
INLINE Vector *place_of(float *strips, int64_t room, uint64_t row, uint64_t column) {
    return (Vector *)(strips + (column / STRIP * room + row) * STRIP + column % STRIP);
}

TARGET INLINE void pack_b(const Block *block, int64_t start, int64_t depth, float *strips,
                          int64_t room, bool four_bits) {
    int64_t first = block->first_column, width = block->end_column - first;
    Matrix b = block->b;
    for (int64_t row = 0; row < depth && b.column_step == 1; row++) {
        for (int64_t column = 0; column < width; column += LANES) {
            if (!four_bits) FETCH(b.data + (start + row + 4) * b.row_step + first + column);
            *place_of(strips, room, row, column) = numbers_of_b(
                block, start + row, b.row_step, first + column, width - column, four_bits);
        }
    }
    for (int64_t column = 0; column < width && b.column_step != 1; column += LANES) {
        for (int64_t row = 0; row < depth; row += LANES) {
            Vector square[LANES];
            UNROLLED for (int lane = 0; lane < LANES; lane++) {
                int64_t line = first + smaller(column + lane, width - 1);
                if (!four_bits) FETCH(b.data + (line + LANES) * b.column_step + start + row);
                square[lane] =
                    numbers_of_b(block, line, b.column_step, start + row, depth - row, four_bits);
            }
            transpose(square);
            UNROLLED for (int lane = 0; lane < LANES; lane++) *
                place_of(strips, room, row + lane, column) = square[lane];
        }
    }
}

TARGET static void pack_band(const Block *block, int64_t first_row, int64_t start, int64_t depth,
                             Room *room) {
    int64_t rows = smaller(BAND_TILES * TILE_ROWS, block->end_row - first_row);
    for (int64_t level = 0; level < depth; level++) {
        const float *line = block->a.data + (start + level) * block->a.column_step + first_row;
        for (int ahead = 0; ahead <= BAND_TILES * TILE_ROWS; ahead += 16)
            FETCH(line + 8 * block->a.column_step + ahead);
        for (int64_t row = 0, tile = 0; row < rows; row += TILE_ROWS, tile++)
            copy_eight(room->band[tile] + level * TILE_ROWS, line + row, rows - row);
    }
}

// y = a strip + before
typedef struct {
    Matrix a, before;
    const float *strip;
    float *y;
    int64_t y_step, rows, depth, columns;
} Tile;

// Only counts that are known when compiling keep the sums in registers.
TARGET INLINE void multiply_tile(Tile tile, int height, int vectors) {
    Vector sums[TILE_ROWS][VECTORS];
    const float *lines[TILE_ROWS];
    UNROLLED for (int row = 0; row < height; row++) {
        lines[row] = tile.a.data + smaller(row, tile.rows - 1) * tile.a.row_step;
        UNROLLED for (int part = 0; part < vectors; part++) {
            sums[row][part] = (Vector){0};
            __builtin_prefetch(tile.y + row * tile.y_step + part * LANES, 1);
            if (tile.before.row_step)
                __builtin_prefetch(tile.before.data + row * tile.before.row_step + part * LANES);
        }
    }
    _Pragma("GCC unroll 2") for (int64_t level = 0; level < tile.depth; level++) {
        const Vector *across = (const Vector *)tile.strip + level * VECTORS;
        UNROLLED for (int row = 0; row < height; row++) {
            float factor = lines[row][level * tile.a.column_step];
            UNROLLED for (int part = 0; part < vectors; part++) sums[row][part] =
                plus_product(sums[row][part], factor, across[part]);
        }
    }
    UNROLLED for (int row = 0; row < height; row++) {
        UNROLLED for (int part = 0; part < vectors; part++) {
            int64_t at = part * LANES, count = part == vectors - 1 ? tile.columns - at : LANES;
            if (row >= tile.rows) continue;
            if (tile.before.data)
                sums[row][part] +=
                    load_first(tile.before.data + row * tile.before.row_step + at, count);
            store_first(tile.y + row * tile.y_step + at, count, sums[row][part]);
        }
    }
}

TARGET static void multiply_rows(const Block *block, Tile tile, int64_t row, bool is_first_slice,
                                 int64_t room) {
    for (int64_t column = block->first_column; column < block->end_column; column += STRIP) {
        tile.columns = smaller(STRIP, block->end_column - column);
        tile.y = block->y + row * tile.y_step + column;
        tile.before = is_first_slice ? block->addend : (Matrix){tile.y, tile.y_step, 1};
        if (is_first_slice && tile.before.data)
            tile.before.data += row * tile.before.row_step + column;
        int vectors = divided_up(tile.columns, LANES);
        if (vectors == VECTORS && tile.rows > 4) multiply_tile(tile, TILE_ROWS, VECTORS);
        else if (vectors == VECTORS && tile.rows > 2) multiply_tile(tile, 4, VECTORS);
        else if (vectors == VECTORS) multiply_tile(tile, 2, VECTORS);
        else if (vectors == 1) multiply_tile(tile, TILE_ROWS, 1);
        else if (vectors == VECTORS / 2) multiply_tile(tile, TILE_ROWS, VECTORS / 2);
        else multiply_tile(tile, TILE_ROWS, VECTORS - 1);
        tile.strip += room * STRIP;
    }
}

TARGET void MULTIPLY(const Block *block, Room *own) {
    int64_t slices = larger(divided_up(block->depth, DEPTH), 1);
    int64_t room = divided_up(block->depth, slices * 16) * 16;
    for (int64_t slice = 0; slice < slices; slice++) {
        int64_t start = slice * room, depth = larger(smaller(room, block->depth - start), 0);
        float *strips = own->strips;
        if (block->kept)
            strips = block->kept + start * block->kept_width + block->first_column * room;
        if (block->four_bits && !block->is_packed) pack_b(block, start, depth, strips, room, true);
        else if (!block->is_packed) pack_b(block, start, depth, strips, room, false);
        for (int64_t row = block->first_row; row < block->end_row; row += TILE_ROWS) {
            Tile tile = {block->a, .strip = strips, .y_step = block->y_step, .depth = depth,
                         .rows = smaller(TILE_ROWS, block->end_row - row)};
            tile.a.data += row * tile.a.row_step + start * tile.a.column_step;
            if (tile.a.column_step != 1) {
                int64_t in_band = (row - block->first_row) / TILE_ROWS % BAND_TILES;
                if (in_band == 0) pack_band(block, row, start, depth, own);
                tile.a = (Matrix){own->band[in_band], 1, TILE_ROWS};
            }
            multiply_rows(block, tile, row, slice == 0, room);
        }
    }
}
