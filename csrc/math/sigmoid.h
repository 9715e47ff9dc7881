// Sigmoid and tanh. The mean is sigmoid(z) for a fitted logit z = t (1 + rho Z). As
// sigmoid^2 = sigmoid - sigmoid', var = mean (1 - mean) - slope; the fit holds that difference itself,
// so nothing cancels as v -> 0.
#pragma once

#include "moments.h"

namespace uq {

// Near zero tau is a difference of two halves, so its series takes over.
template <class V>
UQ_INLINE V signed_tau(V mu, V z, V tau) {
  const V size = select(z < 0.25f, z * (0.5f + z * z * (-1.0f / 24 + z * z * (1.0f / 240))), tau);
  return select(mu < 0.0f, -size, size);
}

struct Sigmoid {
  template <class V>
  struct Terms {
    V b, rho, y, z, lower, q, tau;
  };

  template <class V>
  static UQ_INLINE Terms<V> terms(V mu, V v) {
    const auto [size, b, rho, t, y] = standardize(mu, v, 3.0f, 26.0f);
    const V z = t * (1.0f + rho * fits::sigmoid_logit(y, rho));
    const auto [lower, q, tau] = logistic_tail(z);
    return {b, rho, y, z, lower, q, tau};
  }

  template <class V>
  static UQ_INLINE Moments<V> moments(V mu, V v) {
    const auto [b, rho, y, z, lower, q, tau] = terms(mu, v);
    const V wide = (1.0f - b) * (1.0f - b) * (1.0f + 0.5f * b);
    return {select(mu > 0.0f, 1.0f - lower, lower),
            q * (wide + b * rho * (3.0f * q + rho * fits::sigmoid_var(y, rho)))};
  }

  template <class V>
  static UQ_INLINE Gradients<V> gradients(V mu, V v) {
    const auto [b, rho, y, z, lower, q, tau] = terms(mu, v);
    const V odd = select(mu > 0.0f, -tau, tau);
    const V A1 = fits::sigmoid_slope(y, rho);
    const V A2 = fits::sigmoid_curvature(y, rho);
    const V A3 = fits::sigmoid_third(y, rho);
    const V half = 0.5f * q * b * b;
    return {q * b * (1.0f + rho * A1), half * odd * (1.0f + rho * A2),
            q * b * odd * rho * (rcp(1.0f + b) + A1 - b * A2),
            half * (odd * odd * (1.0f + rho * A2) - b * (1.0f - 6.0f * q + rho * A3))};
  }

  template <class V>
  static UQ_INLINE Point<V> point(V x) {
    const auto [lower, q, tau] = logistic_tail(abs(x));
    return {select(x > 0.0f, 1.0f - lower, lower), q};
  }

  template <class V>
  static UQ_INLINE V curvature(V x) {
    const auto [lower, q, tau] = logistic_tail(abs(x));
    return -q * signed_tau(x, abs(x), tau);
  }
};

// tanh(x) = 2 sigmoid(2x) - 1.
struct Tanh {
  template <class V>
  static UQ_INLINE Moments<V> moments(V mu, V v) {
    const auto [b, rho, y, z, lower, q, tau] = Sigmoid::terms(2.0f * mu, 4.0f * v);
    return {signed_tau(mu, z, tau), 4.0f * Sigmoid::moments(2.0f * mu, 4.0f * v).var};
  }

  template <class V>
  static UQ_INLINE Gradients<V> gradients(V mu, V v) {
    const Gradients<V> d = Sigmoid::gradients(2.0f * mu, 4.0f * v);
    return {4.0f * d.mean_by_mean, 8.0f * d.mean_by_var, 8.0f * d.var_by_mean, 16.0f * d.var_by_var};
  }

  template <class V>
  static UQ_INLINE Point<V> point(V x) {
    const V z = 2.0f * abs(x);
    const auto [lower, q, tau] = logistic_tail(z);
    return {signed_tau(x, z, tau), 4.0f * q};
  }

  template <class V>
  static UQ_INLINE V curvature(V x) {
    return 8.0f * Sigmoid::curvature(2.0f * x);
  }
};

}  // namespace uq
