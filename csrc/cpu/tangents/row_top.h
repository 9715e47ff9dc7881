// What a softmax subtracts from a row of scores.
#pragma once

#include <cfloat>

#include "../loops.h"

namespace uq::UQ_ISA {

UQ_INLINE float row_top(bool plain, Array scores, int64_t width) {
  Lanes tops = -FLT_MAX;
  for_each_vector(plain, 0, width,
                  [&](auto at) UQ_BODY { tops = max(tops, at.inside(at.load(scores), -FLT_MAX)); });
  return largest(tops);
}

}  // namespace uq::UQ_ISA
