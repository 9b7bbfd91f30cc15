// Recurrence: a whole Loop over the rows of a batch, whose body is Products, Chains and copies.
//
// It packs each matrix once for all trips, reads slices and writes stacked results where they lie,
// and can give each thread rows of its own, so that none waits for another.
//
// The first input is the number of trips. The outputs are the last states and the stacked values.
#include <stdlib.h>
#include <string.h>

#include "host.h"

#define MOST_VALUES 128
#define LEAST_OWN_ROWS 6            // of a thread
#define MOST_OWN_WEIGHTS (1 << 17)  // numbers: more would not stay in a core's cache

// Values 0 to inputs - 1 are the inputs as one trip sees them. The body makes the rest.
enum { SHARED, ROWS, STATE, SLICES, MADE };
typedef struct {
    int64_t kind, width;
    int64_t other;      // of a STATE, its next value; of SLICES, the input with the first index
    int64_t direction;  // in which SLICES are taken
} Value;

typedef struct {
    int64_t value, direction;  // in which it is stacked, or 0 for only its last state
} Result;

enum { COPY, MULTIPLY, RUN_CHAIN };
typedef struct {
    int64_t kind, inputs, outputs, settings;
    int64_t numbers[];  // that many of each; a COPY has the two first columns and a width
} Step;

typedef struct {
    int64_t threads, values, results, steps;
} Header;

typedef struct {
    Header header;
    const Value *values;
    const Result *results;
    const Step *steps;
    Call *call;
    Tensor inputs[MOST_VALUES];
    float *outputs[MOST_VALUES];
    int64_t trips, rows, tasks;
    Status failure;
} Job;

// The rows that one thread works on, and each value there as of the current trip.
typedef struct {
    int64_t first, rows;
    Tensor now[MOST_VALUES];
    float *spare[MOST_VALUES];
    Kept kept[MOST_VALUES];
} Share;

static const Step *after(const Step *step) {
    return (const Step *)(step->numbers + step->inputs + step->outputs + step->settings);
}

static int64_t index_of_slice(const Job *job, const Value *value, int64_t trip) {
    return *(int64_t *)job->inputs[value->other].data + value->direction * trip;
}

static float *rows_in(const Job *job, const Share *share, void *stack, int64_t layer, int value) {
    return (float *)stack + (layer * job->rows + share->first) * job->values[value].width;
}

static float *place_of_result(const Job *job, const Share *share, int index, int64_t trip) {
    Result result = job->results[index];
    int64_t layer = result.direction < 0 ? job->trips - 1 - trip : result.direction * trip;
    return rows_in(job, share, job->outputs[index], layer, result.value);
}

static void write_results(const Job *job, const Share *share, int64_t trip, bool stacked) {
    for (int index = 0; index < job->header.results; index++) {
        const Tensor *x = &share->now[job->results[index].value];
        float *y = place_of_result(job, share, index, trip);
        if ((job->results[index].direction != 0) == stacked && y != x->data)
            memcpy(y, x->data, x->sizes[0] * x->sizes[1] * sizeof(float));
    }
}

static void copy_columns(const Tensor *x, Tensor *y, const int64_t *settings) {
    for (int64_t row = 0; row < x->sizes[0]; row++)
        memcpy((float *)y->data + row * y->sizes[1] + settings[1],
               (float *)x->data + row * x->sizes[1] + settings[0], settings[2] * sizeof(float));
}

static Status run_trip(const Job *job, Share *share, int64_t trip) {
    for (int index = 0; index < job->header.values; index++) {
        const Value *value = &job->values[index];
        const Tensor *given = &job->inputs[index];
        if (value->kind == MADE)  // by turns, since a state is still the last trip's value
            share->now[index].data = share->spare[index] + trip % 2 * share->rows * value->width;
        if (value->kind != SLICES) continue;
        int64_t layer = index_of_slice(job, value, trip);
        if (layer < -given->sizes[0] || layer >= given->sizes[0])
            return refusal("an index is out of bounds");
        layer += layer < 0 ? given->sizes[0] : 0;
        share->now[index].data = rows_in(job, share, given->data, layer, index);
    }
    for (int index = 0; index < job->header.results; index++) {
        Result result = job->results[index];
        if (result.direction && job->values[result.value].kind == MADE)
            share->now[result.value].data = place_of_result(job, share, index, trip);
    }
    const Step *step = job->steps;
    for (int index = 0; index < job->header.steps; index++, step = after(step)) {
        const int64_t *inputs = step->numbers, *outputs = inputs + step->inputs;
        Integers settings = {step->settings, outputs + step->outputs};
        Call call = {job->tasks > 1 ? NULL : job->call->context,
                     step->inputs,
                     step->outputs,
                     share->now,
                     inputs,
                     &share->kept[index]};
        if (step->kind == COPY)
            copy_columns(&share->now[*inputs], &share->now[*outputs], settings.items);
        else TRY((step->kind == MULTIPLY ? PRODUCT : CHAIN).run(&settings, &call));
    }
    write_results(job, share, trip, true);
    for (int index = 0; index < job->header.values; index++)
        if (job->values[index].kind == STATE)
            share->now[index].data = share->now[job->values[index].other].data;
    return NULL;
}

