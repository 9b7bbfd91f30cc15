// The calls that run a graph on a batch: step, evaluate and predict.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "batch.h"
#include "trainer.h"

// What one call allocates.
typedef struct {
    onnxgrad_tensors inputs;
    const onnxgrad_tensor **feeds;
    og_fetch *fetches;
    size_t feed_count, fetch_count;
    onnxgrad_tensors figures;  // the loss, and then any gradient norm
    onnxgrad_tensors *results;
} call;

static void fetch(call *c, const char *output, onnxgrad_tensors *list, const char *name) {
    c->fetches[c->fetch_count++] = (og_fetch){output, NULL, list, name};
}

static onnxgrad_status prepare(call *c, onnxgrad_trainer *trainer, og_purpose purpose,
                               const onnxgrad_tensors *batch) {
    const og_manifest *manifest = &trainer->manifest;
    const og_state *state = &trainer->state;
    TRY(og_batch_inputs(trainer, purpose, &c->inputs));
    json_t *limits = purpose == OG_PREDICT ? manifest->predict_limits : manifest->limits;
    TRY(og_check_batch(batch, &c->inputs, limits, manifest));
    TRY(og_start(trainer, purpose));
    size_t held =
        purpose == OG_TRAIN ? (size_t)state->tensors.count : json_array_size(manifest->weights);
    size_t most_fetches =
        2 + json_object_size(manifest->metrics) + json_object_size(manifest->state) +
        json_array_size(manifest->predict_outputs) + (size_t)trainer->graphs[purpose].outputs.count;
    c->feeds = calloc((size_t)c->inputs.count + held + 1, sizeof *c->feeds);
    c->fetches = calloc(most_fetches, sizeof *c->fetches);
    if (!c->feeds || !c->fetches) return NO_MEMORY;
    for (int32_t i = 0; i < c->inputs.count; i++)
        c->feeds[c->feed_count++] = og_find(batch, c->inputs.items[i].name);
    for (size_t i = 0; i < held; i++) {
        const char *weight = json_string_value(json_array_get(manifest->weights, i));
        c->feeds[c->feed_count++] =
            purpose == OG_TRAIN ? &state->tensors.items[i] : og_state_tensor(state, weight);
    }
    return onnxgrad_tensors_create(&c->results);
}

static onnxgrad_status run(call *c, const og_graph *graph) {
    TRY(og_run_graph(graph, c->feeds, c->feed_count, c->fetches, c->fetch_count));
    for (int32_t i = 0; i < c->figures.count; i++) {
        const onnxgrad_tensor *figure = &c->figures.items[i];
        const og_type *type = og_type_of(figure->type);
        if (!type || !type->is_float || figure->bytes != type->size)
            return FAIL(FORMAT, "the %s is %s, not one number", figure->name,
                        og_describe(figure).text);
    }
    return ONNXGRAD_OK;
}

static void fetch_loss_and_metrics(call *c, const og_manifest *manifest) {
    const char *name;
    json_t *output;
    fetch(c, manifest->loss, &c->figures, "loss");
    json_object_foreach (manifest->metrics, name, output)
        fetch(c, json_string_value(output), c->results, name);
}

static onnxgrad_status fetch_next_state(call *c, onnxgrad_trainer *trainer) {
    onnxgrad_tensors *next = &trainer->next_state;
    const char *name;
    json_t *output;
    int32_t i = 0;
    json_object_foreach (trainer->manifest.state, name, output) {
        onnxgrad_tensor blank = *og_state_tensor(&trainer->state, name);
        blank.data = NULL;
        if (i++ == next->count) TRY(og_append(next, blank));
    }
    i = 0;
    json_object_foreach (trainer->manifest.state, name, output)
        c->fetches[c->fetch_count++] =
            (og_fetch){.output = json_string_value(output), .target = &next->items[i++]};
    return ONNXGRAD_OK;
}

// An infinity that was there before may stay, since a model may store a mask that way.
static onnxgrad_status check_update(const onnxgrad_tensor *before, const onnxgrad_tensor *after) {
    if (og_all_finite(after)) return ONNXGRAD_OK;
    for (int64_t i = og_count_of(after->shape, after->rank); i--;) {
        double value = og_number_at(after, i);
        if (!isfinite(value) && value != og_number_at(before, i))
            return FAIL(NON_FINITE, "the step would make '%s' %s, so the state is as it was",
                        after->name, isnan(value) ? "NaN" : "infinite");
    }
    return ONNXGRAD_OK;
}

