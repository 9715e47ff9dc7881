// The softmax of Gaussian logits, and the steps of the method "margin".
#pragma once

#include "../operands.h"

namespace uq {

// The most classes whose whole covariance a kernel takes, and the most directions of the margin.
constexpr int64_t kFewClasses = 32, kFewDirections = 8;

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

// All are float32. With one class, the logit is that of the second of two.
struct GaussianLogits {
  Array mean, cov;             // [rows, classes], and [rows, classes, classes] or its diagonal
  Array normals, few_normals;  // [classes, draws], of which the second half is minus the first
  Array by_class, by_row;      // the results: [2, rows, classes or 2] and [3, rows]
  bool is_diagonal;
  float temperature;
  int64_t rows, classes, draws, few_draws;  // The draws are multiples of 64, and there may be no few.
  UQ_FIELDS(mean, cov, normals, few_normals, by_class, by_row, is_diagonal, temperature, rows, classes, draws,
            few_draws)
};

// All but the weight are float32. `slopes` may be absent, and `draws` if there is no random direction.
struct MarginRows {
  Array logits, slopes;  // [rows, classes]
  Array weight, draws;   // [classes, features] and [random, classes]
  int64_t rows, classes, features, ranked, random, passes;
  UQ_FIELDS(logits, slopes, weight, draws, rows, classes, features, ranked, random, passes)
};

// What the backward passes found, and the first so many `lines` of a calibration.
struct MarginTable {
  Array table, head;  // [rows, passes, passes], and [rows, classes, classes] or its diagonal, if any
  bool is_head_diagonal;
  int64_t lines;
  double bulk_offset, bulk_slope, shift_offset, shift_slope;
  UQ_FIELDS(table, head, is_head_diagonal, lines, bulk_offset, bulk_slope, shift_offset, shift_slope)
};

namespace signatures {

void softmax_sums(LogitDraws in, SoftmaxSums out, int threads);
void softmax_statistics(GaussianLogits in, int threads);
void sigmoid_statistics(GaussianLogits in, int threads);
void margin_directions(MarginRows in, Array cotangents, int threads);
void margin_covariance(MarginRows in, MarginTable measured, Array var, Array cov, int threads);

}  // namespace signatures
}  // namespace uq

// clang-format off
#define UQ_SOFTMAX_KERNELS(X) \
  X(softmax_sums) X(softmax_statistics) X(sigmoid_statistics) X(margin_directions) X(margin_covariance)
#define UQ_SOFTMAX_SIZES(X)
// clang-format on
