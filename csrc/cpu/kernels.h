// The interface between the bindings and the kernels, which are compiled once per instruction set.
#pragma once

#include <cstdint>

#include "../array.h"

namespace uq {

// Elementwise kernels cut their work into tasks of this many elements, whatever the thread count.
constexpr int64_t kTaskSize = 8192;

// Kernels that sum along rows cut a wide row into spans of this many columns.
constexpr int64_t kSpan = 16384;

// The floats of scratch that one worker of a `gradient_*` kernel needs, as {fixed, per output}.
constexpr int64_t kTileTokens = 128, kTileRows = 48, kTileColumns = 256, kTileSpan = 8 * kTileRows;
constexpr int64_t kTileScratch[] = {kTileTokens * (kTileColumns + 64), kTileRows * kTileColumns};

// No instruction set's panels have more columns. One worker of `weighted_gram` needs so many floats per
// column.
constexpr int64_t kWidestPanel = 32;

// `checksum` writes one int64 for each run of so many bytes.
constexpr int64_t kChecksumBytes = 1 << 17;

// One worker of `attention_forward` needs S (3 E + 2 D + 1) + kAttentionQueries (3 E + 2 S) floats, for keys,
// features and a width that are rounded up to S, E and D, the next multiples of kAttentionPadding.
constexpr int64_t kAttentionQueries = 4, kAttentionPadding = 32;

struct Kernels {
  // `activation` is a row of UQ_ACTIVATIONS.
  void (*activation_forward)(int activation, float parameter, Array mean, Array var, Array out_mean,
                             Array out_var, float var_scale, int64_t size, int threads);
  // `scale_sums`, if present, gets one share of var_scale's gradient per task.
  void (*activation_backward)(int activation, float parameter, Array grad_out_mean, Array grad_out_var,
                              Array mean, Array var, Array grad_mean, Array grad_var, Array scale_sums,
                              float var_scale, int64_t size, int threads);

  void (*norm_forward)(Array mean, Array var, Array out_mean, Array out_var, Array weight, Array bias,
                       Array weight_var, Array bias_var, float var_scale, float eps, bool centered,
                       int64_t rows, int64_t width, int threads);
  // The rows are cut into `tasks`. Each adds to its own row of those `*_sums` that are present:
  // [tasks, width] for the parameters, and [tasks] for var_scale.
  void (*norm_backward)(Array grad_out_mean, Array grad_out_var, Array mean, Array var, Array grad_mean,
                        Array grad_var, Array weight, Array weight_var, Array weight_sums, Array bias_sums,
                        Array weight_var_sums, Array bias_var_sums, Array scale_sums, float var_scale,
                        float eps, bool centered, int64_t rows, int64_t width, int64_t tasks, int threads);

  // `mean` and `log_var` have a stride between rows. `row_sums` is [rows, spans, 1], for the KL. With
  // `column_sums`, [groups, 4, width] and zeroed, it is [rows, spans, 4], and both hold the four diagnostics.
  void (*reparam_forward)(Array mean, Array log_var, Array z, Array row_sums, Array column_sums,
                          int64_t mean_stride, int64_t log_var_stride, uint64_t seed, int64_t samples,
                          float prior_mean, float prior_log_var, float prior_precision, float low, float high,
                          float band_low, float band_high, int64_t rows, int64_t width,
                          int64_t rows_per_group, int threads);
  void (*reparam_backward)(Array mean, Array log_var, Array grad_z, Array grad_kl, Array grad_mean,
                           Array grad_log_var, int64_t mean_stride, int64_t log_var_stride, uint64_t seed,
                           int64_t samples, float prior_mean, float prior_log_var, float prior_precision,
                           float low, float high, int64_t rows, int64_t width, int threads);
  void (*noise_forward)(Array var, Array out, uint64_t seed, uint32_t stream, int64_t first_sample,
                        int64_t samples, int64_t size, int threads);

  // x and y are [rows, width]; their tangents have a leading dimension of `samples`, as the parameters' do.
  void (*activation_jvp)(int activation, float parameter, Array x, Array x_dot, Array y, Array y_dot,
                         Array bias_dot, int64_t samples, int64_t rows, int64_t width, int threads);
  void (*norm_jvp)(Array x, Array x_dot, Array y, Array y_dot, Array weight, Array bias, Array weight_dot,
                   Array bias_dot, float eps, bool centered, int64_t samples, int64_t rows, int64_t width,
                   int threads);
  void (*softmax_jvp)(Array x, Array x_dot, Array y, Array y_dot, int64_t samples, int64_t rows,
                      int64_t width, int threads);