static onnxgrad_status step(call *c, onnxgrad_trainer *trainer) {
    const og_manifest *manifest = &trainer->manifest;
    fetch_loss_and_metrics(c, manifest);
    if (manifest->gradient_norm) fetch(c, manifest->gradient_norm, &c->figures, "gradient norm");
    TRY(fetch_next_state(c, trainer));
    TRY(run(c, &trainer->graphs[OG_TRAIN]));
    for (int32_t i = 0; i < c->figures.count; i++) {
        const onnxgrad_tensor *figure = &c->figures.items[i];
        if (!og_all_finite(figure))
            return FAIL(NON_FINITE, "the %s is %s, so the state is as it was", figure->name,
                        isnan(og_number_at(figure, 0)) ? "NaN" : "infinite");
    }
    onnxgrad_tensor *next = trainer->next_state.items;
    for (int32_t i = 0; i < trainer->next_state.count; i++)
        TRY(check_update(og_state_tensor(&trainer->state, next[i].name), &next[i]));
    // Nothing can fail from here on.
    for (int32_t i = 0; i < trainer->next_state.count; i++) {
        onnxgrad_tensor *own = og_state_tensor(&trainer->state, next[i].name);
        const void *spare = own->data;
        own->data = next[i].data;
        next[i].data = spare;
    }
    return ONNXGRAD_OK;
}

static onnxgrad_status evaluate(call *c, onnxgrad_trainer *trainer) {
    const og_graph *graph = &trainer->graphs[OG_EVAL];
    fetch_loss_and_metrics(c, &trainer->manifest);
    size_t figures = c->fetch_count;
    for (int32_t i = 0; i < graph->outputs.count; i++) {
        const char *name = graph->outputs.items[i].name;
        bool is_fetched = false;
        for (size_t j = 0; j < figures; j++) is_fetched |= !strcmp(c->fetches[j].output, name);
        if (!is_fetched) fetch(c, name, c->results, name);
    }
    return run(c, graph);
}

static onnxgrad_status predict(call *c, onnxgrad_trainer *trainer) {
    size_t i;
    json_t *name;
    json_array_foreach (trainer->manifest.predict_outputs, i, name)
        fetch(c, json_string_value(name), c->results, json_string_value(name));
    return run(c, &trainer->graphs[OG_PREDICT]);
}

static onnxgrad_status perform(onnxgrad_trainer *trainer, og_purpose purpose,
                               const onnxgrad_tensors *batch, double *loss,
                               onnxgrad_tensors **results) {
    static onnxgrad_status (*const ACTIONS[])(call *, onnxgrad_trainer *) = {
        [OG_TRAIN] = step, [OG_EVAL] = evaluate, [OG_PREDICT] = predict};
    if (results) *results = NULL;
    REQUIRE(trainer);
    REQUIRE(batch);
    call c = {0};
    onnxgrad_status status = prepare(&c, trainer, purpose, batch);
    if (!status) status = ACTIONS[purpose](&c, trainer);
    if (!status && loss) *loss = og_number_at(&c.figures.items[0], 0);
    if (!status && results) *results = c.results;
    else onnxgrad_tensors_free(c.results);
    og_clear(&c.figures);
    og_clear(&c.inputs);
    free((void *)c.feeds);
    free(c.fetches);
    return status;
}

onnxgrad_status onnxgrad_step(onnxgrad_trainer *trainer, const onnxgrad_tensors *batch,
                              double *loss, onnxgrad_tensors **metrics) {
    return perform(trainer, OG_TRAIN, batch, loss, metrics);
}

onnxgrad_status onnxgrad_evaluate(onnxgrad_trainer *trainer, const onnxgrad_tensors *batch,
                                  double *loss, onnxgrad_tensors **outputs) {
    return perform(trainer, OG_EVAL, batch, loss, outputs);
}

onnxgrad_status onnxgrad_predict(onnxgrad_trainer *trainer, const onnxgrad_tensors *batch,
                                 onnxgrad_tensors **outputs) {
    REQUIRE(outputs);
    return perform(trainer, OG_PREDICT, batch, NULL, outputs);
}
