// Running a Chain's program on one tile after another.
#include <stdlib.h>

#include "chain.h"
#include "functions.h"

#define LANES 16  // a sum is kept in this many parts, which is what lets it be vectorized

// A result may be written over an operand, but only ever at the same index.
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif
#define EACH(index, count) INDEPENDENT for (int64_t index = 0; index < (count); index++)

typedef struct {
    int64_t row, rows, column, width;
} Tile;

INLINE int64_t start_of_row(const Job *job, const Source *source, int64_t row) {
    if (source->rows_follow_on) return row * source->length;
    int64_t start = 0;
    for (int axis = job->rank - 2; axis >= 0 && !source->same_in_all_rows; axis--) {
        start += row % job->sizes[axis] * source->strides[axis];
        row /= job->sizes[axis];
    }
    return start;
}

// The processor's own prefetching loses track of so many short reads and writes.
INLINE void fetch_ahead(const float *x, int64_t count) {
    for (int64_t index = 0; index < count; index += 16) __builtin_prefetch(x + count + index, 0, 2);
}

// Returns where the numbers are: in the input itself if they lie together there, or else in `room`.
INLINE const float *load(const Job *job, const Instruction *step, Tile tile, float *room,
                         bool again) {
    const Source *source = &job->sources[step->a];
    bool spreads = source->length == 1;
    if (step->is_narrow) tile.width = 1;
    int64_t column = spreads ? 0 : step->b * job->width + tile.column;
    bool together = tile.rows == 1 || (source->rows_follow_on && source->length == tile.width);
    if (together && !source->is_bool && (!spreads || job->width == 1 || step->is_narrow)) {
        const float *first =
            (const float *)source->data + start_of_row(job, source, tile.row) + column;
        if (!source->same_in_all_rows || job->rows == 1) fetch_ahead(first, tile.rows * tile.width);
        return first;
    }
    if (source->same_in_all_rows && (spreads || job->tiles_across == 1)) {
        if (again) return room;
        tile.rows = job->tile_rows;  // it serves all later tiles, so fill the whole register
        tile.width = step->is_narrow ? 1 : job->tile_width;
    }
    for (int64_t row = 0; row < tile.rows; row++) {
        int64_t start =
            column + (source->same_in_all_rows ? 0 : start_of_row(job, source, tile.row + row));
        const float *given = (const float *)source->data + start;
        const uint8_t *truths = (const uint8_t *)source->data + start;
        float *y = room + row * tile.width;
        if (spreads) {
            float number = source->is_bool ? *truths != 0 : *given;
            EACH (i, tile.width) y[i] = number;
        } else if (source->is_bool) {
            EACH (i, tile.width) y[i] = truths[i] ? 1 : 0;
        } else {
            EACH (i, tile.width) y[i] = given[i];
        }
    }
    return room;
}

INLINE void store(const Job *job, const Instruction *step, Tile tile, const float *x) {
    int64_t length = step->is_narrow ? 1 : job->width * step->c;
    float *y = job->results[step->a] + tile.row * length + step->b * job->width + tile.column;
    if (step->is_narrow) tile.width = 1;
    if (length == tile.width) tile.width *= tile.rows, tile.rows = 1;
    for (int64_t row = 0; row < tile.rows; row++)
        EACH (i, tile.width) y[row * length + i] = x[row * tile.width + i];
    if (tile.rows == 1) fetch_ahead(y, tile.width);
}

// The largest number may miss a NaN. Only Softmax asks for it, whose sum then finds the NaN.
INLINE float joined(float a, float b, bool largest) { return largest ? (a > b ? a : b) : a + b; }

