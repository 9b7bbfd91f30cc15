// Product: a stack of matrix products, with the transposes before and after it and a sum.
//
// Its inputs are a, b, then the scales and any zero points of a 4-bit b, then any addend.
#include "product.h"

#define LEAST_SHARED_WORK 200000  // multiplications
#define PACKING_COST 24           // as much as multiplying this many rows

// The order of axes is as in Transpose: for a and b before the product, and for y after it.
typedef struct {
    int64_t threads, has_addend, block_size, rank;
    int64_t axes[];  // of a, b and y
} Settings;

typedef struct {
    int64_t sizes[MOST_AXES], steps[MOST_AXES];
} View;

typedef struct {
    Block whole;
    View a, b, y;
    int64_t rank, rows, columns, row_cuts, column_cuts, matrices, tasks;
} Job;

static bool is_order(const int64_t *axes, int64_t rank) {
    int seen = 0;
    for (int axis = 0; axis < rank; axis++) seen |= 1 << (axes[axis] & 15);
    for (int axis = 0; axis < rank; axis++)
        if (axes[axis] < 0 || axes[axis] >= rank) return false;
    return seen == (1 << rank) - 1;
}

static View view_of(const int64_t *sizes, const int64_t *axes, int rank) {
    View view;
    for (int axis = 0; axis < rank; axis++) {
        view.sizes[axis] = sizes[axes[axis]];
        view.steps[axis] = product_of(sizes + axes[axis] + 1, rank - 1 - axes[axis]);
    }
    return view;
}

static Status read_four_bits(Call *call, Tensor *b, int64_t block_size, bool has_zeros,
                             FourBits *packed) {
    Tensor scales, zeros = {0};
    TRY(read_input(call, 2, &scales));
    if (has_zeros) TRY(read_input(call, 3, &zeros));
    bool fits = b->type == UINT8 && scales.type == FLOAT32 && b->rank == 2 && scales.rank == 2 &&
                block_size >= 16 && !(block_size & (block_size - 1)) &&
                scales.sizes[0] == b->sizes[0] && scales.sizes[1] * block_size == 2 * b->sizes[1];
    if (fits && has_zeros)
        fits = zeros.type == UINT8 &&
               product_of(zeros.sizes, zeros.rank) == b->sizes[0] * divided_up(scales.sizes[1], 2);
    if (!fits) return refusal("its 4-bit weights do not fit their scales or zero points");
    *packed = (FourBits){b->data, zeros.data, scales.data, scales.sizes[1], block_size};
    b->sizes[1] *= 2;
    b->type = FLOAT32;
    return NULL;
}

// Each cut across the rows packs b once more, and each cut down the columns reads a once more.
static void cut_into_tasks(Job *job, int64_t threads) {
    int64_t panels = divided_up(job->columns, PANEL), fewest = divided_up(panels, MOST_PANELS);
    if (job->matrices * job->rows * job->columns * job->whole.depth < LEAST_SHARED_WORK)
        threads = 1;
    double least = -1;
    for (int64_t across = fewest; across <= smaller(panels, fewest + threads); across++) {
        for (int64_t down = 1; down <= (job->whole.kept ? 1 : threads); down++) {
            double rounds = divided_up(job->matrices * across * down, threads);
            double cost = rounds * (divided_up(panels, across) + 0.25) *
                          (divided_up(job->rows, down) + PACKING_COST);
            if (least < 0 || cost < least)
                least = cost, job->column_cuts = across, job->row_cuts = down;
        }
    }
    job->tasks =
        threads == 1 ? 1 : smaller(job->matrices * job->row_cuts * job->column_cuts, 16 * threads);
}

static void multiply(const Block *block) {
#ifdef __x86_64__
    static _Thread_local Room own;
    (vector_bits == 512 ? multiply_with_avx512 : multiply_with_avx2)(block, &own);
#endif
}

static Status keep_packed(Block *whole, Kept *kept, int64_t columns) {
    int64_t most_slices = divided_up(whole->depth, MOST_DEPTH / 2);  // each is padded to 16 rows
    whole->kept_width = divided_up(columns, PANEL) * PANEL;
    whole->is_packed = kept->numbers;
    if (!kept->numbers)
        kept->numbers = numbers((whole->depth + 16 * most_slices) * whole->kept_width);
    whole->kept = kept->numbers;
    return kept->numbers ? NULL : refusal("out of memory");
}

