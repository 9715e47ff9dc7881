// Two sums over G_k = sum over tokens of g x^T, one example's gradient of a weight matrix for output k: the
// covariance sum S G_k G_l between a linearized model's outputs, and the Gauss-Newton diagonal sum G_k^2. G
// exists only as one tile per output, which is reduced while it is in cache.
#pragma once

#include "../microkernel.h"
#include "../panels.h"
#include "kernels.h"

namespace uq::UQ_ISA {

// kPairs x kPairs sums over pairs of outputs stay in registers beside their operands.
constexpr int kPairs = kNativeWidth == 16 ? 5 : 3;
static_assert(kTileRows % kPanelRows == 0 && kTileRows % kNativeWidth == 0);

// out[kPanelRows, kCount vectors] (+)= g[tokens, kPanelRows]^T x[tokens, kCount vectors].
template <int kCount>
UQ_INLINE void multiply_panels(Panel g, Panel x, int64_t tokens, float* out, bool first) {
  Tile<kPanelRows, kCount> tile;
  tile.add({{g.data, 1, g.stride}, x, tokens});
  UQ_UNROLLED(int r = 0; r < kPanelRows; ++r) {
    UQ_UNROLLED(int v = 0; v < kCount; ++v) {
      write(out, r * kTileColumns, v,
            first ? tile.sums[r][v] : tile.sums[r][v] + read<Floats>(out, r * kTileColumns, v));
    }
  }
}

// A tile of each of the `outputs`, with [height, length] in use.
struct Tiles {
  const float* data;
  int64_t outputs, height, length;
};

// covariance[k + i, l + j] += sum of S G_(k + i) G_(l + j) over one tile, for i and j below kSide. On the
// diagonal, where k is l, only for j <= i.
template <int kSide, bool kIsDiagonal>
UQ_INLINE void reduce_block(Tiles tiles, int64_t k, int64_t l, Array weight_var, int64_t stride,
                            float* covariance) {
  const int64_t outputs = tiles.outputs;
  const float *left[kSide], *right = tiles.data + l * kTileScratch[1];
  UQ_UNROLLED(int i = 0; i < kSide; ++i) left[i] = tiles.data + smaller(k + i, outputs - 1) * kTileScratch[1];
  Floats totals[kSide][kSide] = {};
  for (int64_t r = 0; r < tiles.height; ++r) {
    // If the sums are few, they start anew in each row, so that the rows' chains of additions overlap.
    Floats own[kSide][kSide] = {};
    auto& sums = kSide < 3 ? own : totals;
    for (int64_t c = 0; c < tiles.length; c += kNativeWidth) {
      const Floats s = load_up_to(weight_var, r * stride + c, tiles.length - c);
      Floats weighted[kSide];
      UQ_UNROLLED(int i = 0; i < kSide; ++i) weighted[i] = s * read<Floats>(left[i], r * kTileColumns + c, 0);
      UQ_UNROLLED(int j = 0; j < kSide; ++j) {
        const float* other = kIsDiagonal ? left[j] : right + j * kTileScratch[1];
        const Floats each = read<Floats>(other, r * kTileColumns + c, 0);
        UQ_UNROLLED(int i = kIsDiagonal ? j : 0; i < kSide; ++i) sums[i][j] += weighted[i] * each;
      }
    }
    UQ_UNROLLED(int n = 0; n < (kSide < 3 ? kSide * kSide : 0); ++n) {
      totals[n / kSide][n % kSide] += own[n / kSide][n % kSide];
    }
  }
  UQ_UNROLLED(int i = 0; i < kSide; ++i) {
    UQ_UNROLLED(int j = 0; j < (kIsDiagonal ? i + 1 : kSide); ++j) {
      if (k + i >= outputs) return;
      Lanes total = 0.0f;
      total.v[0] = totals[i][j];
      covariance[(l + j) * outputs + k + i] = covariance[(k + i) * outputs + l + j] += sum(total);
    }
  }
}

template <int kSide>
__attribute__((noinline)) void reduce_tiles(Tiles tiles, Array weight_var, int64_t stride,
                                            float* covariance) {
  for (int64_t k = 0; k < tiles.outputs; k += kSide) {
    for (int64_t l = 0; l < k; l += kSide) {
      reduce_block<kSide, false>(tiles, k, l, weight_var, stride, covariance);
    }
    reduce_block<kSide, true>(tiles, k, k, weight_var, stride, covariance);
  }
}

// squares += sum of G_k^2 over one tile.
UQ_INLINE void square_tiles(Tiles tiles, Array squares, int64_t stride) {
  for (int64_t r = 0; r < tiles.height; ++r) {
    for_each_vector(true, 0, tiles.length, [&](auto at) UQ_BODY {
      Lanes total = 0.0f;
      for (int64_t k = 0; k < tiles.outputs; ++k) {
        const Lanes each = load(tiles.data + k * kTileScratch[1] + r * kTileColumns + at.index);
        total = total + each * each;
      }
      add_to(at, offset(squares, r * stride), total);
    });
  }
}

// The weight is cut into pieces of kTileSpan x kTileColumns.
struct Factors : GradientFactors {
  int64_t across() const { return ceil_div(columns, kTileColumns); }
  int64_t pieces() const { return across() * ceil_div(rows, kTileSpan); }

