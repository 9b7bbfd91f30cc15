// AddRows: the gradient of a lookup, which adds each given row to the row that its index names.
//
// Its inputs are the indices, the rows, and any table to start from in place of zeros.
#include <string.h>

#include "host.h"

#define LEAST_TASK (1 << 16)  // numbers
#define MOST_TASKS 32

typedef struct {
    const int64_t *indices;
    const float *rows, *start;
    float *table;
    int64_t count, height, width, tasks;
} Job;

// Each task owns a stretch of the table, so that no two add to the same row.
static void run_task(void *given, size_t task) {
    const Job *job = given;
    int64_t first = job->height * task / job->tasks, end = job->height * (task + 1) / job->tasks;
    int64_t width = job->width;
    size_t bytes = (end - first) * width * sizeof(float);
    if (job->start) memcpy(job->table + first * width, job->start + first * width, bytes);
    else memset(job->table + first * width, 0, bytes);
    for (int64_t index = 0; index < job->count; index++) {
        int64_t row = job->indices[index] + (job->indices[index] < 0 ? job->height : 0);
        if (row < first || row >= end) continue;
        for (int64_t column = 0; column < width; column++)
            job->table[row * width + column] += job->rows[index * width + column];
    }
}

static Status run(const Integers *shape, Call *call) {
    Tensor indices, rows, start = {0};
    TRY(read_input(call, 0, &indices));
    TRY(read_input(call, 1, &rows));
    if (call->inputs > 2) TRY(read_input(call, 2, &start));
    if (shape->length != 2) return refusal("its settings are not valid");
    Job job = {
        indices.data,    rows.data,      start.data, NULL, product_of(indices.sizes, indices.rank),
        shape->items[0], shape->items[1]};
    bool fits = indices.type == INT64 && rows.type == FLOAT32 &&
                product_of(rows.sizes, rows.rank) == job.count * job.width;
    if (start.data)
        fits &=
            start.type == FLOAT32 && product_of(start.sizes, start.rank) == job.height * job.width;
    if (!fits) return refusal("its inputs have the wrong shapes or types");
    for (int64_t index = 0; index < job.count; index++)
        if (job.indices[index] < -job.height || job.indices[index] >= job.height)
            return refusal("an index is out of bounds");
    TRY(make_output(call, 0, 2, shape->items, &job.table));
    job.tasks = smaller(divided_up(job.height * job.width, LEAST_TASK), MOST_TASKS);
    return run_tasks(call, run_task, job.tasks, &job);
}

const Operator ADD_ROWS = {"AddRows", "shape", run};
