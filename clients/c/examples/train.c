// Teaches the digits model two new drawings. Given a saved state, it carries on from there.
//
//   onnxgrad export models/digits.onnx --loss cross_entropy --lr 0.01 -o folder
//   train folder trained.safetensors [earlier.safetensors]
//   onnxgrad apply models/digits.onnx trained.safetensors -o tuned.onnx
#include <inttypes.h>
#include <onnxgrad.h>
#include <stdio.h>
#include <stdlib.h>

static void check(onnxgrad_status status) {
    if (status == ONNXGRAD_OK) return;
    fprintf(stderr, "error %" PRId32 ": %s\n", status, onnxgrad_last_error());
    exit(1);
}

// A dash is to mean 3, and a slash 8.
static onnxgrad_tensors *make_batch(void) {
    float images[2][1][8][8] = {0};
    for (int i = 0; i < 8; i++) images[0][0][4][i] = images[1][0][7 - i][i] = 1;
    const int64_t labels[] = {3, 8}, images_shape[] = {2, 1, 8, 8}, labels_shape[] = {2};

    onnxgrad_tensors *batch;
    check(onnxgrad_tensors_create(&batch));
    check(
        onnxgrad_tensors_add(batch, "x", ONNXGRAD_FLOAT32, images_shape, 4, images, sizeof images));
    check(onnxgrad_tensors_add(batch, "target", ONNXGRAD_INT64, labels_shape, 1, labels,
                               sizeof labels));
    return batch;
}

static void print_predictions(onnxgrad_trainer *trainer, const onnxgrad_tensors *batch) {
    onnxgrad_tensors *outputs;
    onnxgrad_tensor logits;
    check(onnxgrad_predict(trainer, batch, &outputs));
    check(onnxgrad_tensors_find(outputs, "logits", &logits));
    printf("predicted:");
    for (int64_t row = 0; row < logits.shape[0]; row++) {
        const float *scores = (const float *)logits.data + row * logits.shape[1];
        int best = 0;
        for (int digit = 1; digit < logits.shape[1]; digit++)
            if (scores[digit] > scores[best]) best = digit;
        printf(" %d", best);
    }
    printf("\n");
    onnxgrad_tensors_free(outputs);
}

int main(int argc, char **argv) {
    if (argc != 3 && argc != 4) {
        fprintf(stderr, "usage: train FOLDER STATE_TO_SAVE [STATE_TO_RESTORE]\n");
        return 2;
    }
    onnxgrad_trainer *trainer;
    check(onnxgrad_open(argv[1], 0, &trainer));
    if (argc == 4) check(onnxgrad_restore_state(trainer, argv[3]));

    onnxgrad_tensors *batch = make_batch();
    print_predictions(trainer, batch);
    for (int i = 0; i < 20; i++) {
        double loss;
        int64_t count;
        check(onnxgrad_step(trainer, batch, &loss, NULL));
        check(onnxgrad_get_step_count(trainer, &count));
        printf("step %" PRId64 ": loss %.4f\n", count, loss);
    }
    print_predictions(trainer, batch);

    check(onnxgrad_save_state(trainer, argv[2]));
    onnxgrad_tensors_free(batch);
    onnxgrad_close(trainer);
    return 0;
}
