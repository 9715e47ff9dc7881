// The table of activations. Each has `moments` and `gradients`, for a valid mean and variance. At a
// certain input, `point` is its value and slope, and `curvature` its second derivative.
// It may have one float member, its parameter.
#pragma once

#include <type_traits>

#include "elu.h"
#include "gelu.h"
#include "leaky_relu.h"
#include "relu.h"
#include "sigmoid.h"
#include "silu.h"
#include "softplus.h"

#define UQ_ACTIVATIONS(ROW)    \
  ROW("relu", Relu)            \
  ROW("gelu", Gelu)            \
  ROW("gelu_tanh", GeluTanh)   \
  ROW("sigmoid", Sigmoid)      \
  ROW("tanh", Tanh)            \
  ROW("silu", Silu)            \
  ROW("leaky_relu", LeakyRelu) \
  ROW("softplus", Softplus)    \
  ROW("elu", Elu)

namespace uq {

template <class Activation>
static Activation with_parameter([[maybe_unused]] float parameter) {
  if constexpr (std::is_empty_v<Activation>)
    return {};
  else
    return {parameter};
}

// Calls run(f), where f is an instance of a row of the table.
template <class Run>
void with_activation(int activation, float parameter, Run run) {
  int row = 0;
#define UQ_ROW(name, Activation) \
  if (activation == row++) return run(with_parameter<Activation>(parameter));
  UQ_ACTIVATIONS(UQ_ROW)
#undef UQ_ROW
}

}  // namespace uq
