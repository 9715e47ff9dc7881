// Rotates a block along its depth before it is rounded. Both operands take the same rotation, so their
// product stays as it was.
//
// An outlier would set its block's step, and leave the other values with few bits or none. After random signs
// and a Walsh-Hadamard transform, all values of a block are of about one size.
#pragma once

#include "gather.h"
#include "noise.h"

namespace uq::UQ_ISA {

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

template <int kCount>
UQ_INLINE void walsh_hadamard(Floats* y) {
  UQ_UNROLLED(int level = 0; level < __builtin_ctz(kCount); ++level) {
    UQ_UNROLLED(int i = 0; i < kCount; ++i) {
      const int partner = i ^ (1 << level);
      if (partner < i) continue;
      const Floats first = y[i], second = y[partner];
      y[i] = first + second;
      y[partner] = first - second;
    }
  }
}

// A short block is rotated in groups, of the largest power of two that divides it with its padding.
constexpr int64_t group_of(int64_t depth) { return padded_depth(depth) & -padded_depth(depth); }

// What all strips of one block share, with zeros beyond its depth.
struct BlockFactors {
  float of_values[kBlock] = {}, of_squares[kBlock] = {};

  // Without `weights`, the squares are summed as they are.
  BlockFactors(const float* factors, const float* weights, int64_t depth) {
    const float norm = 1 / __builtin_sqrtf(group_of(depth));
    for (int64_t k = 0; k < depth; ++k) of_values[k] = factors[k] * norm * kPerPlace<true>.signs[k];
    for (int64_t k = 0; k < depth; ++k) of_squares[k] = weights ? weights[k] : 1;
  }
};

// The first half of the rotation, which takes each run from memory through registers. If `squares` is given,
// it gains the weighted squares of each column's values.
__attribute__((noinline)) inline void mix_within_runs(const Window& from, const BlockFactors& factors,
                                                      Floats* squares, Gathered& x) {
  for (int64_t k = 0; k < from.depth; k += kPatch) {
    _Pragma("GCC unroll 1") for (int v = 0; v < kAcross; ++v) {
      Floats y[kPatch];
      load_patch(from, k, v, y);
      if (squares) {
        Floats sums[4] = {};
        UQ_UNROLLED(int i = 0; i < kPatch; ++i) sums[i % 4] += y[i] * factors.of_squares[k + i] * y[i];
        squares[v] += (sums[0] + sums[1]) + (sums[2] + sums[3]);
      }
      UQ_UNROLLED(int i = 0; i < kPatch; ++i) y[i] *= factors.of_values[k + i];
      UQ_UNROLLED(int i = 0; i < kPatch; i += kRun) walsh_hadamard<kRun>(y + i);
      UQ_UNROLLED(int i = 0; i < kPatch; ++i) x[k + i][v] = y[i];
    }
  }
}

// The second half, for groups of kCount runs. It raises `tops` to the bits of each column's largest size. As
// integers, absolute values keep their order, and NaN is the largest.
template <int kCount>
UQ_INLINE void mix_runs(Gathered& x, int64_t depth, const float* stretches, Ints (&tops)[kAcross]) {
  for (int64_t start = 0; start < depth; start += kCount * kRun) {
    _Pragma("GCC unroll 1") for (int64_t k = start; k < start + kRun; ++k) {
      UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
        Floats y[kCount];
        UQ_UNROLLED(int i = 0; i < kCount; ++i) y[i] = x[k + i * kRun][v];
        walsh_hadamard<kCount>(y);
        UQ_UNROLLED(int i = 0; i < kCount; ++i) {
          const Ints size = Ints(size_of(x[k + i * kRun][v] = y[i] * stretches[k + i * kRun]));
          tops[v] = size > tops[v] ? size : tops[v];
        }
      }
    }
  }
}

UQ_INLINE void mix_between_runs(Gathered& x, int64_t depth, const float* stretches, Ints (&tops)[kAcross]) {
  static_assert(kBlock <= 8 * kRun);
  const int64_t group = group_of(depth);
  if (group == kRun) mix_runs<1>(x, depth, stretches, tops);
  if (group == 2 * kRun) mix_runs<2>(x, depth, stretches, tops);
  if (group == 4 * kRun) mix_runs<4>(x, depth, stretches, tops);
  if constexpr (kBlock == 8 * kRun) {
    if (group == 8 * kRun) mix_runs<8>(x, depth, stretches, tops);
  }
}

}  // namespace uq::UQ_ISA
