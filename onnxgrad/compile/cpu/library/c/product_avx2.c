// The vectors of AVX2, for product_blocks.h.
#include "product.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET WITH_AVX2
#define MULTIPLY multiply_with_avx2
#define LANES 8
#define VECTORS 2
#define DEPTH (MOST_DEPTH / 2)  // these processors have smaller caches
typedef __m256 Vector;

TARGET INLINE __m256i first_lanes(int count) {
    return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

// Masks are slow on some processors, so whole vectors go without.
TARGET INLINE Vector load_first(const float *x, int64_t count) {
    return count >= LANES ? _mm256_loadu_ps(x) : _mm256_maskload_ps(x, first_lanes(count));
}

TARGET INLINE void store_first(float *y, int64_t count, Vector x) {
    if (count >= LANES) _mm256_storeu_ps(y, x);
    else _mm256_maskstore_ps(y, first_lanes(count), x);
}

TARGET INLINE void copy_eight(float *y, const float *x, int64_t count) {
    _mm256_storeu_ps(y, load_first(x, count));
}

TARGET INLINE Vector plus_product(Vector sum, float a, Vector b) {
    return _mm256_fmadd_ps(_mm256_set1_ps(a), b, sum);
}

TARGET INLINE Vector expanded(const uint8_t *levels, float zero, float scale) {
    int32_t all;
    __builtin_memcpy(&all, levels, sizeof all);
    __m256i shifts = _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28);
    __m256i each = _mm256_srlv_epi32(_mm256_set1_epi32(all), shifts) & _mm256_set1_epi32(15);
    return (_mm256_cvtepi32_ps(each) - zero) * scale;
}

// Two interleavings transpose each 4 by 4 quarter, and then two of the quarters change places.
TARGET INLINE void transpose(Vector rows[LANES]) {
    Vector pairs[LANES], fours[LANES];
    UNROLLED for (int top = 0; top < LANES; top += 4) {
        UNROLLED for (int row = 0; row < 2; row++) {
            pairs[top + 2 * row] = _mm256_unpacklo_ps(rows[top + row], rows[top + row + 2]);
            pairs[top + 2 * row + 1] = _mm256_unpackhi_ps(rows[top + row], rows[top + row + 2]);
        }
        UNROLLED for (int row = 0; row < 2; row++) {
            fours[top + 2 * row] = _mm256_unpacklo_ps(pairs[top + row], pairs[top + row + 2]);
            fours[top + 2 * row + 1] = _mm256_unpackhi_ps(pairs[top + row], pairs[top + row + 2]);
        }
    }
    UNROLLED for (int row = 0; row < 4; row++) {
        rows[row] = _mm256_permute2f128_ps(fours[row], fours[row + 4], 0x20);
        rows[row + 4] = _mm256_permute2f128_ps(fours[row], fours[row + 4], 0x31);
    }
}

#include "product_blocks.h"
#endif
