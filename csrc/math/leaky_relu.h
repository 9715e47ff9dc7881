// Leaky ReLU with negative slope a, from ReLU's terms. On the mean's side of the kink it is a line of slope
// k. The rest is c = 1 - a times a ReLU that faces away from the mean, and changes the slope by d = +-c.
#pragma once

#include "relu.h"

namespace uq {

struct LeakyRelu {
  float a;

  template <class V>
  UQ_INLINE Moments<V> moments(V mu, V v) const {
    const auto [inverse_sigma, p, Q, g, h] = Relu::terms(mu, v);
    const float c = 1.0f - a;
    const V k = select(mu > 0.0f, V(1.0f), V(a)), d = select(mu > 0.0f, V(-c), V(c));
    return {k * mu + c * (v * inverse_sigma * g), v * (k * (k + 2.0f * d * Q) + c * c * (h - g * g))};
  }

  template <class V>
  UQ_INLINE Gradients<V> gradients(V mu, V v) const {
    const auto [inverse_sigma, p, Q, g, h] = Relu::terms(mu, v);
    const float c = 1.0f - a;
    const V k = select(mu > 0.0f, V(1.0f), V(a)), d = select(mu > 0.0f, V(-c), V(c));
    const V tp = min(abs(mu) * inverse_sigma, 200.0f) * p;
    return {k + d * Q, 0.5f * c * p * inverse_sigma,
            2.0f * c * v * inverse_sigma * (k * p + d * g * (1.0f - Q)),
            k * (k + d * (2.0f * Q + tp)) + c * c * (Q - g * p)};
  }

  template <class V>
  UQ_INLINE Point<V> point(V x) const {
    const V k = select(x > 0.0f, V(1.0f), V(a));
    return {k * x, k};
  }

  template <class V>
  static UQ_INLINE V curvature(V) {
    return 0.0f;
  }
};

}  // namespace uq
