// Small linear algebra on a few rows at once. Each row has a lane of its own, in double precision.
#pragma once

#include "../loops.h"

namespace uq::UQ_ISA {

constexpr int kGroupRows = kNativeWidth / 2;
using Doubles = double __attribute__((vector_size(8 * kGroupRows)));
using Flags = decltype(Doubles{} < Doubles{});

UQ_INLINE Doubles doubles(double x) { return x - Doubles{}; }
// It keeps a NaN in its first argument.
UQ_INLINE Doubles at_least(Doubles x, Doubles least) { return x < least ? least : x; }
UQ_INLINE Doubles magnitude(Doubles x) { return x < 0.0 ? -x : x; }

UQ_INLINE Doubles square_root(Doubles x) {
  for (int lane = 0; lane < kGroupRows; ++lane) x[lane] = __builtin_sqrt(x[lane]);
  return x;
}

UQ_INLINE bool any(Flags flags) {
  int64_t found = 0;
  for (int lane = 0; lane < kGroupRows; ++lane) found |= flags[lane];
  return found;
}

UQ_INLINE Doubles dot(const Doubles* a, const Doubles* b, int64_t size) {
  Doubles total = {};
  for (int64_t i = 0; i < size; ++i) total += a[i] * b[i];
  return total;
}

// Up to kGroupRows rows of float32 matrices with `width` columns. The spare lanes repeat the last row.
struct RowGroup {
  int64_t first, count;

  UQ_INLINE Doubles load(Array matrix, int64_t width, int64_t column) const {
    const float* from = as_floats(matrix) + first * width + column;
    Doubles x;
    UQ_UNROLLED(int lane = 0; lane < kGroupRows; ++lane) x[lane] = from[smaller(lane, count - 1) * width];
    return x;
  }

  UQ_INLINE void store(Array matrix, int64_t width, int64_t column, Doubles x) const {
    float* to = as_floats(matrix) + first * width + column;
    UQ_UNROLLED(int lane = 0; lane < kGroupRows; ++lane) to[smaller(lane, count - 1) * width] = x[lane];
  }
};

}  // namespace uq::UQ_ISA
