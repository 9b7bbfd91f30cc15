// Elementary functions without branches, so that a compiler can vectorize loops over them.
// Each is within a few units in the last place, and passes NaN on.
#pragma once

#include <math.h>
#include <string.h>

#include "host.h"

INLINE float greater_of(float a, float b) { return (a > b) | (a != a) ? a : b; }
INLINE float lesser_of(float a, float b) { return (a < b) | (a != a) ? a : b; }

INLINE float power_of_two(int32_t exponent) {
    uint32_t bits = (uint32_t)(exponent + 127) << 23;
    float power;
    memcpy(&power, &bits, sizeof power);
    return power;
}

// e^x = 2^n e^r, where r is small enough for Taylor's series.
INLINE float exponential(float x) {
    // A result that underflows is very slow to compute, and masked scores give many of them.
    bool vanishes = x < -104.0f;
    float bounded = vanishes ? 0.0f : x < 89.0f ? x : 89.0f;
    float n = (bounded * 1.44269504f + 0x1.8p23f) - 0x1.8p23f;    // rounds to a whole number
    float r = (bounded - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2, in two parts
    float series = 1 / 720.0f + r * (1 / 5040.0f);
    series = 1 / 6.0f + r * (1 / 24.0f + r * (1 / 120.0f + r * series));
    series = 1 + r * (1 + r * (0.5f + r * series));
    int32_t whole = (int32_t)n, half = whole >> 1;  // 2^n itself may be out of range
    float y = series * power_of_two(half) * power_of_two(whole - half);
    return x != x ? x : vanishes ? 0.0f : y;
}

INLINE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

INLINE float hyperbolic_tangent(float x) {
    float size = fabsf(x), u = x * x;
    float series = -17 / 315.0f + u * (62 / 2835.0f + u * (-1382 / 155925.0f));
    float near_zero = x + x * u * (-1 / 3.0f + u * (2 / 15.0f + u * series));
    return size < 0.4f ? near_zero : copysignf(1 - 2 / (exponential(2 * size) + 1), x);
}

// Least-squares polynomials: of erf(x) / x in x^2 below 1, and of log(1 - erf x) from 1 to 4.
INLINE float error_function(float x) {
    float size = fabsf(x), u = x * x, t = (size > 4 ? 4 : size) - 1;
    float near =
        -0.0268543269f + u * (0.00518930703f + u * (-0.000801881193f + u * 7.88234611e-5f));
    near = 1.12837911f + u * (-0.37612626f + u * (0.112835974f + u * near));
    float far = -0.0414191857f + t * (0.00974107813f + t * (-0.00170853827f + t * 0.000153270841f));
    far = -1.84960556f + t * (-2.63896537f + t * (-0.843136728f + t * far));
    return size < 1 ? x * near : copysignf(1 - exponential(far), x);
}
