// Compiled once per instruction set, with UQ_ISA set to its name.

// Interleaves the independent chains of a formula, which the processor cannot see far enough ahead to do.
#if !defined(__clang__)
#pragma GCC optimize("schedule-insns", "sched-pressure")
#endif

#include "kernels.h"

#include <type_traits>

#include "activations.h"
#include "attention.h"
#include "jvp.h"
#include "norms.h"
#include "pooled.h"
#include "reparam.h"

namespace uq::UQ_ISA {

// These are compiled apart, in products.cpp and sums.cpp, which shortens the build.
#define UQ_DECLARE(kernel) std::remove_pointer_t<decltype(Kernels::kernel)> kernel
UQ_DECLARE(gradient_covariance);
UQ_DECLARE(gradient_squares);
UQ_DECLARE(weighted_gram);
UQ_DECLARE(attention_jvp);
UQ_DECLARE(dense_jvp);
UQ_DECLARE(softmax_sums);
UQ_DECLARE(checksum);

extern const Kernels kernels = {activation_forward,
                                activation_backward,
                                norm_forward,
                                norm_backward,
                                reparam_forward,
                                reparam_backward,
                                noise_forward,
                                activation_jvp,
                                norm_jvp,
                                softmax_jvp,
                                gradient_covariance,
                                gradient_squares,
                                weighted_gram,
                                pooled_activation,
                                pooled_norm,
                                pooled_sums,
                                square_sums,
                                attention_forward,
                                attention_jvp,
                                dense_jvp,
                                softmax_sums,
                                checksum};

}  // namespace uq::UQ_ISA
