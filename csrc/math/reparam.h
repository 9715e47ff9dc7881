// A Gaussian q = N(mu, exp(log_var)): its scale, its KL from a Gaussian prior, and its noise.
#pragma once

#include "moments.h"

namespace uq {

// T is a float for a fixed prior, and V for a learned one.
template <class T = float>
struct Prior {
  T mean, log_var, precision;
  float low, high;  // bounds on q's log_var
};

template <class V>
UQ_INLINE Prior<V> learned_prior(V mean, V log_var, float low, float high) {
  return {mean, log_var, pow2(min(log_var * -kLog2e, 128.0f)), low, high};
}

// The KL's derivative in the prior's mean is -kl_by_mean.
template <class V>
struct Local {
  V sigma, kl, kl_by_mean, kl_by_log_var, kl_by_prior_log_var;
};

// With l = log_var - the prior's, KL = (precision (mu - mean)^2 + e^l - 1 - l) / 2.
template <class V, class T>
UQ_INLINE Local<V> local_posterior(V mu, V log_var, Prior<T> prior) {
  log_var = min(max(log_var, prior.low), prior.high);
  const V sigma = pow2(min(log_var * (0.5f * kLog2e), 128.0f));
  const V l = log_var - prior.log_var, d = mu - prior.mean;
  // e^l - 1 - l cancels near zero, where training holds most units: there its series takes over.
  const V series =
      l * l *
      (1.0f / 2 + l * (1.0f / 6 + l * (1.0f / 24 + l * (1.0f / 120 + l * (1.0f / 720 + l * (1.0f / 5040))))));
  const V expm1 = sigma * prior.precision * sigma - 1.0f;
  const auto small = abs(l) < 0.5f;
  const V distance = d * prior.precision * d, by_log_var = 0.5f * select(small, series + l, expm1);
  return {sigma, 0.5f * (distance + select(small, series, expm1 - l)), d * prior.precision, by_log_var,
          -0.5f * distance - by_log_var};
}

template <class V>
struct NormalPair {
  V first, second;
};

// Box and Muller (1958). u is in (0, 1], x in [-1, 1] counts quarter turns, and `sign` mirrors that half
// circle.
template <class V>
UQ_INLINE NormalPair<V> box_muller(V u, V x, V sign) {
  const V r = sqrt(-2.0f * log(u));
  return {sign * r * fits::quarter_cosine(x * x), r * x * fits::quarter_sine(x * x)};
}

}  // namespace uq
