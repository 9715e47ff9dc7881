// Loads and stores of Lanes, from any of the three dtypes, and for the last, partial vector of a run.
//
// The dtype is a branch, not a template argument: it always predicts, and a long formula is compiled once.
#pragma once

#include "lanes.h"
#include "operands.h"

namespace uq::UQ_ISA {

using Shorts = uint16_t __attribute__((vector_size(2 * kNativeWidth)));

#if defined(UQ_ISA_avx512)
UQ_INLINE Words widen(Shorts x) { return Words(_mm512_cvtepu16_epi32(__m256i(x))); }
UQ_INLINE Shorts narrow(Words x) { return Shorts(_mm512_cvtepi32_epi16(__m512i(x))); }
UQ_INLINE Floats from_float16(Shorts x) { return _mm512_cvtph_ps(__m256i(x)); }
UQ_INLINE Shorts to_float16(Floats x) { return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#elif defined(UQ_ISA_avx2)
UQ_INLINE Words widen(Shorts x) { return Words(_mm256_cvtepu16_epi32(__m128i(x))); }
UQ_INLINE Shorts narrow(Words x) {
  return Shorts(
      _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
}
UQ_INLINE Floats from_float16(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
UQ_INLINE Shorts to_float16(Floats x) { return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT)); }
#else
UQ_INLINE Words widen(Shorts x) { return __builtin_convertvector(x, Words); }
UQ_INLINE Shorts narrow(Words x) { return __builtin_convertvector(x, Shorts); }
#if defined(UQ_ISA_neon)
UQ_INLINE Floats from_float16(Shorts x) { return vcvt_f32_f16(vreinterpret_f16_u16(x)); }
UQ_INLINE Shorts to_float16(Floats x) { return vreinterpret_u16_f16(vcvt_f16_f32(x)); }
#else
// A float16 denormal counts units of 2^-24, as the low bits of a float32 near 0.5 do.
constexpr uint32_t kHalfBits = 0x3f000000, kRebias = (127 - 15) << 23;

UQ_INLINE Floats from_float16(Shorts x) {
  const Words bits = widen(x), size = bits & 0x7fff;
  const Words normal = (size << 13) + (size >= 0x7c00 ? 2 * kRebias - Words{} : kRebias - Words{});
  const Words denormal = Words(Floats(size | kHalfBits) - 0.5f);
  return Floats((size < 0x400 ? denormal : normal) | (bits & 0x8000) << 16);
}

UQ_INLINE Shorts to_float16(Floats x) {
  const Words size = Words(x) & 0x7fffffff;
  const Words normal = (size - kRebias + 0xfff + (size >> 13 & 1)) >> 13;
  const Words denormal = Words(Floats(size) + 0.5f) - kHalfBits;
  Words bits = size < kRebias + (1 << 23) ? denormal : normal;
  bits = bits > 0x7c00 ? 0x7c00 - Words{} : bits;
  return narrow((x == x ? bits : 0x7e00 - Words{}) | (Words(x) >> 16 & 0x8000));
}
#endif
#endif

UQ_INLINE Floats from_bfloat16(Shorts x) { return Floats(widen(x) << 16); }

UQ_INLINE Shorts to_bfloat16(Floats x) {
  const Words rounded = (Words(x) + 0x7fff + (Words(x) >> 16 & 1)) >> 16;
  return narrow(x == x ? rounded : 0x7fc0 - Words{});
}

UQ_INLINE int64_t element_size(Array a) { return a.type == DType::kFloat32 ? 4 : 2; }

// Memory that is known to be float32, so that its loads and stores do not branch.
UQ_INLINE Array floats(const void* data) { return {const_cast<void*>(data), DType::kFloat32}; }

UQ_INLINE float* as_floats(Array a) { return static_cast<float*>(a.data); }

UQ_INLINE Array offset(Array a, int64_t elements) {
  return {a.data ? static_cast<char*>(a.data) + elements * element_size(a) : nullptr, a.type};
}

template <class Vector>
UQ_INLINE Vector read(const void* data, int64_t element, int vector) {
  Vector x;
  __builtin_memcpy(&x, static_cast<const char*>(data) + element * sizeof x[0] + vector * sizeof x, sizeof x);
  return x;
}

template <class Vector>
UQ_INLINE void write(void* data, int64_t element, int vector, Vector x) {
  __builtin_memcpy(static_cast<char*>(data) + element * sizeof x[0] + vector * sizeof x, &x, sizeof x);
}

// kWidth elements, from `index` on.
struct Whole {
  int64_t index;

  UQ_INLINE Lanes load(Array a) const {
    if (__builtin_expect(a.type == DType::kFloat32, 1)) UQ_EACH(Lanes, read<Floats>(a.data, index, i))
    if (a.type == DType::kBFloat16) UQ_EACH(Lanes, from_bfloat16(read<Shorts>(a.data, index, i)))
    UQ_EACH(Lanes, from_float16(read<Shorts>(a.data, index, i)))
  }

  UQ_INLINE void store(Array a, Lanes x) const {
    if (__builtin_expect(a.type == DType::kFloat32, 1)) {
      for (int i = 0; i < kVectors; ++i) write(a.data, index, i, x.v[i]);
    } else if (a.type == DType::kBFloat16) {
      for (int i = 0; i < kVectors; ++i) write(a.data, index, i, to_bfloat16(x.v[i]));
    } else {
      for (int i = 0; i < kVectors; ++i) write(a.data, index, i, to_float16(x.v[i]));
    }
  }

  UQ_INLINE Lanes inside(Lanes x, float = 0) const { return x; }
};

// A Whole where every array is float32. Loops that do little else are compiled for it too.
struct Plain : Whole {
  UQ_INLINE Lanes load(Array a) const { return Whole::load({a.data, DType::kFloat32}); }
  UQ_INLINE void store(Array a, Lanes x) const { Whole::store({a.data, DType::kFloat32}, x); }
};

template <class... Arrays>
UQ_INLINE bool all_float32(Arrays... arrays) {
  return ((arrays.type == DType::kFloat32) && ...);
}

// Prefetches a vector for a later pass, while the present one leaves the memory bus idle.
UQ_INLINE void prefetch(Array a, int64_t index) {
  for (int lane = 0; lane < kWidth; lane += 16)
    __builtin_prefetch(static_cast<char*>(a.data) + (index + lane) * element_size(a), 0, 2);
}

// Fewer elements than kWidth. The lanes past the end load as zero, and `inside` replaces them.
struct Partial {
  int64_t index, count;

#if defined(UQ_ISA_avx512)
  UQ_INLINE __mmask16 mask(int vector) const { return ((1u << count) - 1) >> kNativeWidth * vector; }
  UQ_INLINE float* address(Array a, int vector) const {
    return static_cast<float*>(a.data) + index + kNativeWidth * vector;
  }
#endif

  __attribute__((noinline)) Lanes load(Array a) const {
#if defined(UQ_ISA_avx512)
    if (all_float32(a)) UQ_EACH(Lanes, _mm512_maskz_loadu_ps(mask(i), address(a, i)))
#endif
    float padded[kWidth] = {};
    __builtin_memcpy(padded, offset(a, index).data, count * element_size(a));
    return Whole{0}.load({padded, a.type});
  }

  __attribute__((noinline)) void store(Array a, Lanes x) const {
#if defined(UQ_ISA_avx512)
    if (all_float32(a)) {
      for (int i = 0; i < kVectors; ++i) _mm512_mask_storeu_ps(address(a, i), mask(i), x.v[i]);
      return;
    }
#endif
    float padded[kWidth];
    Whole{0}.store({padded, a.type}, x);
    __builtin_memcpy(offset(a, index).data, padded, count * element_size(a));
  }

  UQ_INLINE Lanes inside(Lanes x, float outside = 0) const {
    Lanes position;
    for (int lane = 0; lane < kWidth; ++lane) position.v[lane / kNativeWidth][lane % kNativeWidth] = lane;
    return select(position < float(count), x, outside);
  }
};

// Scratch memory has room for a whole vector past its end.
UQ_INLINE Lanes load(const float* scratch) UQ_EACH(Lanes, read<Floats>(scratch, 0, i))
UQ_INLINE void store(float* scratch, Lanes x) { Whole{0}.store({scratch, DType::kFloat32}, x); }

template <class At>
UQ_INLINE Lanes load_or(At at, Array a, float absent) {
  return a.data ? at.load(a) : Lanes(absent);
}

// Adds to float32 sums, if they are wanted.
template <class At>
UQ_INLINE void add_to(At at, Array sums, Lanes x) {
  if (sums.data) at.store({sums.data, DType::kFloat32}, at.load({sums.data, DType::kFloat32}) + x);
}

}  // namespace uq::UQ_ISA