  // `spans` is 0, or the address of int64 [batch, 2]: where each example's tokens start and stop.
  // grads [outputs, batch, tokens, rows], inputs [batch, tokens, columns], weight_var [rows, columns].
  // sums [batch, pieces, outputs, outputs], zeroed, has a piece per kTileSpan x kTileColumns of the weight.
  void (*gradient_covariance)(Array grads, Array inputs, Array weight_var, Array sums, Array scratch,
                              uintptr_t spans, int64_t outputs, int64_t batch, int64_t tokens, int64_t rows,
                              int64_t columns, int threads);
  // sums [shares, rows, columns], zeroed, each of which takes a share of the examples.
  void (*gradient_squares)(Array grads, Array inputs, Array sums, Array scratch, uintptr_t spans,
                           int64_t outputs, int64_t batch, int64_t tokens, int64_t rows, int64_t columns,
                           int64_t shares, int threads);
  // All float32: x [batch, tokens, width], weights [width], and gram [batch, tokens, tokens], written within
  // spans.
  void (*weighted_gram)(Array x, Array weights, Array gram, Array scratch, uintptr_t spans, int64_t batch,
                        int64_t tokens, int64_t width, int threads);

  // All but the means, the weight and a norm's parameters are float32. The input's variance is `var`, if
  // present, plus [sums, 1] gains, with sums [rows, 2] and gains [3, width]. With shares [2, width], the
  // output's sums go to out_sums [rows, 2], and an activation leaves `out_var` alone.
  void (*pooled_activation)(int activation, float parameter, Array mean, Array var, Array sums, Array gains,
                            Array shares, Array out_mean, Array out_var, Array out_sums, float var_scale,
                            int64_t rows, int64_t width, int threads);
  void (*pooled_norm)(Array mean, Array var, Array sums, Array gains, Array shares, Array out_mean,
                      Array out_var, Array out_sums, Array weight, Array bias, Array weight_var,
                      Array bias_var, float var_scale, float eps, bool centered, int64_t rows, int64_t width,
                      int threads);
  void (*pooled_sums)(Array mean, Array var, Array shares, Array out_sums, int64_t rows, int64_t width,
                      int threads);
  // The rows, of which there is at least one, are cut into `tasks`. by_column is [tasks, width], zeroed.
  void (*square_sums)(Array weight, Array by_row, Array by_column, int64_t rows, int64_t width, int64_t tasks,
                      int threads);

  // Each operand is [batch, heads, rows, columns] with dense rows, and no size is zero. `strides` is the
  // address of int64 [9, 4]: for each, three strides, and the queries' heads that share one of its heads. The
  // bias, if present, is float32.
  void (*attention_forward)(Array q, Array q_var, Array k, Array k_var, Array v, Array v_var, Array bias,
                            Array out_mean, Array out_var, Array scratch, uintptr_t strides, float scale,
                            bool is_causal, int64_t batch, int64_t heads, int64_t queries, int64_t keys,
                            int64_t features, int64_t width, int64_t scratch_size, int threads);

  // The same operands in float32, behind a dimension of samples: `strides` is [9, 5]. Any of the first three
  // tangents may be absent. A worker needs 2 kWidestPanel (features + keys) + 2 keys D floats.
  void (*attention_jvp)(Array q, Array k, Array v, Array q_dot, Array k_dot, Array v_dot, Array bias, Array y,
                        Array y_dot, Array scratch, uintptr_t strides, float scale, bool is_causal,
                        int64_t samples, int64_t batch, int64_t heads, int64_t queries, int64_t keys,
                        int64_t features, int64_t width, int64_t scratch_size, int threads);
  // All float32, and no size is zero. `table` is the address of `count` DenseLayers, whose operands `data`
  // holds. x_dot may be absent. A worker needs 2 kWidestPanel widest (count + 1) floats.
  void (*dense_jvp)(Array x_dot, Array data, Array y_dot, Array scratch, uintptr_t table, int64_t count,
                    int64_t samples, int64_t rows, int64_t widest, int threads);

  // All float32. A draw is log_q + scale sd draws, where `sd` may be absent, and there is at least one.
  // `totals` is [rows, 2], for the divergence and the entropy, and the others [rows, classes].
  void (*softmax_sums)(Array log_q, Array draws, Array sd, Array probs, Array squares, Array totals,
                       float scale, int64_t sample_stride, int64_t row_stride, int64_t samples, int64_t rows,
                       int64_t classes, int threads);
  void (*checksum)(uintptr_t address, uintptr_t sums, int64_t bytes, int threads);
};

// Calls run(context, task) for every task in [0, tasks), on torch's threads, with denormals flushed to zero.
void run_tasks(int64_t tasks, int threads, void (*run)(const void* context, int64_t task),
               const void* context);

}  // namespace uq
