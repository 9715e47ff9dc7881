// The formulas that the softmax's kernels share.
#pragma once

#include "../../math/moments.h"
#include "../loops.h"

namespace uq::UQ_ISA {

// A class at or below this log-probability is masked. It also stands for -inf, whose product with 0 is NaN.
constexpr float kMasked = -1e4f;
// A probability is raised to this before its logarithm is taken.
constexpr float kLeastProb = 1e-37f;

UQ_INLINE Lanes exponential(Lanes x) { return pow2(x * kLog2e); }

// log(1 + x), with all its digits near 0. The second term returns what rounding took from the sum.
UQ_INLINE Lanes log_one_plus(Lanes x) {
  const Lanes rounded = 1.0f + x;
  return log(rounded) + (x - (rounded - 1.0f)) * rcp(rounded);
}

// One class's share of KL(p, q), and p - q.
struct Divergence {
  Lanes term, change;
};

// With gap = log(p / q), the term is p gap - (p - q). It is of second order in the gap and never negative, so
// a sum of terms does not cancel.
UQ_INLINE Divergence divergence(Lanes p, Lanes q, Lanes gap) {
  // Near zero, expm1(gap) = gap + gap^2 h, within 2e-7 of its size.
  const Lanes h = 0.5f + gap * (1 / 6.0f + gap * (1 / 24.0f + gap * (1 / 120.0f + gap * (1 / 720.0f))));
  const Mask is_near = abs(gap) < 0.25f;
  const Lanes first_order = q * gap, change = select(is_near, first_order * (1.0f + gap * h), p - q);
  return {select(is_near, first_order * gap * (1.0f + (gap - 1.0f) * h), p * gap - change), change};
}

}  // namespace uq::UQ_ISA