  // Calls reduce(tiles, offset in the weight) for each tile of one example's piece.
  template <class Reduce>
  UQ_INLINE void for_each_tile(int64_t b, int64_t piece, Array scratch, int64_t worker, Reduce reduce) const {
    float* x = static_cast<float*>(scratch.data) + worker * (kTileScratch[0] + outputs * kTileScratch[1]);
    float *g = x + kTileTokens * kTileColumns, *tiles = x + kTileScratch[0];
    const auto [start, stop] = tokens_of(spans, b, tokens);
    if (start >= stop) return;
    const int64_t top = piece / across() * kTileSpan, column = piece % across() * kTileColumns;
    const int64_t length = smaller(kTileColumns, columns - column);
    // If G has few rows, each element of x is used too seldom to pay for packing it.
    const bool packs_x = !all_float32(inputs) || outputs * rows > 64 || length % (kWidth / 2);
    for (int64_t row = top; row < smaller(top + kTileSpan, rows); row += kTileRows) {
      const int64_t height = smaller(kTileRows, rows - row);
      for (int64_t t = start; t < stop; t += kTileTokens) {
        const int64_t depth = smaller(kTileTokens, stop - t);
        const Array own_x = offset(inputs, (b * tokens + t) * columns + column);
        if (packs_x && (row == top || stop - start > kTileTokens)) {
          pack_panels<kWidth>(own_x, columns, depth, length, x);
        }
        for (int64_t k = 0; k < outputs; ++k) {
          const int64_t token = (k * batch + b) * tokens + t;
          const Array own_g = offset(grads, token * rows + row);
          // Short rows need no packing, except at the tensor's end, as a panel reads past its row.
          const bool packs_g = !all_float32(grads) || rows > kTileRows ||
                               (outputs * batch * tokens - token - depth) * rows < kPanelRows;
          if (packs_g) pack_panels<kTileRows>(own_g, rows, depth, height, g);
          const Panel left = packs_g ? Panel{g, kTileRows} : Panel{static_cast<float*>(own_g.data), rows};
          for (int64_t c = 0; c < length; c += kWidth) {
            const Panel right =
                packs_x ? Panel{x + c * depth, kWidth} : Panel{static_cast<float*>(own_x.data) + c, columns};
            for (int64_t r = 0; r < height; r += kPanelRows) {
              float* tile = tiles + k * kTileScratch[1] + r * kTileColumns + c;
              if (length - c > kWidth / 2) {
                multiply_panels<kVectors>({left.data + r, left.stride}, right, depth, tile, t == start);
              } else {
                multiply_panels<kVectors / 2>({left.data + r, left.stride}, right, depth, tile, t == start);
              }
            }
          }
        }
      }
      reduce(Tiles{tiles, outputs, height, length}, row * columns + column);
    }
  }
};

void gradient_covariance(GradientFactors given, Array weight_var, Array sums, Array scratch, int threads) {
  const Factors factors{given};
  const int64_t pieces = factors.pieces(), jobs = factors.batch * pieces;
  const auto reduce = factors.outputs == 1   ? reduce_tiles<1>
                      : factors.outputs <= 4 ? reduce_tiles<2>
                                             : reduce_tiles<kPairs>;
  for_each_range(smaller(threads, jobs), 1, threads, [=](int64_t worker, int64_t, int64_t) {
    // The example varies fastest, so that a piece of S stays in cache for the whole batch. The workers take
    // turns at each example, as their lengths may differ.
    for (int64_t job = worker; job < jobs; job += threads) {
      const int64_t piece = job / factors.batch,
                    b = (job + (factors.batch % threads ? 0 : piece)) % factors.batch;
      float* covariance =
          static_cast<float*>(sums.data) + (b * pieces + piece) * factors.outputs * factors.outputs;
      factors.for_each_tile(b, piece, scratch, worker, [&](Tiles tiles, int64_t at) UQ_BODY {
        reduce(tiles, offset(weight_var, at), factors.columns, covariance);
      });
    }
  });
}

void gradient_squares(GradientFactors given, Array sums, int64_t shares, Array scratch, int threads) {
  const Factors factors{given};
  const int64_t jobs = shares * factors.pieces();
  for_each_range(smaller(threads, jobs), 1, threads, [=](int64_t worker, int64_t, int64_t) {
    for (int64_t job = worker; job < jobs; job += threads) {
      const Array squares = offset(sums, job % shares * factors.rows * factors.columns);
      for (int64_t b = job % shares; b < factors.batch; b += shares) {
        factors.for_each_tile(b, job / shares, scratch, worker, [&](Tiles tiles, int64_t at) UQ_BODY {
          square_tiles(tiles, offset(squares, at), factors.columns);
        });
      }
    }
  });
}

}  // namespace uq::UQ_ISA
