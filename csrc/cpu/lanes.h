// The lane type of csrc/math on a CPU: a few native vectors, worked side by side so that long chains of
// dependent operations overlap.
//
// Everything compiled per instruction set lives in namespace UQ_ISA, and calls no inline function of the
// standard library: the linker could otherwise hand AVX code to a CPU without it.
#pragma once

#include <cstdint>

#include "../math/fits.h"
#include "../math/inline.h"

#if defined(UQ_ISA_avx512) || defined(UQ_ISA_avx2)
#if !defined(__clang__)  // GCC 12 warns about the placeholder operands of its own AVX-512 intrinsics.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#elif defined(UQ_ISA_neon)
#include <arm_neon.h>
#endif

namespace uq::UQ_ISA {

#if defined(UQ_ISA_avx512)
constexpr int kNativeWidth = 16, kVectors = 2;
#elif defined(UQ_ISA_avx2)
constexpr int kNativeWidth = 8, kVectors = 2;
#elif defined(UQ_ISA_neon)
constexpr int kNativeWidth = 4, kVectors = 4;
#else
constexpr int kNativeWidth = 4, kVectors = 2;
#endif
constexpr int kWidth = kNativeWidth * kVectors;

using Floats = float __attribute__((vector_size(4 * kNativeWidth)));
using Ints = int32_t __attribute__((vector_size(4 * kNativeWidth)));
using Words = uint32_t __attribute__((vector_size(4 * kNativeWidth)));

struct Lanes {
  Floats v[kVectors];

