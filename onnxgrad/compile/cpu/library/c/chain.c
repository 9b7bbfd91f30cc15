// Chain: a program of elementwise steps and sums along rows, run in one pass over memory.
#include "chain.h"

#include <stdlib.h>

#define TILE 512          // numbers
#define LEAST_WORK 50000  // steps on a number that are worth a task
#define MOST_TASKS 256
#define MOST_SUMMING_TASKS 32

#define AS_WORD(name, meaning) #name " "
EXPORTED const char *const instruction_names = FORMULAS(AS_WORD) MOVES(AS_WORD);

static bool is_within(int64_t index, int64_t count) { return 0 <= index && index < count; }

static bool is_sound(const Instruction *step, int64_t inputs, int64_t outputs) {
    if (!is_within(step->code, INSTRUCTION_COUNT) || !is_within(step->target, MOST_REGISTERS))
        return false;
    if (step->code == Load || step->code == Store || step->code == StoreColumnSums)
        return is_within(step->a, step->code == Load ? inputs : outputs) &&
               is_within(step->b, step->c) && step->c <= MOST_REGISTERS;
    return is_within(step->a | step->b | step->c, MOST_REGISTERS);
}

static int64_t *last_size(Tensor *x) { return &x->sizes[x->rank - 1]; }

// Give all inputs the same rank, and find the shape that they broadcast to.
static Status broadcast(Job *job, Tensor *inputs, const int64_t *parts, int count) {
    job->rank = 1;
    for (int index = 0; index < count; index++) job->rank = larger(job->rank, inputs[index].rank);
    for (int axis = 0; axis < job->rank; axis++) job->sizes[axis] = 1;
    for (int index = 0; index < count; index++) {
        Tensor *x = &inputs[index];
        for (int axis = job->rank - 1, own = x->rank - 1; axis >= 0; axis--, own--)
            x->sizes[axis] = own < 0 ? 1 : x->sizes[own];
        x->rank = job->rank;
        for (int axis = 0; axis < job->rank; axis++) {
            int64_t size = x->sizes[axis] / (axis == job->rank - 1 ? parts[index] : 1);
            if (size != 1 && job->sizes[axis] != 1 && size != job->sizes[axis])
                return refusal("the shapes of its inputs cannot be broadcast together");
            if (size != 1) job->sizes[axis] = size;
        }
    }
    return NULL;
}

// Longer rows are quicker, so take the last two axes as one wherever every input allows it.
static void lengthen_rows(Job *job, Tensor *inputs, int count) {
    for (; job->rank > 1; job->rank--) {
        int at = job->rank - 2;
        int64_t whole = job->sizes[at] * job->sizes[at + 1];
        for (int index = 0; index < count; index++) {
            int64_t own = inputs[index].sizes[at] * inputs[index].sizes[at + 1];
            if (own != whole && own != 1) return;
        }
        job->sizes[at] = whole;
        for (int index = 0; index < count; index++) {
            inputs[index].sizes[at] *= inputs[index].sizes[at + 1];
            inputs[index].rank--;
        }
    }
}

static Source source_of(const Job *job, Tensor *x) {
    Source source = {x->data, x->type == BOOL, .length = *last_size(x)};
    int64_t rows = 1;
    for (int axis = x->rank - 2; axis >= 0; rows *= x->sizes[axis--])
        source.strides[axis] = x->sizes[axis] == 1 ? 0 : rows * source.length;
    source.same_in_all_rows = rows == 1;
    source.rows_follow_on = rows == job->rows;
    return source;
}

