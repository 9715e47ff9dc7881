// ELU, in closed form. It is ReLU + alpha N, for N = exp(X) - 1 where X < 0 and 0 elsewhere. As ReLU N = 0,
//   mean = r + alpha n,  var = Var ReLU + alpha^2 Var N - 2 alpha r n,  where r = E ReLU and n = E N.
#pragma once

#include "relu.h"

namespace uq {

struct Elu {
  float alpha;

  // Below this variance the closed forms of n and Var N cancel, and series take over.
  static constexpr float kNarrow = 0.16f;

  // For x <= 1/4.
  template <class V>
  static UQ_INLINE V exp_minus_one(V x) {
    const V series = 1.0f / 2 + x * (1.0f / 6 + x * (1.0f / 24 + x * (1.0f / 120 + x * (1.0f / 720))));
    return select(x < -0.25f, pow2(x * kLog2e) - 1.0f, x + x * x * series);
  }

  // E[exp(k X); X < 0] = p Mills((mu + k v) / sigma), reflected where that argument is negative.
  template <class V>
  static UQ_INLINE V tilted(float k, V mu, V v, V inverse_sigma, V p) {
    const V shifted = mu + k * v, w = min(abs(shifted) * inverse_sigma, 1e30f);
    const V near = rcp(1.0f + 0.25f * w), far = rcp(max(w, 12.0f));
    const V asymptote = far * (1.0f + far * far * (3.0f * far * far - 1.0f));
    const V tail = p * select(w < 12.0f, near * fits::mills_ratio(near), asymptote);
    return select(shifted > 0.0f, tail, pow2(min(mu + 0.5f * k * v, 0.0f) * (k * kLog2e)) - tail);
  }

  template <class V>
  struct Terms {
    V below, above;   // P(X < 0) and P(X > 0)
    V density;        // of X at 0
    V first, second;  // E[exp(X); X < 0] and E[exp(2 X); X < 0]
    V n, n_var;
  };

  template <class V>
  static UQ_INLINE Terms<V> terms(V mu, V v) {
    const auto [inverse_sigma, p, Q, g, h] = Relu::terms(mu, v);
    const V below = select(mu > 0.0f, Q, 1.0f - Q), above = select(mu > 0.0f, 1.0f - Q, Q);
    const V first = tilted(1.0f, mu, v, inverse_sigma, p), second = tilted(2.0f, mu, v, inverse_sigma, p);

    // The first two moments of exp(X) - 1 on the far side of zero. Term k is E[X^k; that side] / k!, and
    // integration by parts gives it from the two before.
    const V u = min(v, kNarrow), center = max(min(mu, 100.0f), -100.0f);
    V before = Q, term = select(mu > 0.0f, -g, g) * (u * inverse_sigma), far_1 = term, far_2 = 0.0f;
    float weight = 0;
    for (int k = 2; k <= 10; ++k) {
      const V next = (u * before + center * term) * (1.0f / k);
      before = term, term = next, weight = 2 * weight + 2;
      far_1 = far_1 + term, far_2 = far_2 + weight * term;
    }
    // For mu <= 0, N is a lognormal less one, but for that far side.
    const V exponent = min(mu, 0.0f) + 0.5f * u, whole = exp_minus_one(exponent);
    const V whole_var = pow2(exponent * (2.0f * kLog2e)) * exp_minus_one(u);
    const V narrow_n = select(mu > 0.0f, far_1, whole - far_1);
    const V narrow_var =
        select(mu > 0.0f, far_2 - far_1 * far_1, whole_var - far_2 + far_1 * (2.0f * whole - far_1));
    const V wide_var = second - first * first + above * (below - 2.0f * first);
    return {below,
            above,
            p * inverse_sigma,
            first,
            second,
            select(v < kNarrow, narrow_n, first - below),
            select(v < kNarrow, narrow_var, wide_var)};
  }

  template <class V>
  UQ_INLINE Moments<V> moments(V mu, V v) const {
    const auto [below, above, density, first, second, n, n_var] = terms(mu, v);
    const auto [r, r_var] = Relu::moments(mu, v);
    return {r + alpha * n, r_var + alpha * (alpha * n_var - 2.0f * (min(r, FLT_MAX) * n))};
  }

  template <class V>
  UQ_INLINE Gradients<V> gradients(V mu, V v) const {
    const auto [below, above, density, first, second, n, n_var] = terms(mu, v);
    const V r = min(Relu::moments(mu, v).mean, FLT_MAX);
    const float jump = 1.0f - alpha;  // of the slope at zero
    const V with_slope = jump * (r * below - alpha * n * above) + alpha * (alpha * n_var - r * n);
    const V with_curvature =
        alpha * (alpha * (n_var + n * above) - r * first) - jump * density * (r + alpha * n);
    return {above + alpha * first, 0.5f * (alpha * first + jump * density), 2.0f * with_slope,
            above + alpha * alpha * second + with_curvature};
  }

  template <class V>
  UQ_INLINE Point<V> point(V x) const {
    const V low = min(x, 0.0f);
    return {select(x > 0.0f, x, alpha * exp_minus_one(low)),
            select(x > 0.0f, V(1.0f), alpha * pow2(low * kLog2e))};
  }

  template <class V>
  UQ_INLINE V curvature(V x) const {
    return select(x < 0.0f, alpha * pow2(min(x, 0.0f) * kLog2e), V(0.0f));
  }
};

}  // namespace uq