  Lanes() = default;
  UQ_INLINE Lanes(float x) {
    for (Floats& each : v) each = x - Floats{};
  }
};

struct Mask {
  Ints v[kVectors];
};

#define UQ_EACH(Result, expression)                                                   \
  {                                                                                   \
    Result out;                                                                       \
    _Pragma("GCC unroll 8") for (int i = 0; i < kVectors; ++i) out.v[i] = expression; \
    return out;                                                                       \
  }

UQ_INLINE Lanes operator+(Lanes a, Lanes b) UQ_EACH(Lanes, a.v[i] + b.v[i])
UQ_INLINE Lanes operator-(Lanes a, Lanes b) UQ_EACH(Lanes, a.v[i] - b.v[i])
UQ_INLINE Lanes operator*(Lanes a, Lanes b) UQ_EACH(Lanes, a.v[i] * b.v[i])
UQ_INLINE Lanes operator-(Lanes a) UQ_EACH(Lanes, -a.v[i])
UQ_INLINE Mask operator<(Lanes a, Lanes b) UQ_EACH(Mask, a.v[i] < b.v[i])
UQ_INLINE Mask operator>(Lanes a, Lanes b) UQ_EACH(Mask, a.v[i] > b.v[i])
UQ_INLINE Mask operator<=(Lanes a, Lanes b) UQ_EACH(Mask, a.v[i] <= b.v[i])
UQ_INLINE Mask operator>=(Lanes a, Lanes b) UQ_EACH(Mask, a.v[i] >= b.v[i])
UQ_INLINE Mask operator==(Lanes a, Lanes b) UQ_EACH(Mask, a.v[i] == b.v[i])
UQ_INLINE Mask operator&(Mask a, Mask b) UQ_EACH(Mask, a.v[i] & b.v[i])
UQ_INLINE Lanes select(Mask m, Lanes a, Lanes b) UQ_EACH(Lanes, m.v[i] ? a.v[i] : b.v[i])
UQ_INLINE Lanes abs(Lanes a) UQ_EACH(Lanes, Floats(Ints(a.v[i]) & 0x7fffffff))
// All bits set is a NaN.
UQ_INLINE Lanes nan_unless(Mask m, Lanes a) UQ_EACH(Lanes, Floats(Ints(a.v[i]) | ~m.v[i]))

// min and max keep a NaN in their first argument. rcp and rsqrt take finite, positive arguments.
#if defined(UQ_ISA_avx512)
UQ_INLINE Lanes min(Lanes a, Lanes b) UQ_EACH(Lanes, _mm512_min_ps(b.v[i], a.v[i]))
UQ_INLINE Lanes max(Lanes a, Lanes b) UQ_EACH(Lanes, _mm512_max_ps(b.v[i], a.v[i]))
UQ_INLINE Lanes sqrt(Lanes a) UQ_EACH(Lanes, _mm512_sqrt_ps(a.v[i]))
UQ_INLINE Lanes rcp_estimate(Lanes a) UQ_EACH(Lanes, _mm512_rcp14_ps(a.v[i]))
UQ_INLINE Lanes rsqrt_estimate(Lanes a) UQ_EACH(Lanes, _mm512_rsqrt14_ps(a.v[i]))
#elif defined(UQ_ISA_avx2)
UQ_INLINE Lanes min(Lanes a, Lanes b) UQ_EACH(Lanes, _mm256_min_ps(b.v[i], a.v[i]))
UQ_INLINE Lanes max(Lanes a, Lanes b) UQ_EACH(Lanes, _mm256_max_ps(b.v[i], a.v[i]))
UQ_INLINE Lanes sqrt(Lanes a) UQ_EACH(Lanes, _mm256_sqrt_ps(a.v[i]))
UQ_INLINE Lanes rcp_estimate(Lanes a) UQ_EACH(Lanes, _mm256_rcp_ps(a.v[i]))
UQ_INLINE Lanes rsqrt_estimate(Lanes a) UQ_EACH(Lanes, _mm256_rsqrt_ps(a.v[i]))
#elif defined(UQ_ISA_neon)
UQ_INLINE Lanes min(Lanes a, Lanes b) UQ_EACH(Lanes, vminq_f32(a.v[i], b.v[i]))
UQ_INLINE Lanes max(Lanes a, Lanes b) UQ_EACH(Lanes, vmaxq_f32(a.v[i], b.v[i]))
UQ_INLINE Lanes sqrt(Lanes a) UQ_EACH(Lanes, vsqrtq_f32(a.v[i]))
#else
UQ_INLINE Lanes min(Lanes a, Lanes b) { return select(b < a, b, a); }
UQ_INLINE Lanes max(Lanes a, Lanes b) { return select(b > a, b, a); }
UQ_INLINE Lanes sqrt(Lanes a) {
  for (Floats& each : a.v) {
    for (int lane = 0; lane < kNativeWidth; ++lane) each[lane] = __builtin_sqrtf(each[lane]);
  }
  return a;
}
#endif

#if defined(UQ_ISA_avx512) || defined(UQ_ISA_avx2)
// Refining an estimate is faster than the divider. rsqrt takes a second-order step, to be exact at 1.
UQ_INLINE Lanes rcp(Lanes a) {
  const Lanes r = rcp_estimate(a);
  return r + r * (1.0f - a * r);
}
UQ_INLINE Lanes rsqrt(Lanes a) {
  const Lanes r = rsqrt_estimate(a), e = 1.0f - a * r * r;
  return r + r * e * (0.5f + 0.375f * e);
}
#else
UQ_INLINE Lanes rcp(Lanes a) UQ_EACH(Lanes, 1.0f / a.v[i])
UQ_INLINE Lanes rsqrt(Lanes a) { return rcp(sqrt(a)); }
#endif

UQ_INLINE Lanes low_bits_as_exponent(Lanes a) UQ_EACH(Lanes, Floats(Words(a.v[i]) << 23))

// 2^x for x <= 128, within 2e-7 of its size. It is exactly 0 below -126.5, and infinite above 127.5.
UQ_INLINE Lanes pow2(Lanes x) {
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits, here with the exponent's bias.
  constexpr float kRound = 12582912.0f + 127.0f;
  x = max(x, -127.0f);
  const Lanes rounded = x + kRound;
  const Lanes f = x - (rounded - kRound);
  return low_bits_as_exponent(rounded) * (1.0f + f * fits::exp2_slope(f));
}

UQ_INLINE Lanes nearest_exponent(Lanes a) UQ_EACH(Lanes, Floats((Ints(a.v[i]) - 0x3f3504f3) & ~0x7fffff))
UQ_INLINE Lanes bits_minus(Lanes a, Lanes b) UQ_EACH(Lanes, Floats(Ints(a.v[i]) - Ints(b.v[i])))
UQ_INLINE Lanes bits_as_number(Lanes a) UQ_EACH(Lanes, __builtin_convertvector(Ints(a.v[i]), Floats))

// The natural logarithm of a positive, normal x = 2^n (1 + m), where 1 + m is within a factor sqrt(2) of 1.
UQ_INLINE Lanes log(Lanes x) {
  const Lanes n = nearest_exponent(x), m = bits_minus(x, n) - 1.0f;
  return bits_as_number(n) * (0.693147181f / (1 << 23)) + m * fits::log_slope(m);
}

UQ_INLINE float largest(Lanes a) {
  for (int i = 1; i < kVectors; ++i) a.v[0] = a.v[i] > a.v[0] ? a.v[i] : a.v[0];
  float top = a.v[0][0];
  for (int lane = 1; lane < kNativeWidth; ++lane) top = a.v[0][lane] > top ? a.v[0][lane] : top;
  return top;
}

// Adds halves until one lane is left. Written a lane at a time, GCC would not do that in vectors.
UQ_INLINE float sum(Lanes a) {
  using Four = float __attribute__((vector_size(16)));
  for (int i = 1; i < kVectors; ++i) a.v[0] += a.v[i];
  Four parts[kNativeWidth / 4];
  __builtin_memcpy(parts, &a.v[0], sizeof parts);
  _Pragma("GCC unroll 2") for (int half = kNativeWidth / 8; half > 0; half /= 2) {
    _Pragma("GCC unroll 2") for (int i = 0; i < half; ++i) parts[i] += parts[i + half];
  }
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

}  // namespace uq::UQ_ISA
