// Multiply-adds that touch no memory: the least time in which one core can make so many. Built with -march=native.
#include <immintrin.h>

#include <cstdint>

#if defined(__AVX512BW__)
#define ON_VECTORS(name) _mm512_##name
using Floats = __m512;
using Ints = __m512i;
#else
#define ON_VECTORS(name) _mm256_##name
using Floats = __m256;
using Ints = __m256i;
#endif

// Enough independent sums to hide the latency of two units.
constexpr int kSums = 12;

template <class Vector, class Step>
void repeat(int64_t steps, Step step) {
  Vector sums[kSums] = {}, x = {};
  for (int64_t i = 0; i < steps; i += kSums) {
#pragma GCC unroll kSums
    for (Vector& sum : sums) {
      asm volatile("" : "+v"(x));  // The compiler must not know a value, or drop a step.
      sum = step(sum, x);
      asm volatile("" : "+v"(sum));
    }
  }
}

extern "C" void of_floats(int64_t count) {
  repeat<Floats>(count / (sizeof(Floats) / 4),
                 [](Floats sum, Floats x) { return ON_VECTORS(fmadd_ps)(x, x, sum); });
}

extern "C" void of_bytes(int64_t count) {
  repeat<Ints>(count / sizeof(Ints), [](Ints sum, Ints x) {
#if defined(__AVX512VNNI__)
    return _mm512_dpbusd_epi32(sum, x, x);
#else
    return ON_VECTORS(add_epi16)(sum, ON_VECTORS(maddubs_epi16)(x, x));
#endif
  });
}
