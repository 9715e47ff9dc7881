// The softmax of Gaussian logits.
#pragma once

#include "../operands.h"

namespace uq {

// A draw of the logits is log_q + scale sd draws. All are float32, `sd` may be absent, and there is a draw.
struct LogitDraws {
  Array log_q, draws, sd;
  float scale;
  int64_t sample_stride, row_stride;  // of `draws`
  int64_t samples, rows, classes;
  UQ_FIELDS(log_q, draws, sd, scale, sample_stride, row_stride, samples, rows, classes)
};

struct SoftmaxSums {
  Array probs, squares;  // [rows, classes]
  Array totals;          // [rows, 2], for the divergence and the entropy
  UQ_FIELDS(probs, squares, totals)
};

namespace signatures {

void softmax_sums(LogitDraws in, SoftmaxSums out, int threads);

}  // namespace signatures
}  // namespace uq

// clang-format off
#define UQ_SOFTMAX_KERNELS(X) \
  X(softmax_sums)
#define UQ_SOFTMAX_SIZES(X)
// clang-format on
