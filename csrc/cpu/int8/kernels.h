// The interface between the bindings and the 8-bit products, which are compiled once per dot instruction.
//
// A product is left^T right, of two matrices [depth, width] that were packed for their side of it. Each
// product also estimates its own rounding noise, so that the caller can redo what came out too coarse.
#pragma once

#include <cstdint>

#include "../../array.h"

namespace uq {

// Packed matrices are cut into strips of so many columns.
constexpr int kStrip = 32;

// `covariance` cuts a weight into square pieces of this side, and takes up to so many outputs.
constexpr int64_t kInt8Piece = 256, kInt8Outputs = 16;

// The rank of the noise that `multiply` can add.
constexpr int64_t kInt8Rank = 8;

// [batch, depth, width], where one of the last two strides is 1.
struct Matrices {
  Array values;
  int64_t batch, depth, width;
  int64_t batch_stride, depth_stride, width_stride;
  UQ_FIELDS(values, batch, depth, width, batch_stride, depth_stride, width_stride)
};

// A weight [depth, width] in bytes, in the order in which one side of a product reads them. Each of its rows
// was divided by one of the float32 `sizes`.
struct PackedWeight {
  uintptr_t address;
  bool is_left;
  int64_t depth, width;
  Array sizes;
  UQ_FIELDS(address, is_left, depth, width, sizes)
};

// What `multiply` does to the product before it stores it. Any array may be absent.
//
// Each `run` of rows is one draw of a weight's noise. The product is multiplied by `flips` [draws, columns],
// and gains `shares` [rows, kInt8Rank] times `loadings` [draws, kInt8Rank, columns]. Those three are float32.
// Then it gains the `addend`, which has the result's shape.
struct Epilogue {
  Array addend, flips, shares, loadings;
  int64_t run;
  UQ_FIELDS(addend, flips, shares, loadings, run)
};

// Which rows of a product `multiply` reports as too coarse: see noise.h.
struct RowCheck {
  bool is_variance, compares_rows;
  uintptr_t is_coarse;  // the verdicts, bool [batch * rows]
  UQ_FIELDS(is_variance, compares_rows, is_coarse)
};

// The rows of a backward pass. Each output has `tokens` of them, whose example changes after each `block`.
// If `is_live` is not 0, it is bool [tokens], and the other rows are zero. Any other product has no
// `examples`.
struct TokenRows {
  uintptr_t is_live;
  int64_t tokens, examples, block;
  UQ_FIELDS(is_live, tokens, examples, block)
};

// The variances S of a weight, as one matrix. `tiles` is 0, or what `pack_variances` has made of them.
struct Variances {
  Matrices matrix;
  uintptr_t tiles;
  UQ_FIELDS(matrix, tiles)
};

// If present, `sums` [outputs, batch, rows] gets rows_o sum_t g_to^2 sum_i columns_i x_ti^2. All are float32.
struct GrossSums {
  Array rows, columns, sums;
  UQ_FIELDS(rows, columns, sums)
};

// For each example, piece of the weight and output, the float32 `values` hold a row of the covariance, and
// then these: the sum of S times G's rounding variance, its largest term, and 1 if they are too large.
constexpr int64_t kPieceChecks = 3;

struct Pieces {
  Array values;
  int64_t batch, count, outputs;
  UQ_FIELDS(values, batch, count, outputs)
};

struct Int8Kernels {
  int sum_bits;  // Operands are rounded more coarsely for sums in 16 bits than in 32.
  int64_t (*packed_bytes)(bool is_left, int64_t depth, int64_t width);
  // Fills the weight's bytes and its sizes.
  void (*pack_weight)(Matrices matrix, PackedWeight weight, int threads);
  // out [batch, rows, columns] = left^T right, where the weight is one side and `source` the other.
  // Returns the number of rows that are too coarse.
  int64_t (*multiply)(Matrices source, PackedWeight weight, TokenRows tokens, Epilogue epilogue,
                      RowCheck check, Array out, int threads);
  // Some rows of out = x^T matrix, in float32. x has a depth stride of 1. If `is_chosen` is not 0, it is
  // bool [period], and row r is written only if entry r % period is set.
  void (*multiply_exactly)(Matrices x, Matrices matrix, uintptr_t is_chosen, int64_t period, Array out,
                           int threads);
  // The float32 `sums` [batch, depth] get the weighted sums of squares across the width. Matrix b is weighed
  // by row b % examples of the float32 `weights` [examples, width].
  void (*square_sums)(Matrices source, Array weights, int64_t examples, Array sums, int threads);
  // Rounds to bfloat16. The rows and the columns of `tiles` are padded to whole strips.
  void (*pack_variances)(Matrices matrix, uintptr_t tiles, int threads);
  // As `gradient_covariance`, where `grads` holds outputs * batch matrices. It ends with `sum_pieces`.
  int64_t (*covariance)(Matrices grads, Matrices inputs, Variances variances, uintptr_t spans,
                        GrossSums gross, Pieces pieces, Array out, int threads);
  // Adds the pieces up in the float32 `out` [batch, outputs, outputs]. Returns how many rows it has marked.
  int64_t (*sum_pieces)(Pieces pieces, Array out);
};

}  // namespace uq
