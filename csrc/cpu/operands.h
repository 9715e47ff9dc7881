// The operands of the kernels in kernels.h. Python passes each struct as a tuple of its fields.
#pragma once

#include <cstdint>

#include "../array.h"

namespace uq {

// A mean and a variance for each element, or their gradients.
struct MomentArrays {
  Array mean, var;
  UQ_FIELDS(mean, var)
};

// A tensor, and its tangents with a leading dimension of samples.
struct DualArrays {
  Array value, tangents;
  UQ_FIELDS(value, tangents)
};

// Any array may be absent. Without `centered` the norm is RMSNorm.
struct NormParameters {
  Array weight, bias, weight_var, bias_var;
  float var_scale, eps;
  bool centered;
  UQ_FIELDS(weight, bias, weight_var, bias_var, var_scale, eps, centered)
};

// Each task adds its gradients to its own row of those that are present: [tasks, width], or [tasks] for the
// last.
struct NormSums {
  Array weight, bias, weight_var, bias_var, var_scale;
  UQ_FIELDS(weight, bias, weight_var, bias_var, var_scale)
};

struct DualNormParameters {
  DualArrays weight, bias;
  float eps;
  bool centered;
  UQ_FIELDS(weight, bias, eps, centered)
};

// A Gaussian posterior for each element of [rows, width]. Both arrays have a stride between rows.
struct Latents {
  Array mean, log_var;
  int64_t mean_stride, log_var_stride, rows, width;
  UQ_FIELDS(mean, log_var, mean_stride, log_var_stride, rows, width)
};

struct ReparamSettings {
  uint64_t seed;
  int64_t samples;
  float prior_mean, prior_log_var, prior_precision;
  float low, high;  // the bounds on log_var
  UQ_FIELDS(seed, samples, prior_mean, prior_log_var, prior_precision, low, high)
};

// `row_sums` is [rows, spans, 1], for the KL. With `column_sums`, [groups, 4, width] and zeroed, it is
// [rows, spans, 4], and both hold the four diagnostics. The last of those counts the means inside the band.
struct KlSums {
  Array row_sums, column_sums;
  int64_t rows_per_group;
  float band_low, band_high;
  UQ_FIELDS(row_sums, column_sums, rows_per_group, band_low, band_high)
};

// The first two are given, and the others are written.
struct ReparamGrads {
  Array z, kl, mean, log_var;
  UQ_FIELDS(z, kl, mean, log_var)
};

// Each example's gradients of a weight [rows, columns], as their factors.
struct GradientFactors {
  Array grads;      // [outputs, batch, tokens, rows]
  Array inputs;     // [batch, tokens, columns]
  uintptr_t spans;  // 0, or the address of int64 [batch, 2]: where each example's tokens start and stop
  int64_t outputs, batch, tokens, rows, columns;
  UQ_FIELDS(grads, inputs, spans, outputs, batch, tokens, rows, columns)
};

// The variance is `var`, if present, plus [sums, 1] gains. All but the mean are float32.
struct PooledInput {
  Array mean, var;
  Array sums;   // [rows, 2]
  Array gains;  // [3, width]
  UQ_FIELDS(mean, var, sums, gains)
};

// With `shares` [2, width], the next layer's `sums` [rows, 2] are written, and an activation leaves `var`
// alone.
struct PooledOutput {
  Array mean, var, sums, shares;
  UQ_FIELDS(mean, var, sums, shares)
};

// [samples, examples, heads, rows, columns], with dense rows.
struct Heads {
  Array values;
  int64_t sample_stride, example_stride, head_stride, row_stride;
  int64_t shared_by;  // So many heads of the queries read one of these.
  UQ_FIELDS(values, sample_stride, example_stride, head_stride, row_stride, shared_by)
};

// Queries, keys and values, or their variances or tangents, any of which may be absent.
struct AttentionInputs {
  Heads q, k, v;
  UQ_FIELDS(q, k, v)
};

// No size is zero. Queries and keys have `features` columns, and values have `width`.
struct AttentionSettings {
  int64_t batch, heads, queries, keys, features, width;
  float scale;
  bool is_causal;
  UQ_FIELDS(batch, heads, queries, keys, features, width, scale, is_causal)
};

struct Scratch {
  Array floats;
  int64_t per_worker;
  UQ_FIELDS(floats, per_worker)
};

// `table` is the address of `count` DenseLayers, whose operands the float32 `data` holds.
struct DenseChain {
  Array data;
  uintptr_t table;
  int64_t count, widest;
  UQ_FIELDS(data, table, count, widest)
};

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

}  // namespace uq
