// Whole chains of narrow layers, whose rows stay in cache from one layer to the next.
#pragma once

#include "../operands.h"

namespace uq {

// `table` is the address of `count` DenseLayers, whose operands the float32 `data` holds.
struct DenseChain {
  Array data;
  uintptr_t table;
  int64_t count, widest;
  UQ_FIELDS(data, table, count, widest)
};

// Gradients on their way back through small steps. `steps` is the address of `count` ChainSteps, and
// `operands` that of the addresses of their float32 tensors.
struct BackwardChain {
  uintptr_t steps, operands;
  int64_t count, outputs, examples;
  int64_t group;  // So many examples go through each step together.
  int64_t kept;   // The floats that the values between the steps take, for each example and output.
  UQ_FIELDS(steps, operands, count, outputs, examples, group, kept)
};

// Attention is taken back for so many queries at a time.
constexpr int64_t kAttentionBlock = 64;

namespace signatures {

// All float32, and no size is zero. x_dot may be absent. A worker needs 2 kWidestPanel widest (count + 1)
// floats.
void dense_jvp(DenseChain chain, Array x_dot, Array y_dot, int64_t samples, int64_t rows, Array scratch,
               int threads);
// The floats of scratch that one worker of `chain_covariance` needs. It reads no operand.
int64_t chain_scratch(BackwardChain chain);
// Fills the float32 `covariance`, [examples, outputs, outputs]. No size is zero.
void chain_covariance(BackwardChain chain, Array covariance, Scratch scratch, int workers, int threads);
// The bias is float32 or absent, and the `results` have the queries' heads. A worker needs
// (2 keys + features + width) kAttentionBlock + (outputs + 1) (queries + keys) (features + width) floats.
void attention_vjp(AttentionInputs inputs, Heads bias, Heads grads, AttentionInputs results,
                   AttentionSettings settings, int64_t outputs, Scratch scratch, int threads);

}  // namespace signatures
}  // namespace uq

// clang-format off
#define UQ_CHAINS_KERNELS(X) \
  X(dense_jvp) \
  X(chain_scratch) \
  X(chain_covariance) \
  X(attention_vjp)
#define UQ_CHAINS_SIZES(X) \
  X("ATTENTION_BLOCK", kAttentionBlock)
// clang-format on
