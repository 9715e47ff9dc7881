// Products and copies of small float32 matrices, which are read where they lie and never past their ends.
#pragma once

#include "../microkernel.h"
#include "../panels.h"

namespace uq::UQ_ISA {

constexpr int64_t whole_panels(int64_t size) { return ceil_div(size, kWidth) * kWidth; }

UQ_INLINE Floats read_up_to(const float* from, int64_t count) { return load_up_to(floats(from), 0, count); }

UQ_INLINE void write_up_to(float* to, int64_t count, Floats x) {
  if (count >= kNativeWidth) return write(to, 0, 0, x);
#if defined(UQ_ISA_avx512)
  _mm512_mask_storeu_ps(to, (1 << count) - 1, x);
#else
  for (int lane = 0; lane < count; ++lane) to[lane] = x[lane];
#endif
}

UQ_INLINE float sum_of_lanes(Floats x) {
  Lanes all = 0.0f;
  all.v[0] = x;
  return sum(all);
}

// Calls body(index, count) for each native vector of a run. Only the last may have a smaller count.
template <class Body>
UQ_INLINE void along(int64_t size, Body body) {
  int64_t i = 0;
  for (; i + kNativeWidth <= size; i += kNativeWidth) body(i, kNativeWidth);
  if (i < size) body(i, size - i);
}

UQ_INLINE void clear(float* to, int64_t size) { __builtin_memset(to, 0, size * sizeof(float)); }

UQ_INLINE void copy(const float* from, int64_t size, float* to) {
  __builtin_memcpy(to, from, size * sizeof(float));
}

// to[columns, rows] = from[rows, columns]^T
__attribute__((noinline)) inline void transpose_into(Panel from, int64_t rows, int64_t columns, float* to,
                                                     int64_t stride) {
  for (int64_t r = 0; r < rows; r += kNativeWidth) {
    for (int64_t c = 0; c < columns; c += kNativeWidth) {
      Floats x[kNativeWidth];
      UQ_UNROLLED(int i = 0; i < kNativeWidth; ++i) {
        x[i] = read_up_to(from.data + smaller(r + i, rows - 1) * from.stride + c, columns - c);
      }
      transpose(x);
      UQ_UNROLLED(int i = 0; i < kNativeWidth; ++i) {
        if (c + i < columns) write_up_to(to + (c + i) * stride + r, rows - r, x[i]);
      }
    }
  }
}

// The span of rows outside which all `count` matrices, `stride` floats apart, are zero. Padding has no
// gradient, nor have the tokens that a classifier's last block does not read.
inline Tokens live_rows(const float* x, int64_t count, int64_t stride, int64_t rows, int64_t columns) {
  const auto is_live = [=](int64_t r) {
    for (int64_t n = 0; n < count; ++n) {
      const float* row = x + n * stride + r * columns;
      if (row[0] != 0) return true;
      Floats sizes = {};
      along(columns, [&](int64_t i, int64_t some)
                         UQ_BODY { sizes += Floats(Ints(read_up_to(row + i, some)) & 0x7fffffff); });
      if (sum_of_lanes(sizes) != 0) return true;  // So is a NaN.
    }
    return false;
  };
  Tokens live{0, rows};
  while (live.start < live.stop && !is_live(live.start)) ++live.start;
  while (live.start < live.stop && !is_live(live.stop - 1)) --live.stop;
  return live;
}

// Calls epilogue(row in its tile, row, column, count, sums) for each native vector of a product.
template <class Epilogue>
UQ_INLINE void for_each_sum(int64_t rows, int64_t columns, Product p, Epilogue epilogue) {
  int64_t column = 0;
  for (; column + kWidth <= columns; column += kWidth) {
    int64_t top = 0;
    const auto step = [&](auto tile) UQ_BODY {
      constexpr int kRows = sizeof tile.sums / sizeof tile.sums[0];
      tile.add({p.left, {p.right.data + column, p.right.stride}, p.depth}, top, rows);
      UQ_UNROLLED(int r = 0; r < kRows; ++r) {
        UQ_UNROLLED(int v = 0; v < kVectors; ++v) {
          if (top + r < rows) epilogue(r, top + r, column + v * kNativeWidth, kNativeWidth, tile.sums[r][v]);
        }
      }
      top += kRows;
    };
    while (rows - top > 4) step(Tile<kPanelRows>{});
    while (top < rows) step(Tile<2>{});
  }
  // The last columns go one vector at a time, which may be a partial one.
  along(columns - column, [&](int64_t c, int64_t count) UQ_BODY {
    for (int64_t top = 0; top < rows; top += kPanelRows) {
      Floats sums[kPanelRows] = {};
      const float* left[kPanelRows];
      UQ_UNROLLED(int r = 0; r < kPanelRows; ++r) {
        left[r] = p.left.data + smaller(top + r, rows - 1) * p.left.row_stride;
      }
      for (int64_t k = 0; k < p.depth; ++k) {
        const Floats right = read_up_to(p.right.data + k * p.right.stride + column + c, count);
        UQ_UNROLLED(int r = 0; r < kPanelRows; ++r) sums[r] += left[r][k * p.left.depth_stride] * right;
      }
      UQ_UNROLLED(int r = 0; r < kPanelRows; ++r) {
        if (top + r < rows) epilogue(r, top + r, column + c, count, sums[r]);
      }
    }
  });
}

// out = the product, or with `adds`, out += the product.
__attribute__((noinline)) inline void multiply_into(int64_t rows, int64_t columns, Product p, float* out,
                                                    int64_t stride, bool adds = false) {
  for_each_sum(rows, columns, p, [=](int, int64_t row, int64_t column, int64_t count, Floats x) UQ_BODY {
    float* to = out + row * stride + column;
    write_up_to(to, count, adds ? x + read_up_to(to, count) : x);
  });
}

// The sum of weights[rows, columns] times the product's squares, which never leave the registers.
__attribute__((noinline)) inline float weighted_squares(int64_t rows, int64_t columns, Product p,
                                                        const float* weights) {
  Floats totals[4] = {};
  for_each_sum(rows, columns, p, [&](int r, int64_t row, int64_t column, int64_t count, Floats x) UQ_BODY {
    totals[r % 4] += read_up_to(weights + row * columns + column, count) * x * x;
  });
  return sum_of_lanes((totals[0] + totals[1]) + (totals[2] + totals[3]));
}

// covariance[k, l] += sum of weights x_k x_l, for l <= k, where x is [outputs, size].
__attribute__((noinline)) inline void add_weighted_products(const float* x, const float* weights,
                                                            int64_t outputs, int64_t size,
                                                            float* covariance) {
  const auto add = [&](int64_t k, int64_t l, auto block) UQ_BODY {
    constexpr int kCount = sizeof block.sums / sizeof block.sums[0];
    along(size, [&](int64_t i, int64_t count) UQ_BODY {
      const Floats left = read_up_to(weights + i, count) * read_up_to(x + k * size + i, count);
      UQ_UNROLLED(int j = 0; j < kCount; ++j) {
        block.sums[j][0] += left * read_up_to(x + smaller(l + j, k) * size + i, count);
      }
    });
    UQ_UNROLLED(int j = 0; j < kCount; ++j) {
      if (l + j <= k) covariance[k * outputs + l + j] += sum_of_lanes(block.sums[j][0]);
    }
  };
  for (int64_t k = 0; k < outputs; ++k) {
    int64_t l = 0;
    for (; l < k; l += 4) add(k, l, Tile<4, 1>{});
    if (l == k) add(k, l, Tile<1, 1>{});
  }
}

}  // namespace uq::UQ_ISA