static void run_task(void *given, size_t task) {
    const Job *job = given;
    int64_t each = job->row_cuts * job->column_cuts, blocks = job->matrices * each;
    int64_t panels = divided_up(job->columns, PANEL), tiles = divided_up(job->rows, TILE_ROWS);
    for (int64_t index = blocks * task / job->tasks;
         index < blocks * (int64_t)(task + 1) / job->tasks; index++) {
        Block block = job->whole;
        int64_t matrix = index / each, down = index % job->row_cuts,
                across = index % each / job->row_cuts;
        block.addend.data += block.addend.data ? matrix * job->rows * block.addend.row_step : 0;
        for (int axis = job->rank - 3; axis >= 0; matrix /= job->y.sizes[axis--]) {
            int64_t at = matrix % job->y.sizes[axis];
            block.a.data += job->a.sizes[axis] > 1 ? at * job->a.steps[axis] : 0;
            block.b.data += job->b.sizes[axis] > 1 ? at * job->b.steps[axis] : 0;
            block.y += at * job->y.steps[axis];
        }
        block.first_row = tiles * down / job->row_cuts * TILE_ROWS;
        block.end_row = smaller(tiles * (down + 1) / job->row_cuts * TILE_ROWS, job->rows);
        block.first_column = panels * across / job->column_cuts * PANEL;
        block.end_column = smaller(panels * (across + 1) / job->column_cuts * PANEL, job->columns);
        if (block.first_row < block.end_row) multiply(&block);
    }
}

static Status run(const Integers *given, Call *call) {
    const Settings *settings = (const Settings *)given->items;
    int rank = given->length > 4 ? settings->rank : 0, last = rank - 1, inputs = call->inputs;
    if (rank < 2 || rank > MOST_AXES || given->length != 4 + 3 * (size_t)rank || vector_bits < 256)
        return refusal("its settings are not valid");
    const int64_t *a_axes = settings->axes, *b_axes = a_axes + rank, *y_axes = b_axes + rank;
    if (!is_order(a_axes, rank) || !is_order(b_axes, rank) || !is_order(y_axes, rank) ||
        y_axes[last] != last)
        return refusal("its settings are not valid");

    Tensor a, b, addend = {0};
    FourBits packed;
    TRY(read_input(call, 0, &a));
    TRY(read_input(call, 1, &b));
    if (settings->has_addend) TRY(read_input(call, inputs - 1, &addend));
    if (settings->block_size)
        TRY(read_four_bits(call, &b, settings->block_size, inputs - settings->has_addend > 3,
                           &packed));
    Tensor y = a;
    if (rank == 2 && a.rank > 2) {  // against one matrix, all leading axes are rows
        a.sizes[0] = product_of(y.sizes, y.rank - 1);
        a.sizes[1] = y.sizes[y.rank - 1];
        a.rank = 2;
    }
    if (a.rank != rank || b.rank != rank || a.type != FLOAT32 || b.type != FLOAT32)
        return refusal("its inputs have the wrong ranks or types");

    Job job = {
        .a = view_of(a.sizes, a_axes, rank), .b = view_of(b.sizes, b_axes, rank), .rank = rank};
    job.rows = job.y.sizes[last - 1] = job.a.sizes[last - 1];
    job.columns = job.y.sizes[last] = job.b.sizes[last];
    bool fits = job.a.sizes[last] == job.b.sizes[last - 1];
    for (int axis = 0; axis < last - 1; axis++) {
        job.y.sizes[axis] = job.a.sizes[axis] == 1 ? job.b.sizes[axis] : job.a.sizes[axis];
        fits &= job.b.sizes[axis] == 1 || job.b.sizes[axis] == job.y.sizes[axis];
    }
    if (!fits) return refusal("the shapes of its inputs cannot be multiplied");
    job.matrices = product_of(job.y.sizes, rank - 2);
    int64_t total = job.matrices * job.rows * job.columns,
            added = product_of(addend.sizes, addend.rank);
    if (settings->has_addend &&
        (addend.type != FLOAT32 || (added != job.columns && added != total)))
        return refusal("the shape of its addend does not fit");

    int64_t stored[MOST_AXES];
    for (int axis = 0; axis < rank; axis++) stored[axis] = job.y.sizes[y_axes[axis]];
    for (int axis = 0; axis < rank; axis++)
        job.y.steps[y_axes[axis]] = product_of(stored + axis + 1, last - axis);
    y.sizes[y.rank - 1] = job.columns;
    float *result;
    TRY(make_output(call, 0, y.rank, y.rank > rank ? y.sizes : stored, &result));
    if (!total) return NULL;
    job.whole = (Block){
        .a = {a.data, job.a.steps[last - 1], job.a.steps[last]},
        .b = {b.data, job.b.steps[last - 1], job.b.steps[last]},
        .addend = {addend.data, added > job.columns ? job.columns : 0, 1},
        .four_bits = settings->block_size ? &packed : NULL,
        .y = result,
        .y_step = job.y.steps[last - 1],
        .depth = job.a.sizes[last],
    };
    if (call->kept) TRY(keep_packed(&job.whole, call->kept, job.columns));
    cut_into_tasks(&job, call->context ? larger(settings->threads, 1) : 1);
    return run_tasks(call, run_task, job.tasks, &job);
}

const Operator PRODUCT = {"Product", "settings", run};
