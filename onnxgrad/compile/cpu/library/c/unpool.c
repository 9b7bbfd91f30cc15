// Unpool: the gradient of a MaxPool over images whose channels are last.
//
// Its inputs are the cotangent and the images. Each window's share goes to its first maximum.
#include <string.h>

#include "host.h"

#define LANES 8               // the channels are a multiple of this
#define LEAST_TASK (1 << 15)  // numbers

typedef struct {
    int64_t kernel[2], strides[2], before[2], dilations[2];
} Settings;

typedef struct {
    Settings window;
    Tensor g, x;
    float *dx;
    int64_t tasks;
} Job;

typedef float Numbers __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t Marks __attribute__((vector_size(LANES * 4)));

// The pixels of a window along one axis, without those in the padding.
typedef struct {
    int64_t first, end, step;
} Span;

INLINE Span span_of(const Job *job, int axis, int64_t place) {
    int64_t step = job->window.dilations[axis];
    int64_t first = place * job->window.strides[axis] - job->window.before[axis];
    int64_t end = smaller(first + job->window.kernel[axis] * step, job->x.sizes[1 + axis]);
    while (first < 0) first += step;
    return (Span){first, end, step};
}

INLINE void unpool_window(const float *g, const float *x, float *dx, Span down, Span across,
                          int64_t width, int64_t channels) {
    int32_t pixel = down.first * width + across.first;
    Numbers best = *(const Numbers *)(x + pixel * channels);
    Marks winner = (Marks){0} + pixel;
    for (int64_t row = down.first; row < down.end; row += down.step) {
        for (int64_t column = across.first; column < across.end; column += across.step) {
            pixel = row * width + column;
            Numbers rival = *(const Numbers *)(x + pixel * channels);
            Marks wins = rival > best;
            best = (Numbers)((wins & (Marks)rival) | (~wins & (Marks)best));
            winner = (wins & pixel) | (~wins & winner);
        }
    }
    Marks share = (Marks) * (const Numbers *)g;
    for (int64_t row = down.first; row < down.end; row += down.step) {
        for (int64_t column = across.first; column < across.end; column += across.step) {
            pixel = row * width + column;
            *(Numbers *)(dx + pixel * channels) += (Numbers)((winner == pixel) & share);
        }
    }
}

WITH_AVX2 static void run_task(void *given, size_t task) {
    const Job *job = given;
    int64_t images = job->x.sizes[0], width = job->x.sizes[2], channels = job->x.sizes[3];
    int64_t size = product_of(job->x.sizes + 1, 3), first = images * task / job->tasks;
    const float *g = (const float *)job->g.data + first * product_of(job->g.sizes + 1, 3);
    for (int64_t image = first; image < images * (int64_t)(task + 1) / job->tasks; image++) {
        const float *x = (const float *)job->x.data + image * size;
        float *dx = memset(job->dx + image * size, 0, size * sizeof(float));
        for (int64_t row = 0; row < job->g.sizes[1]; row++) {
            for (int64_t column = 0; column < job->g.sizes[2]; column++, g += channels) {
                Span down = span_of(job, 0, row), across = span_of(job, 1, column);
                if (down.first >= down.end || across.first >= across.end) continue;
                for (int64_t at = 0; at < channels; at += LANES)
                    unpool_window(g + at, x + at, dx + at, down, across, width, channels);
            }
        }
    }
}

static Status run(const Integers *settings, Call *call) {
    if (settings->length * sizeof(int64_t) != sizeof(Settings))
        return refusal("its settings are not valid");
    Job job = {*(const Settings *)settings->items};
    TRY(read_input(call, 0, &job.g));
    TRY(read_input(call, 1, &job.x));
    bool fits = job.g.type == FLOAT32 && job.x.type == FLOAT32 && job.g.rank == 4 &&
                job.x.rank == 4 && job.g.sizes[0] == job.x.sizes[0] &&
                job.g.sizes[3] == job.x.sizes[3] && job.x.sizes[3] % LANES == 0;
    if (!fits) return refusal("its inputs have the wrong shapes or types");
    TRY(make_output(call, 0, 4, job.x.sizes, &job.dx));
    job.tasks = smaller(divided_up(product_of(job.x.sizes, 4), LEAST_TASK), job.x.sizes[0]);
    return run_tasks(call, run_task, job.tasks, &job);
}

const Operator UNPOOL = {"Unpool", "settings", run};
