// GELU. The mean and its derivatives in mu have closed forms. The variance is v (slope^2 + rho p R),
// where R is a fitted polynomial that stands in for an integral of Owen's kind.
#pragma once

#include "moments.h"

namespace uq {

struct Gelu {
  template <class V>
  struct Terms {
    V size, b, rho, t, y, p, Q, slope;
  };

  template <class V>
  static UQ_INLINE Terms<V> terms(V mu, V v) {
    const auto [size, b, rho, t, y] = standardize(mu, v, 1.0f, 12.0f);
    const auto [p, Q] = normal_tail(t);
    const V lower_slope = Q - p * t * b * b;
    return {size, b, rho, t, y, p, Q, select(mu > 0.0f, 1.0f - lower_slope, lower_slope)};
  }

  template <class V>
  static UQ_INLINE Moments<V> moments(V mu, V v) {
    const auto [size, b, rho, t, y, p, Q, slope] = terms(mu, v);
    return {max(mu, 0.0f) + (v * b * p - size * Q), v * (slope * slope + rho * p * fits::gelu_var(y, b))};
  }

  template <class V>
  static UQ_INLINE Gradients<V> gradients(V mu, V v) {
    const auto [size, b, rho, t, y, p, Q, slope] = terms(mu, v);
    const V odd = rho * p * select(mu > 0.0f, t, -t);
    const V curvature = p * b * (1.0f + b * b * (1.0f - t * t));
    const V v_third = odd * (b * b * (t * t - 3.0f) - 1.0f);
    return rectifier_gradients(v, slope, curvature, v_third, odd * b * fits::gelu_var_by_mean(y, b),
                               rho * p * fits::gelu_var_by_var(y, b));
  }

  template <class V>
  static UQ_INLINE Point<V> point(V x) {
    const V t = min(abs(x), 200.0f);
    const auto [p, Q] = normal_tail(t);
    return gated_point(x, t, Q, p);
  }

  template <class V>
  static UQ_INLINE V curvature(V x) {
    const V t = min(abs(x), 200.0f);
    return normal_tail(t).p * (2.0f - t * t);
  }
};

// The tanh form differs from GELU by at most 4.8e-4, in an even, oscillating gap that a Gaussian soon
// averages away. So it takes GELU's moments, and the mean adds gap(t) b^8: exact at v = 0.
struct GeluTanh {
  static constexpr float kLinear = 1.59576912f, kCubic = 0.0713548163f;

  template <class V>
  static UQ_INLINE Moments<V> moments(V mu, V v) {
    const auto [size, b, rho, t, y, p, Q, slope] = Gelu::terms(mu, v);
    const auto [lower, q, tau] = logistic_tail(t * (kLinear + kCubic * t * t));
    const V b4 = (b * b) * (b * b);
    Moments<V> out = Gelu::moments(mu, v);
    out.mean = out.mean + b4 * b4 * t * (Q - lower);
    return out;
  }

  template <class V>
  static UQ_INLINE Gradients<V> gradients(V mu, V v) {
    const auto [size, b, rho, t, y, p, Q, slope] = Gelu::terms(mu, v);
    const auto [lower, q, tau] = logistic_tail(t * (kLinear + kCubic * t * t));
    const V b4 = (b * b) * (b * b);
    const V gap = b4 * b4 * t * (Q - lower);
    const V gap_by_t = b4 * b4 * (Q - lower + t * (q * (kLinear + 3.0f * kCubic * t * t) - p));
    Gradients<V> out = Gelu::gradients(mu, v);
    out.mean_by_mean = out.mean_by_mean + select(mu > 0.0f, b, -b) * gap_by_t;
    out.mean_by_var = out.mean_by_var - b * b * (4.0f * gap + 0.5f * t * gap_by_t);
    return out;
  }

  template <class V>
  static UQ_INLINE Point<V> point(V x) {
    const V t = min(abs(x), 200.0f);
    const auto [lower, q, tau] = logistic_tail(t * (kLinear + kCubic * t * t));
    return gated_point(x, t, lower, q * (kLinear + 3.0f * kCubic * t * t));
  }

  template <class V>
  static UQ_INLINE V curvature(V x) {
    const V t = min(abs(x), 200.0f), z_by_t = kLinear + 3.0f * kCubic * t * t;
    const auto [lower, q, tau] = logistic_tail(t * (kLinear + kCubic * t * t));
    return q * (2.0f * z_by_t + t * (6.0f * kCubic * t - tau * z_by_t * z_by_t));
  }
};

}  // namespace uq
