// Softplus, log(1 + exp(beta x)) / beta. Its slope is sigmoid, whose fits give the mean's derivatives. With
// M = E sigmoid(X) at -|mu|, the mean is max(mu, 0) - |mu| M + H (1 + rho A) / b for the entropy H of a coin
// of bias M. The variance is v (slope^2 + rho q R), as GELU's is.
#pragma once

#include "sigmoid.h"

namespace uq {

struct Softplus {
  float beta;

  // -log(1 - x), for x <= 1/2. Its series keeps the digits of a small x.
  template <class V>
  static UQ_INLINE V surprise(V x) {
    return select(x < 0.03f, x * (1.0f + x * (1.0f / 2 + x * (1.0f / 3 + x * (1.0f / 4)))), -log(1.0f - x));
  }

  template <class V>
  UQ_INLINE Moments<V> moments(V mu, V v) const {
    const V x = beta * mu, u = beta * beta * v;
    const auto [b, rho, y, z, lower, q, tau] = Sigmoid::terms(x, u);
    const V t = standardize(x, u, 3.0f, 26.0f).t, gain = 1.0f + rho * fits::softplus_mean(y, rho);
    const V slope = select(x > 0.0f, 1.0f - lower, lower);
    const V rest = (surprise(lower) * gain + lower * (z * gain - t)) * rcp(b);
    return {select(x > 0.0f, mu, V(0.0f)) + rest * (1.0f / beta),
            v * (slope * slope + rho * q * fits::softplus_var(y, b))};
  }

  template <class V>
  UQ_INLINE Gradients<V> gradients(V mu, V v) const {
    const V x = beta * mu, u = beta * beta * v;
    const auto [b, rho, y, z, lower, q, tau] = Sigmoid::terms(x, u);
    const Gradients<V> of_slope = Sigmoid::gradients(x, u);
    const V t = standardize(x, u, 3.0f, 26.0f).t, odd = rho * q * select(x > 0.0f, t, -t);
    const Gradients<V> d = rectifier_gradients(
        u, select(x > 0.0f, 1.0f - lower, lower), of_slope.mean_by_mean, u * (2.0f * of_slope.mean_by_var),
        odd * b * fits::softplus_var_by_mean(y, b), rho * q * fits::softplus_var_by_var(y, b));
    return {d.mean_by_mean, d.mean_by_var * beta, d.var_by_mean * (1.0f / beta), d.var_by_var};
  }

  template <class V>
  UQ_INLINE Point<V> point(V x) const {
    const auto [lower, q, tau] = logistic_tail(abs(beta * x));
    const auto is_linear = beta * x > 0.0f;
    // The logarithm would lose a NaN, and the tail keeps it.
    const V rest = surprise(lower) + 0.0f * lower;
    return {select(is_linear, x, V(0.0f)) + rest * (1.0f / beta), select(is_linear, 1.0f - lower, lower)};
  }

  template <class V>
  UQ_INLINE V curvature(V x) const {
    return beta * logistic_tail(abs(beta * x)).q;
  }
};

}  // namespace uq
