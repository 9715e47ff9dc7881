// The AVX-512 and VNNI intrinsics that csrc/cpu uses, a lane at a time, so that any processor can run them.
//
// Each follows the operation in Intel's manual. The two estimates are as far off as the manual allows.
#pragma once

#include <cstdint>

typedef float __m512 __attribute__((vector_size(64), may_alias));
typedef long long __m512i __attribute__((vector_size(64), may_alias));
typedef long long __m256i __attribute__((vector_size(32), may_alias));
using __mmask16 = uint16_t;
constexpr int _MM_FROUND_TO_NEAREST_INT = 0;

namespace portable {
template <class T, int kBytes = 64>
using Vector __attribute__((vector_size(kBytes))) = T;
}

// The function `name`, whose lane i of type T is `lane`.
#define UQ_LANEWISE(Result, name, arguments, T, lane)                    \
  static inline Result name arguments {                                  \
    portable::Vector<T, sizeof(Result)> out;                             \
    for (unsigned i = 0; i < sizeof out / sizeof(T); ++i) out[i] = lane; \
    return Result(out);                                                  \
  }
#define UQ_AS(T, x) (portable::Vector<T, sizeof x>)(x)

UQ_LANEWISE(__m512, _mm512_min_ps, (__m512 a, __m512 b), float, a[i] < b[i] ? a[i] : b[i])
UQ_LANEWISE(__m512, _mm512_max_ps, (__m512 a, __m512 b), float, a[i] > b[i] ? a[i] : b[i])
UQ_LANEWISE(__m512, _mm512_sqrt_ps, (__m512 a), float, __builtin_sqrtf(a[i]))

// Within 2^-14, to either side by turns, and exact for a power of two.
static inline float estimate(float x, unsigned lane) {
  return __builtin_bit_cast(uint32_t, x) & 0x7fffff ? x * (lane % 2 ? 1 + 0x1.fp-15f : 1 - 0x1.fp-15f) : x;
}
UQ_LANEWISE(__m512, _mm512_rcp14_ps, (__m512 a), float, estimate(1 / a[i], i))
UQ_LANEWISE(__m512, _mm512_rsqrt14_ps, (__m512 a), float, estimate(1 / __builtin_sqrtf(a[i]), i))

UQ_LANEWISE(__m512i, _mm512_set1_epi32, (int32_t a), int32_t, a)
UQ_LANEWISE(__m512i, _mm512_set1_epi64, (int64_t a), int64_t, a)
UQ_LANEWISE(__m512i, _mm512_cvtepu16_epi32, (__m256i a), uint32_t, (UQ_AS(uint16_t, a))[i])
UQ_LANEWISE(__m256i, _mm512_cvtepi32_epi16, (__m512i a), uint16_t, uint16_t((UQ_AS(uint32_t, a))[i]))
UQ_LANEWISE(__m512, _mm512_cvtph_ps, (__m256i a), float,
            __builtin_bit_cast(_Float16, (UQ_AS(uint16_t, a))[i]))
UQ_LANEWISE(__m256i, _mm512_cvtps_ph, (__m512 a, int), uint16_t, __builtin_bit_cast(uint16_t, _Float16(a[i])))
UQ_LANEWISE(__m512i, _mm512_mul_epu32, (__m512i a, __m512i b), uint64_t,
            uint64_t(uint32_t(a[i])) * uint32_t(b[i]))
UQ_LANEWISE(__m512i, _mm512_add_epi16, (__m512i a, __m512i b), uint16_t,
            uint16_t((UQ_AS(uint16_t, a))[i] + (UQ_AS(uint16_t, b))[i]))

// The sum of `count` products of unsigned and signed bytes, from number `first` on.
static inline int32_t bytes_product(const __m512i& a, const __m512i& b, unsigned first, unsigned count) {
  int32_t total = 0;
  for (unsigned n = first; n < first + count; ++n) {
    total += reinterpret_cast<const uint8_t*>(&a)[n] * reinterpret_cast<const signed char*>(&b)[n];
  }
  return total;
}
static inline int16_t saturated(int32_t x) { return x > 32767 ? 32767 : x < -32768 ? -32768 : x; }
UQ_LANEWISE(__m512i, _mm512_maddubs_epi16, (__m512i a, __m512i b), int16_t,
            saturated(bytes_product(a, b, 2 * i, 2)))
UQ_LANEWISE(__m512i, _mm512_dpbusd_epi32, (__m512i sums, __m512i a, __m512i b), uint32_t,
            (UQ_AS(uint32_t, sums))[i] + bytes_product(a, b, 4 * i, 4))

UQ_LANEWISE(__m512, _mm512_maskz_loadu_ps, (__mmask16 mask, const float* from), float,
            mask >> i & 1 ? from[i] : 0)
static inline void _mm512_mask_storeu_ps(float* to, __mmask16 mask, __m512 a) {
  for (int i = 0; i < 16; ++i) {
    if (mask >> i & 1) to[i] = a[i];
  }
}