static Status run_share(const Job *job, Share *share) {
    for (int index = 0; index < job->header.values; index++) {
        Value value = job->values[index];
        Tensor own = {NULL, FLOAT32, 2, {share->rows, value.width}};
        if (value.kind == ROWS || value.kind == STATE)
            own.data = rows_in(job, share, job->inputs[index].data, 0, index);
        if (value.kind == MADE && !(share->spare[index] = numbers(2 * share->rows * value.width)))
            return refusal("out of memory");
        share->now[index] = value.kind == SHARED ? job->inputs[index] : own;
    }
    for (int64_t trip = 0; trip < job->trips; trip++) TRY(run_trip(job, share, trip));
    write_results(job, share, 0, false);
    return NULL;
}

static void run_task(void *given, size_t task) {
    Job *job = given;
    Share share = {job->rows * task / job->tasks};
    share.rows = job->rows * (task + 1) / job->tasks - share.first;
    Status failure = run_share(job, &share);
    if (failure) job->failure = failure;
    for (int index = 0; index < MOST_VALUES; index++) {
        free(share.spare[index]);
        free(share.kept[index].numbers);
    }
}

// Reads the inputs, and finds the number of rows and of trips.
static Status read_inputs(Job *job, int64_t *weights) {
    job->rows = -1;
    for (size_t index = 0; index < job->call->inputs; index++) {
        Tensor *x = &job->inputs[index];
        Value value = job->values[index];
        TRY(read_input(job->call, index, x));
        if (value.kind == SHARED) {
            *weights += product_of(x->sizes, x->rank);
            continue;
        }
        int axis = value.kind == SLICES;
        if (job->rows < 0 && x->rank > axis) job->rows = x->sizes[axis];
        bool is_read = value.kind != SLICES || job->trips;  // an empty stack has lost its sizes
        bool fits = x->type == FLOAT32 && x->rank == axis + 2 && x->sizes[axis] == job->rows &&
                    x->sizes[axis + 1] == value.width;
        if (is_read && !fits) return refusal("the shapes of its inputs do not fit together");
    }
    return NULL;
}

static Status run(const Integers *settings, Call *call) {
    Job job = {*(const Header *)settings->items, .call = call};
    if (larger(job.header.values, larger(job.header.results, job.header.steps)) > MOST_VALUES)
        return refusal("its settings are not valid");
    job.values = (const Value *)((const Header *)settings->items + 1);
    job.results = (const Result *)(job.values + job.header.values);
    job.steps = (const Step *)(job.results + job.header.results);
    TRY(read_input(call, 0, job.inputs));
    job.trips = larger(*(int64_t *)job.inputs[0].data, 0);
    int64_t weights = 0;
    TRY(read_inputs(&job, &weights));
    for (int index = 0; index < job.header.results; index++) {
        int64_t sizes[] = {job.trips, job.rows, job.values[job.results[index].value].width};
        int first = job.results[index].direction == 0;
        TRY(make_output(call, index, 3 - first, sizes + first, &job.outputs[index]));
    }
    job.tasks = larger(smaller(job.header.threads, job.rows / LEAST_OWN_ROWS), 1);
    if (weights > MOST_OWN_WEIGHTS) job.tasks = 1;  // the threads share each product instead
    TRY(run_tasks(call, run_task, job.tasks, &job));
    return job.failure;
}

const Operator RECURRENCE = {"Recurrence", "settings", run};
