#include "errors.h"

#include <stdarg.h>
#include <stdio.h>

#ifdef _MSC_VER
static __declspec(thread) char message[2048];
#else
static _Thread_local char message[2048];
#endif

void og_set_message(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    if (length < (int)sizeof message) return;
    // Half a character would make a binding's UTF-8 decoder fail.
    size_t last = sizeof message - 2;
    while (last && (message[last] & 0xC0) == 0x80) last--;
    message[last] = '\0';
}

const char *onnxgrad_last_error(void) { return message; }
