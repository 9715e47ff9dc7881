// ReLU, in closed form (Frey and Hinton, 1999). With t = |mu| / sigma, at -|mu|:
//   mean = sigma g,  var = v (h - g^2),  where g = phi(t) - t Q and h = Q - t g.
#pragma once

#include "moments.h"

namespace uq {

struct Relu {
  template <class V>
  struct Terms {
    V inverse_sigma, p, Q, g, h;
  };

  template <class V>
  static UQ_INLINE Terms<V> terms(V mu, V v) {
    const V inverse_sigma = rsqrt(min(max(v, FLT_MIN), FLT_MAX));
    // A certain input lies infinitely far from the kink, even at mu = 0: this gives ReLU's own gradient.
    const V t = select(v > 0.0f, min(abs(mu) * inverse_sigma, 200.0f), V(200.0f));
    const auto [p, Q] = normal_tail(t);
    const V g = p - t * Q;
    return {inverse_sigma, p, Q, g, Q - t * g};
  }

  template <class V>
  static UQ_INLINE Moments<V> moments(V mu, V v) {
    const auto [inverse_sigma, p, Q, g, h] = terms(mu, v);
    return {max(mu, 0.0f) + v * inverse_sigma * g, v * (select(mu > 0.0f, 1.0f - 2.0f * Q + h, h) - g * g)};
  }

  template <class V>
  static UQ_INLINE Gradients<V> gradients(V mu, V v) {
    const auto [inverse_sigma, p, Q, g, h] = terms(mu, v);
    const V slope = select(mu > 0.0f, 1.0f - Q, Q);
    const V rest = select(mu > 0.0f, Q, 1.0f - Q);
    const V mean = min(max(mu, 0.0f), FLT_MAX) + v * inverse_sigma * g;
    const V curvature = p * inverse_sigma;
    return {slope, 0.5f * curvature, mean * (2.0f * rest), slope - mean * curvature};
  }

  template <class V>
  static UQ_INLINE Point<V> point(V x) {
    return {max(x, 0.0f), select(x <= 0.0f, V(0.0f), V(1.0f))};
  }

  template <class V>
  static UQ_INLINE V curvature(V) {
    return 0.0f;
  }
};

}  // namespace uq
