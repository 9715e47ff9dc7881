// SiLU. By Stein's lemma the mean is mu M + v M', with M = E sigmoid(X) from a fitted logit. The variance
// is v (slope^2 + rho q R), as GELU's is.
#pragma once

#include "moments.h"

namespace uq {

struct Silu {
  template <class V>
  struct Terms {
    V size, b, rho, t, y, lower, q, tau, slope;
  };

  template <class V>
  static UQ_INLINE Terms<V> terms(V mu, V v) {
    const auto [size, b, rho, t, y] = standardize(mu, v, 2.5f, 28.0f);
    const auto [lower, q, tau] = logistic_tail(t * (1.0f + rho * fits::silu_logit(y, rho)));
    const V lower_slope = lower - q * t * b * b * (1.0f + rho * fits::silu_slope(y, rho));
    return {size, b, rho, t, y, lower, q, tau, select(mu > 0.0f, 1.0f - lower_slope, lower_slope)};
  }

  template <class V>
  static UQ_INLINE Moments<V> moments(V mu, V v) {
    const auto [size, b, rho, t, y, lower, q, tau, slope] = terms(mu, v);
    return {max(mu, 0.0f) + (v * b * q * (1.0f + rho * fits::silu_mean(y, rho)) - size * lower),
            v * (slope * slope + rho * q * fits::silu_var(y, b))};
  }

  template <class V>
  static UQ_INLINE Gradients<V> gradients(V mu, V v) {
    const auto [size, b, rho, t, y, lower, q, tau, slope] = terms(mu, v);
    const V odd = rho * q * select(mu > 0.0f, t, -t);
    const V curvature = q * b * (2.0f - t * tau * b * b + rho * fits::silu_curvature(y, rho));
    return rectifier_gradients(v, slope, curvature, odd * fits::silu_third(y, rho),
                               odd * b * fits::silu_var_by_mean(y, b), rho * q * fits::silu_var_by_var(y, b));
  }

  template <class V>
  static UQ_INLINE Point<V> point(V x) {
    const V t = min(abs(x), 200.0f);
    const auto [lower, q, tau] = logistic_tail(t);
    return gated_point(x, t, lower, q);
  }

  template <class V>
  static UQ_INLINE V curvature(V x) {
    const V t = min(abs(x), 200.0f);
    const auto [lower, q, tau] = logistic_tail(t);
    return q * (2.0f - t * tau);
  }
};

}  // namespace uq
