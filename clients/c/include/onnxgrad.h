// Trains a folder that `onnxgrad export` wrote, on onnxruntime.
//
// Text and paths are UTF-8. No call keeps a pointer that it is given. A handle may be used by any
// thread, but by one at a time.
#ifndef ONNXGRAD_H
#define ONNXGRAD_H

#include <stdint.h>

#if !defined(ONNXGRAD_EXPORTS)
#define ONNXGRAD_API
#elif defined(_WIN32)
#define ONNXGRAD_API __declspec(dllexport)
#else
#define ONNXGRAD_API __attribute__((visibility("default")))
#endif

#ifdef __cplusplus
extern "C" {
#endif

// A call that fails changes nothing, and sets any handle that it would have given to NULL.
typedef int32_t onnxgrad_status;
enum {
    ONNXGRAD_OK = 0,
    ONNXGRAD_USAGE = 1,       // a wrong argument
    ONNXGRAD_IO = 2,          // a file cannot be read or written
    ONNXGRAD_FORMAT = 3,      // a newer format, or not an export
    ONNXGRAD_STATE = 4,       // state that is damaged, or of another export
    ONNXGRAD_BATCH = 5,       // a batch that does not fit
    ONNXGRAD_NON_FINITE = 6,  // the step met NaN or infinity
    ONNXGRAD_RUNTIME = 7      // onnxruntime failed, or memory ran out
};

// The message of this thread's last failed call, valid until its next one. Never NULL.
ONNXGRAD_API const char *onnxgrad_last_error(void);

// The numbers are ONNX's.
typedef int32_t onnxgrad_type;
enum {
    ONNXGRAD_OTHER = 0,  // an output that has no form here, and so no data
    ONNXGRAD_FLOAT32 = 1,
    ONNXGRAD_UINT8 = 2,
    ONNXGRAD_INT8 = 3,
    ONNXGRAD_UINT16 = 4,
    ONNXGRAD_INT16 = 5,
    ONNXGRAD_INT32 = 6,
    ONNXGRAD_INT64 = 7,
    ONNXGRAD_STRING = 8,  // the texts one after the other, each ended by a zero byte
    ONNXGRAD_BOOL = 9,    // one byte, 0 or 1
    ONNXGRAD_FLOAT16 = 10,
    ONNXGRAD_FLOAT64 = 11,
    ONNXGRAD_UINT32 = 12,
    ONNXGRAD_UINT64 = 13,
    ONNXGRAD_BFLOAT16 = 16
};

// A list of named tensors, which owns their memory: a batch, or what a call gives.
typedef struct onnxgrad_tensors onnxgrad_tensors;

// One tensor of a list. The pointers are valid until the list is freed.
typedef struct onnxgrad_tensor {
    const char *name;
    const int64_t *shape;
    const void *data;  // row-major
    int64_t bytes;
    onnxgrad_type type;
    int32_t rank;
} onnxgrad_tensor;

ONNXGRAD_API onnxgrad_status onnxgrad_tensors_create(onnxgrad_tensors **list);
// Copies the name, the shape and the data.
ONNXGRAD_API onnxgrad_status onnxgrad_tensors_add(onnxgrad_tensors *list, const char *name,
                                                  onnxgrad_type type, const int64_t *shape,
                                                  int32_t rank, const void *data, int64_t bytes);
// 0 for NULL.
ONNXGRAD_API int32_t onnxgrad_tensors_count(const onnxgrad_tensors *list);
ONNXGRAD_API onnxgrad_status onnxgrad_tensors_get(const onnxgrad_tensors *list, int32_t index,
                                                  onnxgrad_tensor *tensor);
ONNXGRAD_API onnxgrad_status onnxgrad_tensors_find(const onnxgrad_tensors *list, const char *name,
                                                   onnxgrad_tensor *tensor);
// Free every list, whichever call gave it. A list may outlive its trainer. NULL is allowed.
ONNXGRAD_API void onnxgrad_tensors_free(onnxgrad_tensors *list);

typedef struct onnxgrad_trainer onnxgrad_trainer;

// Reads the manifest and the first state. Each graph is loaded on first use, so the folder must
// stay. With 0 threads, onnxruntime chooses.
ONNXGRAD_API onnxgrad_status onnxgrad_open(const char *folder, int32_t threads,
                                           onnxgrad_trainer **trainer);
// Does not save. NULL is allowed.
ONNXGRAD_API void onnxgrad_close(onnxgrad_trainer *trainer);

// What step and evaluate take, and what predict takes, as tensors without data. A free size is -1,
// and so is a free rank.
ONNXGRAD_API onnxgrad_status onnxgrad_inputs(onnxgrad_trainer *trainer, onnxgrad_tensors **inputs);
ONNXGRAD_API onnxgrad_status onnxgrad_predict_inputs(onnxgrad_trainer *trainer,
                                                     onnxgrad_tensors **inputs);

// One update. Gives the loss and the objective's metrics from before it. Either may be NULL.
ONNXGRAD_API onnxgrad_status onnxgrad_step(onnxgrad_trainer *trainer, const onnxgrad_tensors *batch,
                                           double *loss, onnxgrad_tensors **metrics);
// Gives the loss, and the metrics and the model's outputs in one list. Either may be NULL.
ONNXGRAD_API onnxgrad_status onnxgrad_evaluate(onnxgrad_trainer *trainer,
                                               const onnxgrad_tensors *batch, double *loss,
                                               onnxgrad_tensors **outputs);
// Gives the model's outputs. The batch may also hold the other inputs of a step.
ONNXGRAD_API onnxgrad_status onnxgrad_predict(onnxgrad_trainer *trainer,
                                              const onnxgrad_tensors *batch,
                                              onnxgrad_tensors **outputs);

// The file appears whole or not at all. It includes the learning rate and the step count.
ONNXGRAD_API onnxgrad_status onnxgrad_save_state(const onnxgrad_trainer *trainer, const char *path);
ONNXGRAD_API onnxgrad_status onnxgrad_restore_state(onnxgrad_trainer *trainer, const char *path);

// An exported schedule scales this rate inside the graph.
ONNXGRAD_API onnxgrad_status onnxgrad_get_learning_rate(const onnxgrad_trainer *trainer,
                                                        double *rate);
ONNXGRAD_API onnxgrad_status onnxgrad_set_learning_rate(onnxgrad_trainer *trainer, double rate);
ONNXGRAD_API onnxgrad_status onnxgrad_get_step_count(const onnxgrad_trainer *trainer,
                                                     int64_t *count);

#ifdef __cplusplus
}
#endif

#endif
