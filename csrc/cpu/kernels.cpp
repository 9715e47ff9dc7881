// Compiled once per instruction set, with UQ_ISA set to its name.

// Interleaves the independent chains of a formula, which the processor cannot see far enough ahead to do.
#if !defined(__clang__)
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

#include "kernels.h"

#include "activations.h"
#include "adjoint.h"
#include "attention.h"
#include "gram.h"
#include "jvp.h"
#include "norms.h"
#include "pooled.h"
#include "reparam.h"

namespace uq::UQ_ISA {

extern const Kernels kernels = {
    activation_forward,  activation_backward, norm_forward,     norm_backward,     reparam_forward,
    reparam_backward,    noise_forward,       activation_jvp,   norm_jvp,          softmax_jvp,
    gradient_covariance, gradient_squares,    weighted_gram,    pooled_activation, pooled_norm,
    pooled_sums,         square_sums,         attention_forward};

}  // namespace uq::UQ_ISA
