// Sums across the width of matrices, from which both products balance their operands.
//
// A term a_k b_k is the same with a_k / c and c b_k, but its rounding is not: a factor that is small beside
// its neighbours would be lost, however large its partner. So each k gets a c from the sizes of its rows. A
// size is an absolute sum. With the maximum, one outlier would shrink the rest of the row to zeros.
#pragma once

#include "gather.h"
#include "noise.h"

namespace uq::UQ_ISA {

// Nothing is divided by a smaller size.
constexpr float kTinySize = 0x1p-100f;

// Fills `sizes` if it is given, and with kSquares the `squares` as `square_sums` does. Both are [batch,
// depth].
template <bool kSquares>
void sum_across(Matrices source, float* sizes, const float* weights, int64_t examples, float* squares,
                int threads) {
  constexpr int64_t kLongestRun = 512;
  const int64_t depth = source.depth, width = source.width;
  const int64_t depth_stride = source.depth_stride, width_stride = source.width_stride;
  const int64_t step = width_stride == 1 ? 16 : kLongestRun, runs = ceil_div(depth, step);
  for_each_range(source.batch * runs, 1, threads, [=](int64_t job, int64_t, int64_t) {
    const int64_t b = job / runs, first = job % runs * step, count = smaller(step, depth - first);
    const float* own = kSquares ? weights + b % examples * width : nullptr;
    Floats of_sizes[kLongestRun / kNativeWidth], of_squares[kLongestRun / kNativeWidth];
    for (int64_t v = 0; v * kNativeWidth < count; ++v) of_sizes[v] = of_squares[v] = Floats{};
    with_dtype(offset(source.values, b * source.batch_stride + first * depth_stride), [&](Array a) UQ_BODY {
      for (int64_t k = 0; width_stride == 1 && k < count; ++k) {
        Lanes size = 0.0f, square = 0.0f;
        for_each_vector(0, width, [&](auto at) UQ_BODY {
          const Lanes x = at.load(Array{offset(a, k * depth_stride).data, a.type});
          size = size + abs(x);
          if constexpr (kSquares) square = square + x * at.load(floats(own)) * x;
        });
        of_sizes[k / kNativeWidth][k % kNativeWidth] = sum(size);
        if constexpr (kSquares) of_squares[k / kNativeWidth][k % kNativeWidth] = sum(square);
      }
      for (int64_t c = 0; width_stride != 1 && c < width; ++c) {
        for (int64_t k = 0; k < count; k += kNativeWidth) {
          const Floats x = load_up_to(a, c * width_stride + k, count - k);
          of_sizes[k / kNativeWidth] += size_of(x);
          if constexpr (kSquares) of_squares[k / kNativeWidth] += x * own[c] * x;
        }
      }
    });
    if (sizes) __builtin_memcpy(sizes + b * depth + first, of_sizes, count * sizeof(float));
    if constexpr (kSquares) __builtin_memcpy(squares + b * depth + first, of_squares, count * sizeof(float));
  });
}

inline void absolute_sums(Matrices source, float* sizes, int threads) {
  sum_across<false>(source, sizes, nullptr, 1, nullptr, threads);
}

inline void square_sums(Matrices source, Array weights, int64_t examples, Array sums, int threads) {
  sum_across<true>(source, nullptr, as_floats(weights), examples, as_floats(sums), threads);
}

}  // namespace uq::UQ_ISA
