// The float32 product that the kernels share.
//
// The right operand is a panel of kWidth columns, which `panels.h` packs. The left is broadcast an element at
// a time, so it is read where it lies, with any strides. The epilogue takes the sums from registers.
#pragma once

#include "loops.h"

namespace uq::UQ_ISA {

// kPanelRows x kVectors sums stay in registers beside their operands. Eight rows also divide the usual
// numbers of channels.
constexpr int kPanelRows = kNativeWidth == 16 ? 8 : 6;

static_assert(kWidth <= kWidestPanel);

struct Strided {
  const float* data;
  int64_t row_stride, depth_stride;
};

// Rows of floats, one for each step of the depth.
struct Panel {
  const float* data;
  int64_t stride = kWidth;
};

// left[rows, depth] right[depth, columns]. With a depth of 0, neither is read.
struct Product {
  Strided left;
  Panel right;
  int64_t depth;
};

template <int kRows, int kCount = kVectors>
struct Tile {
  Floats sums[kRows][kCount] = {};

  // Adds the product's rows from `top` on. If fewer than kRows are left, the last one repeats.
  UQ_INLINE void add(Product p, int64_t top = 0, int64_t rows = kRows) {
    if (p.depth == 0) return;
    const float* from[kRows];
    UQ_UNROLLED(int r = 0; r < kRows; ++r)
    from[r] = p.left.data + smaller(top + r, rows - 1) * p.left.row_stride;
    _Pragma("GCC unroll 2") for (int64_t k = 0; k < p.depth; ++k) {
      Floats right[kCount];
      UQ_UNROLLED(int v = 0; v < kCount; ++v) right[v] = read<Floats>(p.right.data, k * p.right.stride, v);
      UQ_UNROLLED(int r = 0; r < kRows; ++r) {
        UQ_UNROLLED(int v = 0; v < kCount; ++v) sums[r][v] += from[r][k * p.left.depth_stride] * right[v];
      }
    }
  }
};

// Calls epilogue(row, its kWidth sums) for each row of first + second.
template <class Epilogue>
UQ_INLINE void multiply(int64_t rows, Product first, Product second, Epilogue epilogue) {
  int64_t top = 0;
  const auto step = [&](auto tile) UQ_BODY {
    constexpr int kRows = sizeof tile.sums / sizeof tile.sums[0];
    tile.add(first, top, rows), tile.add(second, top, rows);
    UQ_UNROLLED(int r = 0; r < kRows; ++r) {
      Lanes x;
      UQ_UNROLLED(int v = 0; v < kVectors; ++v) x.v[v] = tile.sums[r][v];
      if (top + r < rows) epilogue(top + r, x);
    }
    top += kRows;
  };
  while (rows - top > 4) step(Tile<kPanelRows>{});
  while (top < rows) step(Tile<2>{});
}

}  // namespace uq::UQ_ISA
