// A weight's variances in bfloat16, which has float32's range, in the order in which `covariance` reads them.
//
// A tile is kStrip x kStrip, and the tiles of a piece are consecutive. Each word holds two variances that lie
// a vector apart, so a shift and a mask turn one load into two vectors of floats.
#pragma once

#include "gather.h"

namespace uq::UQ_ISA {

struct VarianceTile {
  Words pairs[kStrip][kAcross / 2];

  UQ_INLINE Floats at(int64_t row, int v) const {
    return Floats(v % 2 ? pairs[row][v / 2] & 0xffff0000 : pairs[row][v / 2] << 16);
  }
};

// The number of the tile that begins at [row, column].
inline int64_t tile_number(const Matrices& matrix, int64_t row, int64_t column) {
  constexpr int64_t kSide = kInt8Piece / kStrip;
  const int64_t down = ceil_div(matrix.depth, kStrip), across = ceil_div(matrix.width, kStrip);
  const int64_t top = row / kInt8Piece * kSide, first = column / kInt8Piece * kSide;
  const int64_t piece = top * across + first * smaller(kSide, down - top);
  return piece + (row / kStrip - top) * smaller(kSide, across - first) + column / kStrip - first;
}

__attribute__((noinline)) inline void round_tile(const Matrices& matrix, int64_t row, int64_t column,
                                                 VarianceTile& tile) {
  const auto rounded = [](Floats x) UQ_BODY {
    // No finite variance may round to infinity.
    const Floats largest = 0x1.fep127f + Floats{};
    return widen(to_bfloat16((x > largest) & (x < __builtin_inff()) ? largest : x));
  };
  const int64_t height = smaller(kStrip, matrix.depth - row);
  Gathered x;
  gather(Window(matrix, 0, row, column, height), x);
  for (int64_t r = 0; r < height; ++r) {
    UQ_UNROLLED(int v = 0; v < kAcross; v += 2)
    tile.pairs[r][v / 2] = rounded(x[r][v]) | rounded(x[r][v + 1]) << 16;
  }
}

inline void pack_variances(Matrices matrix, uintptr_t tiles, int threads) {
  for_each_range(matrix.depth, kStrip, threads, [=](int64_t, int64_t row, int64_t) {
    for (int64_t column = 0; column < matrix.width; column += kStrip) {
      round_tile(matrix, row, column,
                 reinterpret_cast<VarianceTile*>(tiles)[tile_number(matrix, row, column)]);
    }
  });
}

}  // namespace uq::UQ_ISA
