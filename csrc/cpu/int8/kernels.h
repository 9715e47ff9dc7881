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

// Matrices in bytes, in the order in which one side of a product reads them.
struct PackedMatrices {
  uintptr_t address;
  bool is_left;
  int64_t batch, depth, width;
  UQ_FIELDS(address, is_left, batch, depth, width)
};

// How `pack` reads its source. Matrix b is multiplied by row b % examples of the float32 `factors`
// [examples, depth]. If `spans` is not 0, it is int64 [examples, 2], and only that span of the depth counts.
struct Balance {
  Array factors;
  int64_t examples;
  uintptr_t spans;
  UQ_FIELDS(factors, examples, spans)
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

// Which rows of a product `multiply` reports as too coarse: see int8_noise.h.
struct RowCheck {
  bool is_variance, compares_rows;
  uintptr_t votes;      // scratch, int32 [strips of the result's width, batch * rows, 2]
  uintptr_t is_coarse;  // the verdicts, bool [batch * rows]
  UQ_FIELDS(is_variance, compares_rows, votes, is_coarse)
};

// The results of `covariance`, in float32, for each example and each piece of the weight.
struct CovarianceSums {
  Array sums;   // [batch, pieces, outputs, outputs]
  Array noise;  // [batch, pieces, outputs, 2]: the sum of S times G's rounding variance, and its largest term
  UQ_FIELDS(sums, noise)
};

struct Int8Kernels {
  int sum_bits;  // Operands are rounded more coarsely for sums in 16 bits than in 32.
  int64_t (*packed_bytes)(bool is_left, int64_t depth, int64_t width);
  // The float32 `sizes` [batch, depth] get the sum of the absolute values across the width.
  void (*absolute_sums)(Matrices source, Array sizes, int threads);
  // Likewise of the squares, where matrix b is weighed by row b % examples of the float32 [examples, width].
  void (*square_sums)(Matrices source, Array weights, int64_t examples, Array sums, int threads);
  void (*pack)(Matrices source, Balance balance, PackedMatrices packed, int threads);
  // out [batch, rows, columns] = left^T right, where a side with one matrix serves the whole batch.
  // Returns the number of rows that are too coarse.
  int64_t (*multiply)(PackedMatrices left, PackedMatrices right, Epilogue epilogue, RowCheck check, Array out,
                      int threads);
  // As `gradient_covariance`, where `grads` holds outputs * batch matrices.
  void (*covariance)(PackedMatrices grads, PackedMatrices inputs, Array weight_var, uintptr_t spans,
                     CovarianceSums results, int threads);
};

}  // namespace uq