// The cuts do not depend on the number of threads, so neither does the rounding.
static void cut_into_tasks(Job *job, bool needs_whole_rows, bool sums_columns) {
    int64_t width = job->width;
    job->tile_width = needs_whole_rows || width < 2 * TILE ? width : TILE;
    job->tile_rows = larger(TILE / larger(job->tile_width, 1), 1);
    job->tiles_across = width ? divided_up(width, job->tile_width) : 1;
    job->tiles = job->tiles_across * divided_up(job->rows, job->tile_rows);
    int64_t most = smaller(sums_columns ? MOST_SUMMING_TASKS : MOST_TASKS, job->tiles);
    job->tasks = larger(smaller(job->rows * width * job->length / LEAST_WORK, most), 1);
}

static Status run_and_add_up(Job *job, Call *call, const Instruction **stores, int outputs) {
    float *totals[MOST_TENSORS] = {0};
    for (int index = 0; index < outputs; index++) {
        if (stores[index]->code != StoreColumnSums) continue;
        totals[index] = job->results[index];
        job->results[index] = calloc(job->tasks * job->width + 1, sizeof(float));
        job->out_of_memory |= !job->results[index];
    }
    Status status = job->out_of_memory ? NULL : run_tasks(call, run_tiles, job->tasks, job);
    for (int index = 0; index < outputs; index++) {
        if (stores[index]->code != StoreColumnSums) continue;
        float *sums = job->results[index];
        for (int64_t task = 0; sums && task < job->tasks; task++)
            for (int64_t column = 0; column < job->width; column++)
                totals[index][column] =
                    (task ? totals[index][column] : 0) + sums[task * job->width + column];
        free(sums);
    }
    return job->out_of_memory ? refusal("out of memory") : status;
}

static Status run(const Integers *settings, Call *call) {
    Job job = {(const Instruction *)settings->items,
               settings->length * sizeof(int64_t) / sizeof(Instruction)};
    int count = call->inputs, outputs = call->outputs;
    Tensor inputs[MOST_TENSORS];
    int64_t parts[MOST_TENSORS];
    const Instruction *stores[MOST_TENSORS] = {0};
    if (count > MOST_TENSORS || outputs > MOST_TENSORS) return refusal("it has too many tensors");
    for (int index = 0; index < count; index++) {
        TRY(read_input(call, index, &inputs[index]));
        if (inputs[index].type != FLOAT32 && inputs[index].type != BOOL)
            return refusal("an input is neither float32 nor bool");
        parts[index] = 1;
    }
    bool needs_whole_rows = false, sums_columns = false, has_parts = false;
    for (const Instruction *step = job.program; step < job.program + job.length; step++) {
        if (!is_sound(step, count, outputs)) return refusal("its program is not valid");
        job.registers = larger(job.registers, step->target + 1);
        if (step->code == Load) parts[step->a] = step->c;
        if (step->code == Store || step->code == StoreColumnSums) stores[step->a] = step;
        has_parts |= (step->code == Load || step->code == Store) && step->c > 1;
        needs_whole_rows |= step->is_narrow;
        sums_columns |= step->code == StoreColumnSums;
    }

    TRY(broadcast(&job, inputs, parts, count));
    int last = job.rank - 1;
    for (int index = 0; index < outputs; index++) {
        const Instruction *store = stores[index];
        if (!store) return refusal("its program is not valid");
        int64_t sizes[MOST_AXES];
        for (int axis = 0; axis < last; axis++) sizes[axis] = job.sizes[axis];
        sizes[last] = store->is_narrow ? 1 : job.sizes[last] * store->c;
        int first = store->code == StoreColumnSums ? last : 0;
        TRY(make_output(call, index, job.rank - first, sizes + first, &job.results[index]));
    }
    if (!(needs_whole_rows || sums_columns || has_parts)) lengthen_rows(&job, inputs, count);
    job.rows = product_of(job.sizes, job.rank - 1);
    job.width = job.sizes[job.rank - 1];
    for (int index = 0; index < count; index++)
        job.sources[index] = source_of(&job, &inputs[index]);
    cut_into_tasks(&job, needs_whole_rows, sums_columns);
    return run_and_add_up(&job, call, stores, outputs);
}

const Operator CHAIN = {"Chain", "program", run};
