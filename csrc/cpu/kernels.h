// The table of kernels that each instruction set gives the bindings.
//
// A family of kernels is a folder. Its kernels.h declares them, and lists them and the sizes that Python
// needs.
#pragma once

#include "adjoint/kernels.h"
#include "chains/kernels.h"
#include "moments/kernels.h"
#include "softmax/kernels.h"
#include "tangents/kernels.h"

// clang-format off
#define UQ_KERNELS(X) \
  UQ_MOMENTS_KERNELS(X) UQ_TANGENTS_KERNELS(X) UQ_CHAINS_KERNELS(X) UQ_ADJOINT_KERNELS(X) \
  UQ_SOFTMAX_KERNELS(X)
#define UQ_SIZES(X) \
  UQ_MOMENTS_SIZES(X) UQ_TANGENTS_SIZES(X) UQ_CHAINS_SIZES(X) UQ_ADJOINT_SIZES(X) UQ_SOFTMAX_SIZES(X)
// clang-format on

namespace uq {

struct Kernels {
#define UQ_POINTER(kernel) decltype(&signatures::kernel) kernel;
  UQ_KERNELS(UQ_POINTER)
};

}  // namespace uq
