// The statistics of one row of a LayerNorm (`centered`) or an RMSNorm.
#pragma once

#include "../math/norms.h"
#include "loops.h"

namespace uq::UQ_ISA {

struct Row {
  // The mean is center + shift. `center` alone is rounded at the size of a common offset, which can be
  // far above the spread.
  float center = 0, shift, rho, v_gain, v_floor;

  UQ_INLINE Row(bool plain, Array mean, Array var, int64_t width, float var_scale, float eps, bool centered,
                Shares k) {
    // The first vector shares any common offset, so sums about its mean usually need one pass.
    if (centered)
      center = width < kWidth ? sum(Partial{0, width}.load(mean)) / width : sum(Whole{0}.load(mean)) / kWidth;
    float means[3];
    for (int pass = 0;; ++pass) {
      row_means(plain, width, means, [&](auto at, Lanes* sums) UQ_BODY {
        const Lanes d = at.inside(at.load(mean) - center), v = load_or(at, var, 0) * var_scale;
        sums[0] = sums[0] + d;
        sums[1] = sums[1] + d * d;
        sums[2] = sums[2] + nan_unless(v >= 0.0f, v);
      });
      shift = centered ? means[0] : 0;
      // About a center that is more than a standard deviation off, s2 would cancel.
      if (pass == 1 || !(2 * shift * shift > means[1])) break;
      center += shift;
    }
    const float v_bar = means[2], s2 = means[1] - shift * shift;
    const float rho2 = 1 / ((s2 < 0 ? 0 : s2) + k.k1 * v_bar + eps);
    rho = __builtin_sqrtf(rho2), v_gain = k.k2 * var_scale * rho2, v_floor = k.k3 * v_bar * rho2;
  }

  UQ_INLINE Lanes m_hat(Lanes mu) const { return (mu - center) * rho - shift * rho; }
  UQ_INLINE Lanes v_hat(Lanes unscaled) const { return unscaled * v_gain + v_floor; }
};

}  // namespace uq::UQ_ISA
