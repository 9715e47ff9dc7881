// Jacobian-vector products of single layers.
#pragma once

#include "../operands.h"

namespace uq {

// A tensor, and its tangents with a leading dimension of samples.
struct DualArrays {
  Array value, tangents;
  UQ_FIELDS(value, tangents)
};

// The matrix is [depth, width], or [width, depth] if it `is_transposed`, and its rows are `stride` apart.
// Its tangents are right^T left, from [samples, rank, depth] and [samples, rank, width]. The rank may be 0.
struct SkinnyWeight {
  Array matrix, left, right;
  int64_t depth, width, stride, rank;
  bool is_transposed;
  UQ_FIELDS(matrix, left, right, depth, width, stride, rank, is_transposed)
};

struct DualNormParameters {
  DualArrays weight, bias;
  float eps;
  bool centered;
  UQ_FIELDS(weight, bias, eps, centered)
};

// The arrays of a backward pass. Each gradient has the dtype of its input. That of the input's tangents may
// be absent.
struct JvpGradients {
  DualArrays input, grad_output, grad_input;
  UQ_FIELDS(input, grad_output, grad_input)
};

// `rows` is not zero.
struct JvpSizes {
  int64_t samples, rows, width;
  UQ_FIELDS(samples, rows, width)
};

// Any of the inputs' gradients may be absent. Those of keys and values start as zeros, and have the queries'
// heads.
struct AttentionGradients {
  AttentionInputs primals, tangents;
  Heads bias, grad_out, grad_out_dot;
  AttentionInputs grad_primals, grad_tangents;
  UQ_FIELDS(primals, tangents, bias, grad_out, grad_out_dot, grad_primals, grad_tangents)
};

namespace signatures {

// The input and the output are [rows, width].
void activation_jvp(int activation, float parameter, DualArrays input, DualArrays output, Array bias_dot,
                    int64_t samples, int64_t rows, int64_t width, int threads);
void norm_jvp(DualArrays input, DualArrays output, DualNormParameters norm, int64_t samples, int64_t rows,
              int64_t width, int threads);
void softmax_jvp(DualArrays input, DualArrays output, int64_t samples, int64_t rows, int64_t width,
                 int threads);
// Each of the `groups` of rows adds to float32 sums of its own, where those are wanted, and has two rows of
// scratch.
void activation_jvp_backward(int activation, float parameter, JvpGradients a, Array bias_dot, Array bias_sums,
                             JvpSizes n, int64_t groups, int threads);
void norm_jvp_backward(JvpGradients a, DualNormParameters norm, DualArrays weight_sums, DualArrays bias_sums,
                       JvpSizes n, int64_t groups, Array scratch, int threads);
void softmax_jvp_backward(JvpGradients a, JvpSizes n, int64_t groups, Array scratch, int threads);
// All float32. A worker needs 2 kWidestPanel (features + keys) + 2 keys D floats.
void attention_jvp(AttentionInputs primals, AttentionInputs tangents, Heads bias, Heads out, Heads out_dot,
                   AttentionSettings settings, int64_t samples, Scratch scratch, int threads);
// `splits` jobs share a head's queries. Each adds to an example of its own in the gradients of keys and
// values. A worker needs kWidestPanel (4 keys + 6 features + 2 width + 3 kWidestPanel) floats.
void attention_jvp_backward(AttentionGradients a, AttentionSettings settings, int64_t samples, int64_t splits,
                            Scratch scratch, int threads);
// All float32, and no size is zero. The scratch holds (samples + 1) tokens depth + samples tokens rank
// floats.
void skinny_jvp(DualArrays input, DualArrays output, SkinnyWeight weight, int64_t samples, int64_t tokens,
                Array scratch, int threads);

}  // namespace signatures
}  // namespace uq

// clang-format off
#define UQ_TANGENTS_KERNELS(X) \
  X(activation_jvp) \
  X(norm_jvp) \
  X(softmax_jvp) \
  X(activation_jvp_backward) \
  X(norm_jvp_backward) \
  X(softmax_jvp_backward) \
  X(skinny_jvp) \
  X(attention_jvp) \
  X(attention_jvp_backward)
#define UQ_TANGENTS_SIZES(X)
// clang-format on