INLINE float reduced(const float *x, int64_t count, bool largest) {
    float lanes[LANES];
    int64_t done = 0;
    EACH (lane, LANES) lanes[lane] = largest ? -INFINITY : 0;
    for (; done + LANES <= count; done += LANES) {
        _Pragma("GCC unroll 1") for (int lane = 0; lane < LANES; lane++) lanes[lane] =
            joined(lanes[lane], x[done + lane], largest);
    }
    EACH (lane, 8) lanes[lane] = joined(lanes[lane], lanes[lane + 8], largest);
    EACH (lane, 4) lanes[lane] = joined(lanes[lane], lanes[lane + 4], largest);
    float result =
        joined(joined(lanes[0], lanes[2], largest), joined(lanes[1], lanes[3], largest), largest);
    for (; done < count; done++) result = joined(result, x[done], largest);
    return result;
}

// `values` says where each register's numbers are, and `rooms` is each one's own memory.
INLINE void run_tile(const Job *job, size_t task, Tile tile, const float **values, float *rooms,
                     int64_t room_size, bool again) {
    for (const Instruction *step = job->program; step < job->program + job->length; step++) {
        float *y = rooms + step->target * room_size;
        int64_t count = step->is_narrow ? tile.rows : tile.rows * tile.width;
        const float *first = values[step->a], *second = values[step->b];
        const float *third = values[step->c % MOST_REGISTERS], *held = values[step->target];
        switch (step->code) {
#define AS_CASE(name, formula)                                                       \
    case name:                                                                       \
        EACH (i, count) {                                                            \
            __attribute__((unused)) float a = first[i], b = second[i], c = third[i]; \
            y[i] = formula;                                                          \
        }                                                                            \
        break;
            FORMULAS(AS_CASE)
        case Load:
            values[step->target] = load(job, step, tile, y, again);
            continue;
        case Store:
            store(job, step, tile, held);
            continue;
        case StoreColumnSums:
            y = job->results[step->a] + task * job->width + tile.column;
            for (int64_t row = 0; row < tile.rows; row++)
                EACH (i, tile.width) y[i] += held[row * tile.width + i];
            continue;
        case RowSum:
        case RowMean:
            for (int64_t row = 0; row < tile.rows; row++)
                y[row] = reduced(first + row * tile.width, tile.width, false) /
                         (step->code == RowMean ? larger(tile.width, 1) : 1);
            break;
        case RowMax:
            for (int64_t row = 0; row < tile.rows; row++)
                y[row] = reduced(first + row * tile.width, tile.width, true);
            break;
        case Widen:
            for (int64_t row = 0; row < tile.rows; row++) {
                float number = first[row];
                EACH (i, tile.width) y[row * tile.width + i] = number;
            }
            break;
        }
        values[step->target] = y;
    }
}

INLINE void run_task(Job *job, size_t task) {
    int64_t room_size = divided_up(job->tile_rows * larger(job->tile_width, 1), LANES) * LANES;
    float *rooms = numbers(job->registers * room_size);
    const float *values[MOST_REGISTERS];
    if (!rooms) {
        job->out_of_memory = true;
        return;
    }
    for (int index = 0; index < MOST_REGISTERS; index++) values[index] = rooms;
    int64_t first = job->tiles * task / job->tasks, end = job->tiles * (task + 1) / job->tasks;
    for (int64_t index = first; index < end; index++) {
        Tile tile = {.row = index / job->tiles_across * job->tile_rows,
                     .column = index % job->tiles_across * job->tile_width};
        tile.rows = smaller(job->tile_rows, job->rows - tile.row);
        tile.width = smaller(job->tile_width, job->width - tile.column);
        run_tile(job, task, tile, values, rooms, room_size, index > first);
    }
    free(rooms);
}

#ifdef __x86_64__
WITH_AVX512 static void run_with_avx512(Job *job, size_t task) { run_task(job, task); }
WITH_AVX2 static void run_with_avx2(Job *job, size_t task) { run_task(job, task); }

void run_tiles(void *job, size_t task) {
    (vector_bits == 512 ? run_with_avx512 : run_with_avx2)(job, task);
}
#else
void run_tiles(void *job, size_t task) { run_task(job, task); }
#endif
