// Jacobian-vector products of single layers.
#pragma once

#include "../operands.h"

namespace uq {

// A tensor, and its tangents with a leading dimension of samples.
struct DualArrays {
  Array value, tangents;
  UQ_FIELDS(value, tangents)
};

struct DualNormParameters {
  DualArrays weight, bias;
  float eps;
  bool centered;
  UQ_FIELDS(weight, bias, eps, centered)
};

namespace signatures {

// The input and the output are [rows, width].
void activation_jvp(int activation, float parameter, DualArrays input, DualArrays output, Array bias_dot,
                    int64_t samples, int64_t rows, int64_t width, int threads);
void norm_jvp(DualArrays input, DualArrays output, DualNormParameters norm, int64_t samples, int64_t rows,
              int64_t width, int threads);
void softmax_jvp(DualArrays input, DualArrays output, int64_t samples, int64_t rows, int64_t width,
                 int threads);
// All float32. A worker needs 2 kWidestPanel (features + keys) + 2 keys D floats.
void attention_jvp(AttentionInputs primals, AttentionInputs tangents, Heads bias, Heads out, Heads out_dot,
                   AttentionSettings settings, int64_t samples, Scratch scratch, int threads);

}  // namespace signatures
}  // namespace uq

// clang-format off
#define UQ_TANGENTS_KERNELS(X) \
  X(activation_jvp) \
  X(norm_jvp) \
  X(softmax_jvp) \
  X(attention_jvp)
#define UQ_TANGENTS_SIZES(X)
// clang-format on
