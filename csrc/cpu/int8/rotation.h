// Rotates a block along its depth before it is rounded. Both operands take the same rotation, so their
// product stays as it was.
//
// An outlier would set its block's step, and leave the other values with few bits or none. After random signs
// and a Walsh-Hadamard transform, all values of a block are of about one size.
#pragma once

#include "dot.h"

namespace uq::UQ_ISA {

using Gathered = Floats[kBlock][kAcross];

struct PerPlace {
  float signs[kBlock], stretches[kBlock];
};

// A lone outlier turns into values that are all of exactly one size, and would all be rounded the same way.
// So each place is stretched by a few percent on the left, and shrunk by as much on the right.
template <bool kIsLeft>
constexpr PerPlace kPerPlace = [] {
  PerPlace places{};
  uint32_t state = 1;
  for (int k = 0; k < kBlock; ++k) {
    state = state * 1664525u + 1013904223u;
    places.signs[k] = state >> 31 ? -1 : 1;
    const float stretch = 0.96f + 0.08f * (state >> 15 & 0xffff) / 0x10000;
    places.stretches[k] = kIsLeft ? stretch : 1 / stretch;
  }
  return places;
}();

// The transform of each kCount values that lie `gap` apart. Value k is multiplied by before(k) and after(k).
template <int kCount, class Before, class After>
UQ_INLINE void butterflies(Gathered& x, int64_t depth, int64_t gap, Before before, After after) {
  for (int64_t start = 0; start < depth; start += kCount * gap) {
    for (int64_t k = start; k < start + gap; ++k) {
      UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
        Floats y[kCount];
        UQ_UNROLLED(int i = 0; i < kCount; ++i) y[i] = x[k + i * gap][v] * before(k + i * gap);
        UQ_UNROLLED(int level = 0; level < __builtin_ctz(kCount); ++level) {
          UQ_UNROLLED(int i = 0; i < kCount; ++i) {
            const int partner = i ^ (1 << level);
            if (partner < i) continue;
            const Floats first = y[i], second = y[partner];
            y[i] = first + second;
            y[partner] = first - second;
          }
        }
        UQ_UNROLLED(int i = 0; i < kCount; ++i) x[k + i * gap][v] = y[i] * after(k + i * gap);
      }
    }
  }
}

// Multiplies the first `depth` values by their `factors`, and rotates them with their padding. A short block
// is rotated in groups, of the largest power of two that divides it.
template <bool kIsLeft>
UQ_INLINE void rotate(Gathered& x, const float* factors, int64_t depth) {
  static_assert(kBlock <= 8 * kRun);
  const int64_t padded = padded_depth(depth), group = padded & -padded;
  const float norm = 1 / __builtin_sqrtf(group);
  float signed_factors[kBlock] = {};
  for (int64_t k = 0; k < depth; ++k) signed_factors[k] = factors[k] * norm * kPerPlace<kIsLeft>.signs[k];

  const auto one = [](int64_t) UQ_BODY { return 1.0f; };
  const auto stretch = [](int64_t k) UQ_BODY { return kPerPlace<kIsLeft>.stretches[k]; };
  butterflies<kRun>(x, padded, 1, [&](int64_t k) UQ_BODY { return signed_factors[k]; }, one);
  if (group == kRun) butterflies<1>(x, padded, kRun, one, stretch);
  if (group == 2 * kRun) butterflies<2>(x, padded, kRun, one, stretch);
  if (group == 4 * kRun) butterflies<4>(x, padded, kRun, one, stretch);
  if constexpr (kBlock == 8 * kRun) {
    if (group == 8 * kRun) butterflies<8>(x, padded, kRun, one, stretch);
  }
}

}  // namespace uq::UQ_ISA
