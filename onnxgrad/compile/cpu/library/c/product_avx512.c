// The vectors of AVX-512, for product_blocks.h.
#include "product.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET WITH_AVX512
#define MULTIPLY multiply_with_avx512
#define LANES 16
#define VECTORS 4
#define DEPTH MOST_DEPTH
typedef __m512 Vector;

INLINE __mmask16 first_lanes(int64_t count) { return count >= LANES ? 0xffff : (1 << count) - 1; }

TARGET INLINE Vector load_first(const float *x, int64_t count) {
    return _mm512_maskz_loadu_ps(first_lanes(count), x);
}

TARGET INLINE void store_first(float *y, int64_t count, Vector x) {
    _mm512_mask_storeu_ps(y, first_lanes(count), x);
}

TARGET INLINE void copy_eight(float *y, const float *x, int64_t count) {
    _mm256_storeu_ps(y, _mm256_maskz_loadu_ps(first_lanes(count), x));
}

TARGET INLINE Vector plus_product(Vector sum, float a, Vector b) {
    return _mm512_fmadd_ps(_mm512_set1_ps(a), b, sum);
}

TARGET INLINE Vector expanded(const uint8_t *levels, float zero, float scale) {
    __m128i bytes = _mm_loadl_epi64((const __m128i *)levels);
    __m512i each = _mm512_cvtepu8_epi32(_mm_unpacklo_epi8(bytes, _mm_srli_epi16(bytes, 4)));
    Vector meanings = _mm512_setr_ps(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15) - zero;
    return _mm512_permutexvar_ps(each, meanings * scale);  // reads the low four bits of each
}

// Interleaving each row with the one 8 below it, four times over, transposes 16 by 16 numbers.
TARGET INLINE void transpose(Vector rows[LANES]) {
    __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
    UNROLLED for (int round = 0; round < 4; round++) {
        Vector next[LANES];
        UNROLLED for (int row = 0; row < 8; row++) {
            next[2 * row] = _mm512_permutex2var_ps(rows[row], low, rows[row + 8]);
            next[2 * row + 1] = _mm512_permutex2var_ps(rows[row], high, rows[row + 8]);
        }
        UNROLLED for (int row = 0; row < LANES; row++) rows[row] = next[row];
    }
}

#include "product_blocks.h"
#endif
