// Gaussian moments of layers, and draws of latents.
#pragma once

#include "../operands.h"

namespace uq {

// One worker of `attention_forward` needs S (3 E + 2 D + 1) + kAttentionQueries (3 E + 2 S) floats, for keys,
// features and a width that are rounded up to S, E and D, the next multiples of kAttentionPadding.
constexpr int64_t kAttentionQueries = 4, kAttentionPadding = 32;

// A linear layer packs blocks of so many columns and so much depth, and takes strips of so many rows past
// them. Each is a multiple of what any instruction set takes at a time. One worker needs kLinearRoom floats.
constexpr int64_t kLinearColumns = 128, kLinearDepth = 256, kLinearRows = 48;
constexpr int64_t kLinearRoom =
    (3 * kLinearColumns + 2 * kLinearRows) * kLinearDepth + 3 * kLinearRows * kWidestPanel;

// [rows, depth] times [depth, columns].
struct ProductSizes {
  int64_t rows, columns, depth;
  UQ_FIELDS(rows, columns, depth)
};

// A mean and a variance for each element, or their gradients.
struct MomentArrays {
  Array mean, var;
  UQ_FIELDS(mean, var)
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

// Dense rows, with any stride between them.
struct LatentRows {
  Array values;
  int64_t stride;
  UQ_FIELDS(values, stride)
};

// A Gaussian posterior for each element of [rows, width]. A learned prior, if present, replaces the
// settings'.
struct Latents {
  LatentRows mean, log_var, prior_mean, prior_log_var;
  int64_t rows, width;
  UQ_FIELDS(mean, log_var, prior_mean, prior_log_var, rows, width)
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

// The first two are given, and the others are written. The prior's may be absent.
struct ReparamGrads {
  Array z, kl, mean, log_var, prior_mean, prior_log_var;
  UQ_FIELDS(z, kl, mean, log_var, prior_mean, prior_log_var)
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

// All float32. The scores' variance is q_var (k^2 + k_var)^T + q^2 k_var^T, and `squares` holds q^2 and
// k^2 + k_var as operands of their own. Any of the inputs' gradients may be absent. Those of keys and values
// start as zeros, and have the queries' heads.
struct AttentionMomentGradients {
  AttentionInputs means, variances, squares;
  Heads bias, grad_mean, grad_var;
  AttentionInputs grad_means, grad_variances, grad_squares;
  UQ_FIELDS(means, variances, squares, bias, grad_mean, grad_var, grad_means, grad_variances, grad_squares)
};

namespace signatures {

// `activation` is a row of UQ_ACTIVATIONS.
void activation_forward(int activation, float parameter, MomentArrays in, MomentArrays out, float var_scale,
                        int64_t size, int threads);
// `scale_sums`, if present, gets one share of var_scale's gradient per task.
void activation_backward(int activation, float parameter, MomentArrays in, MomentArrays grad_out,
                         MomentArrays grad_in, Array scale_sums, float var_scale, int64_t size, int threads);
void norm_forward(MomentArrays in, MomentArrays out, NormParameters parameters, int64_t rows, int64_t width,
                  int threads);
// The rows are cut into `tasks`.
void norm_backward(MomentArrays in, MomentArrays grad_out, MomentArrays grad_in, NormParameters norm,
                   NormSums totals, int64_t rows, int64_t width, int64_t tasks, int threads);
void reparam_forward(Latents in, ReparamSettings settings, Array z, KlSums out, int threads);
void reparam_backward(Latents in, ReparamSettings settings, ReparamGrads grads, int threads);
void noise_forward(Array var, Array out, uint64_t seed, uint32_t stream, int64_t first_sample,
                   int64_t samples, int64_t size, int threads);
void pooled_activation(int activation, float parameter, PooledInput in, PooledOutput out, float var_scale,
                       int64_t rows, int64_t width, int threads);
void pooled_norm(PooledInput in, PooledOutput out, NormParameters parameters, int64_t rows, int64_t width,
                 int threads);
void pooled_sums(Array mean, Array var, Array shares, Array out_sums, int64_t rows, int64_t width,
                 int threads);
// The rows, of which there is at least one, are cut into `tasks`. by_column is [tasks, width], zeroed.
void square_sums(Array weight, Array by_row, Array by_column, int64_t rows, int64_t width, int64_t tasks,
                 int threads);
// All float32. Any variance and the bias may be absent, and so may the activation, as -1.
void linear_forward(int activation, MomentArrays x, MomentArrays weight, MomentArrays bias, MomentArrays out,
                    ProductSizes size, Scratch scratch, int threads);
// The gradients of one factor, whose mean is `own`: of x, or with `is_transposed` of the weight. All float32.
void linear_backward(MomentArrays grad_out, bool is_transposed, Array own, MomentArrays other,
                     MomentArrays grads, ProductSizes size, Scratch scratch, int threads);
// `out` gets the mean's square, with `adds_var` plus the variance, and the variance. Either may be absent.
void factors_forward(MomentArrays in, bool adds_var, MomentArrays out, int64_t size, int threads);
void factors_backward(Array mean, bool adds_var, MomentArrays grad_out, MomentArrays grads, int64_t size,
                      int threads);
// The bias, if present, is float32.
void attention_forward(AttentionInputs means, AttentionInputs variances, Heads bias, Heads out_mean,
                       Heads out_var, AttentionSettings settings, Scratch scratch, int threads);
// `splits` jobs share a head's queries. Each adds to an example of its own in the gradients of keys and
// values. With P for kWidestPanel, and features and a width that are rounded up to E and D, its next
// multiples, a worker needs P (7 keys + 7 E + 10 D) + keys D floats.
void attention_backward(AttentionMomentGradients a, AttentionSettings settings, int64_t splits,
                        Scratch scratch, int threads);

}  // namespace signatures
}  // namespace uq

// clang-format off
#define UQ_MOMENTS_KERNELS(X) \
  X(activation_forward) \
  X(activation_backward) \
  X(norm_forward) \
  X(norm_backward) \
  X(reparam_forward) \
  X(reparam_backward) \
  X(noise_forward) \
  X(pooled_activation) \
  X(pooled_norm) \
  X(pooled_sums) \
  X(square_sums) \
  X(linear_forward) \
  X(linear_backward) \
  X(factors_forward) \
  X(factors_backward) \
  X(attention_forward) \
  X(attention_backward)
#define UQ_MOMENTS_SIZES(X) \
  X("SPAN", kSpan) \
  X("LINEAR_ROOM", kLinearRoom) \
  X("ATTENTION_TILE", kAttentionQueries, kAttentionPadding)
// clang-format on
