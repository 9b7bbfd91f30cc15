// Failing with a message.
#pragma once

#include <stddef.h>

#include "onnxgrad.h"

#if defined(__MINGW32__)
__attribute__((format(gnu_printf, 1, 2)))
#elif defined(__GNUC__)
__attribute__((format(printf, 1, 2)))
#endif
void og_set_message(const char *format, ...);

// FAIL(BATCH, "format", ...) sets the message, and has the value ONNXGRAD_BATCH.
#define FAIL(status, ...) (og_set_message(__VA_ARGS__), ONNXGRAD_##status)
#define NO_MEMORY FAIL(RUNTIME, "out of memory")

#define TRY(call)                          \
    do {                                   \
        onnxgrad_status failure_ = (call); \
        if (failure_) return failure_;     \
    } while (0)

#define REQUIRE(argument) \
    TRY((argument) ? ONNXGRAD_OK : FAIL(USAGE, "the argument `%s` is NULL", #argument))
