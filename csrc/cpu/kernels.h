// The interface between the bindings and the kernels, which are compiled once per instruction set.
#pragma once

#include <cstdint>

#include "operands.h"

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
  void (*activation_forward)(int activation, float parameter, MomentArrays in, MomentArrays out,
                             float var_scale, int64_t size, int threads);
  // `scale_sums`, if present, gets one share of var_scale's gradient per task.
  void (*activation_backward)(int activation, float parameter, MomentArrays in, MomentArrays grad_out,
                              MomentArrays grad_in, Array scale_sums, float var_scale, int64_t size,
                              int threads);

  void (*norm_forward)(MomentArrays in, MomentArrays out, NormParameters parameters, int64_t rows,
                       int64_t width, int threads);
  // The rows are cut into `tasks`.
  void (*norm_backward)(MomentArrays in, MomentArrays grad_out, MomentArrays grad_in, NormParameters norm,
                        NormSums totals, int64_t rows, int64_t width, int64_t tasks, int threads);

  void (*reparam_forward)(Latents in, ReparamSettings settings, Array z, KlSums out, int threads);
  void (*reparam_backward)(Latents in, ReparamSettings settings, ReparamGrads grads, int threads);
  void (*noise_forward)(Array var, Array out, uint64_t seed, uint32_t stream, int64_t first_sample,
                        int64_t samples, int64_t size, int threads);

  // The input and the output are [rows, width].
  void (*activation_jvp)(int activation, float parameter, DualArrays input, DualArrays output, Array bias_dot,
                         int64_t samples, int64_t rows, int64_t width, int threads);
  void (*norm_jvp)(DualArrays input, DualArrays output, DualNormParameters norm, int64_t samples,
                   int64_t rows, int64_t width, int threads);
  void (*softmax_jvp)(DualArrays input, DualArrays output, int64_t samples, int64_t rows, int64_t width,
                      int threads);

  // `sums` is [batch, pieces, outputs, outputs] and zeroed, with a piece per kTileSpan x kTileColumns of the
  // weight.
  void (*gradient_covariance)(GradientFactors factors, Array weight_var, Array sums, Array scratch,
                              int threads);
  // `sums` is [shares, rows, columns] and zeroed. Each matrix of it takes a share of the examples.
  void (*gradient_squares)(GradientFactors factors, Array sums, int64_t shares, Array scratch, int threads);
  // All float32: x [batch, tokens, width], weights [width], and gram [batch, tokens, tokens], which is
  // written within the `spans` of GradientFactors.
  void (*weighted_gram)(Array x, Array weights, Array gram, Array scratch, uintptr_t spans, int64_t batch,
                        int64_t tokens, int64_t width, int threads);

  void (*pooled_activation)(int activation, float parameter, PooledInput in, PooledOutput out,
                            float var_scale, int64_t rows, int64_t width, int threads);
  void (*pooled_norm)(PooledInput in, PooledOutput out, NormParameters parameters, int64_t rows,
                      int64_t width, int threads);
  void (*pooled_sums)(Array mean, Array var, Array shares, Array out_sums, int64_t rows, int64_t width,
                      int threads);
  // The rows, of which there is at least one, are cut into `tasks`. by_column is [tasks, width], zeroed.
  void (*square_sums)(Array weight, Array by_row, Array by_column, int64_t rows, int64_t width, int64_t tasks,
                      int threads);

  // The bias, if present, is float32.
  void (*attention_forward)(AttentionInputs means, AttentionInputs variances, Heads bias, Heads out_mean,
                            Heads out_var, AttentionSettings settings, Scratch scratch, int threads);
  // All float32. A worker needs 2 kWidestPanel (features + keys) + 2 keys D floats.
  void (*attention_jvp)(AttentionInputs primals, AttentionInputs tangents, Heads bias, Heads out,
                        Heads out_dot, AttentionSettings settings, int64_t samples, Scratch scratch,
                        int threads);
  // All float32, and no size is zero. x_dot may be absent. A worker needs 2 kWidestPanel widest (count + 1)
  // floats.
  void (*dense_jvp)(DenseChain chain, Array x_dot, Array y_dot, int64_t samples, int64_t rows, Array scratch,
                    int threads);

  void (*softmax_sums)(LogitDraws in, SoftmaxSums out, int threads);
  void (*checksum)(uintptr_t address, uintptr_t sums, int64_t bytes, int threads);
};

// Calls run(context, task) for every task in [0, tasks), on torch's threads, with denormals flushed to zero.
void run_tasks(int64_t tasks, int threads, void (*run)(const void* context, int64_t task),
               const void* context);

}  // namespace uq
