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

namespace signatures {

// All float32, and no size is zero. x_dot may be absent. A worker needs 2 kWidestPanel widest (count + 1)
// floats.
void dense_jvp(DenseChain chain, Array x_dot, Array y_dot, int64_t samples, int64_t rows, Array scratch,
               int threads);

}  // namespace signatures
}  // namespace uq

// clang-format off
#define UQ_CHAINS_KERNELS(X) \
  X(dense_jvp)
#define UQ_CHAINS_SIZES(X)
// clang-format on
