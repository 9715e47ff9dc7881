// The interface between the bindings and the 8-bit products, which are compiled once per dot instruction.
//
// A product is left^T right, of two matrices [depth, width] that were packed for their side of it.
#pragma once

#include <cstdint>

#include "../array.h"

namespace uq {

// `int8_covariance` cuts a weight into square pieces of this side, and takes up to so many outputs.
constexpr int64_t kInt8Piece = 256, kInt8Outputs = 16;

// The rank of the noise that `multiply` can add.
constexpr int64_t kInt8Rank = 8;

struct Int8Kernels {
  int sum_bits;  // Operands are rounded more coarsely for sums in 16 bits than in 32.
  int64_t (*packed_bytes)(bool is_left, int64_t depth, int64_t width);
  // `source` is [batch, depth, width], and one of its last two strides is 1. The float32 `sizes`
  // [batch, depth] get the sum of the absolute values across its width.
  void (*absolute_sums)(Array source, Array sizes, int64_t batch, int64_t depth, int64_t width,
                        int64_t batch_stride, int64_t depth_stride, int64_t width_stride, int threads);
  // Of such a source, matrix b is multiplied by row b % examples of the float32 `factors`
  // [examples, depth]. Only that row's span of `spans`, int64 [examples, 2], counts, if it is not 0.
  // `dithers` is for operands without signs: see int8_packing.h.
  void (*pack)(bool is_left, bool dithers, Array source, Array factors, uintptr_t spans, uintptr_t packed,
               int64_t batch, int64_t depth, int64_t width, int64_t batch_stride, int64_t depth_stride,
               int64_t width_stride, int64_t examples, int threads);
  // out [batch, rows, columns] (+)= left^T right. Each side has `batch` matrices, or one for all.
  // Each `run` of rows is one draw of a weight's noise, which these float32 arrays hold if they are present:
  // the product is multiplied by `flips` [draws, columns], and gains `shares` [rows, kInt8Rank] times
  // `loadings` [draws, kInt8Rank, columns].
  void (*multiply)(uintptr_t left, uintptr_t right, Array out, bool adds, Array flips, Array shares,
                   Array loadings, int64_t run, int64_t lefts, int64_t rights, int64_t depth, int64_t rows,
                   int64_t columns, int threads);
  // As `gradient_covariance`, from packed gradients and inputs. sums is [batch, pieces, outputs, outputs].
  void (*covariance)(uintptr_t grads, uintptr_t inputs, Array weight_var, Array sums, uintptr_t spans,
                     int64_t outputs, int64_t batch, int64_t tokens, int64_t rows, int64_t columns,
                     int threads);
};

}  // namespace uq
