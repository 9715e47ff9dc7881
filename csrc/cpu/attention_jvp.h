// Attention and its S tangents. With A = softmax(q k^T scale + bias):
//
//     scores' = (q' k^T + q k'^T) scale      A' = A (scores' - sum A scores')      y' = A' v + A v'
//
// A strip of kWidth queries lies along the lanes, so a softmax needs no step across them, and keys are read
// where they lie. The strip's A is found once, and each tangent then goes through its four products in cache.
#pragma once

#include "../math/moments.h"
#include "microkernel.h"
#include "panels.h"

namespace uq::UQ_ISA {

// One head's matrix, and its stride from one tangent to the next.
struct HeadRows {
  float* data;
  int64_t stride, sample_stride;

  UQ_INLINE float* at(int64_t row, int64_t sample = 0) const {
    return data ? data + sample * sample_stride + row * stride : nullptr;
  }
};

struct QueryStrip {
  static constexpr float kHidden = -__builtin_inff();
  // So few queries would leave most lanes empty, and take their scores as dot products.
  static constexpr int64_t kFewQueries = kWidth / 8;

  int64_t first, count, keys, features, width;
  float scale;
  float *q_panel, *q_dot_panel;    // [features, kWidth]
  float *weights, *weights_dot;    // [keys, kWidth]
  float *v_panels, *v_dot_panels;  // [width / kWidth, keys, kWidth]

  // Queries and keys, of which either may be absent.
  struct Pair {
    const float *q, *panel, *k;
    int64_t q_stride, k_stride;
  };

  // out = (a.k a.q^T + b.k b.q^T) scale
  __attribute__((noinline)) void score(Pair a, Pair b, float* out) const {
    const auto product = [&](Pair x) {
      return Product{{x.k, x.k_stride, 1}, {x.panel}, x.q && x.k ? features : 0};
    };
    if (count > kFewQueries) {
      return multiply(keys, product(a), product(b),
                      [&](int64_t j, Lanes x) UQ_BODY { store(out + j * kWidth, x * scale); });
    }
    for (int64_t j = 0; j < keys; ++j) store(out + j * kWidth, 0.0f);
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t j = 0; j < keys; ++j) {
        Lanes total = 0.0f;
        for (const Pair* x : {&a, &b}) {
          for_each_vector(0, product(*x).depth, [&](auto at) UQ_BODY {
            total = total + at.load(floats(x->q + r * x->q_stride)) * at.load(floats(x->k + j * x->k_stride));
          });
        }
        out[j * kWidth + r] = sum(total) * scale;
      }
    }
  }

  // Returns each query's largest bias, which is kHidden if it may see no key.
  Lanes softmax(HeadRows bias, bool is_causal) const {
    if (bias.data) pack_transposed(bias.at(first), bias.stride, count, keys, weights_dot);
    Lanes place, top = kHidden, top_bias = kHidden, total = 0.0f;
    for (int lane = 0; lane < kWidth; ++lane) place.v[lane / kNativeWidth][lane % kNativeWidth] = lane;
    for (int64_t j = 0; j < keys; ++j) {
      const Lanes b = bias.data ? load(weights_dot + j * kWidth) : Lanes(0.0f);
      Lanes x = load(weights + j * kWidth) + b;
      if (is_causal) x = select(place < float(j - first), kHidden, x);
      top = max(top, x), top_bias = max(b, top_bias);
      store(weights + j * kWidth, x);
    }
    for (int64_t j = 0; j < keys; ++j) {
      const Lanes e = pow2((load(weights + j * kWidth) - top) * kLog2e);
      total = total + e;
      store(weights + j * kWidth, e);
    }
    Lanes share;
    for (int v = 0; v < kVectors; ++v) share.v[v] = 1.0f / total.v[v];
    for (int64_t j = 0; j < keys; ++j) {
      store(weights + j * kWidth, load(weights + j * kWidth) * share);
    }
    return top_bias;
  }

  // Such a query gets zeros, whatever the values hold.
  void clear_blind(Lanes top_bias, float* out, int64_t stride) const {
    for (int64_t r = 0; r < count; ++r) {
      if (top_bias.v[r / kNativeWidth][r % kNativeWidth] == kHidden)
        __builtin_memset(out + r * stride, 0, width * sizeof(float));
    }
  }

  void softmax_tangent() const {
    Lanes expected = 0.0f;
    for (int64_t j = 0; j < keys * kWidth; j += kWidth)
      expected = expected + load(weights + j) * load(weights_dot + j);
    for (int64_t j = 0; j < keys * kWidth; j += kWidth) {
      store(weights_dot + j, load(weights + j) * (load(weights_dot + j) - expected));
    }
  }

  // out = a^T a_values + b^T b_values, where either a or b may be absent.
  __attribute__((noinline)) void average(const float* a, const float* a_values, const float* b,
                                         const float* b_values, float* out, int64_t stride) const {
    for_each_vector(0, width, [&](auto at) UQ_BODY {
      const auto product = [&](const float* left, const float* panels) {
        return Product{{left, 1, kWidth}, {panels + at.index * keys}, left ? keys : 0};
      };
      multiply(count, product(a, a_values), product(b, b_values),
               [&](int64_t r, Lanes x) UQ_BODY { at.store(floats(out + r * stride), x); });
    });
  }

  void pack_queries(const float* q, int64_t stride, float* panel) const {
    if (q && count > kFewQueries) pack_transposed(q, stride, count, features, panel);
  }
};

void attention_jvp(Array q, Array k, Array v, Array q_dot, Array k_dot, Array v_dot, Array bias, Array y,
                   Array y_dot, Array scratch, uintptr_t strides, float scale, bool is_causal,
                   int64_t samples, int64_t batch, int64_t heads, int64_t queries, int64_t keys,
                   int64_t features, int64_t width, int64_t scratch_size, int threads) {
  const int64_t strips = ceil_div(queries, kWidth), jobs = batch * heads * strips;
  for_each_range(jobs, ceil_div(jobs, threads), threads, [=](int64_t worker, int64_t begin, int64_t end) {
    float *panels = as_floats(scratch) + worker * scratch_size, *weights = panels + 2 * features * kWidth;
    float *values = weights + 2 * keys * kWidth,
          *values_dot = values + keys * ceil_div(width, kWidth) * kWidth;
    for (int64_t job = begin; job < end; ++job) {
      const int64_t n = job / strips, first = job % strips * kWidth, count = smaller(kWidth, queries - first);
      const auto of = [&](Array x, int operand) {
        const int64_t* s = reinterpret_cast<const int64_t*>(strides) + 5 * operand;
        return HeadRows{as_floats(offset(x, n / heads * s[1] + n % heads / s[4] * s[2])), s[3], s[0]};
      };
      const HeadRows Q = of(q, 0), K = of(k, 1), V = of(v, 2), dQ = of(q_dot, 3), dK = of(k_dot, 4);
      const HeadRows dV = of(v_dot, 5), Y = of(y, 7), dY = of(y_dot, 8);
      const int64_t seen = is_causal ? smaller(first + count, keys) : keys;
      const QueryStrip strip{first,   count,
                             seen,    features,
                             width,   scale,
                             panels,  panels + features * kWidth,
                             weights, weights + keys * kWidth,
                             values,  values_dot};
      strip.pack_queries(Q.at(first), Q.stride, strip.q_panel);
      strip.score({Q.at(first), strip.q_panel, K.data, Q.stride, K.stride}, {}, weights);
      const Lanes top_bias = strip.softmax(of(bias, 6), is_causal);
      pack_panels<kWidth>(floats(V.data), V.stride, seen, width, values);
      strip.average(weights, values, nullptr, values, Y.at(first), Y.stride);
      strip.clear_blind(top_bias, Y.at(first), Y.stride);
      const bool has_scores = dQ.data || dK.data;
      for (int64_t s = 0; s < samples; ++s) {
        if (has_scores) {
          strip.pack_queries(dQ.at(first, s), dQ.stride, strip.q_dot_panel);
          strip.score({dQ.at(first, s), strip.q_dot_panel, K.data, dQ.stride, K.stride},
                      {Q.at(first), strip.q_panel, dK.at(0, s), Q.stride, dK.stride}, strip.weights_dot);
          strip.softmax_tangent();
        }
        if (dV.data) pack_panels<kWidth>(floats(dV.at(0, s)), dV.stride, seen, width, values_dot);
        strip.average(has_scores ? strip.weights_dot : nullptr, values, dV.data ? weights : nullptr,
                      values_dot, dY.at(first, s), dY.stride);
        strip.clear_blind(top_bias, dY.at(first, s), dY.stride);
      }
    }
  });
}

}  // namespace uq::UQ_ISA
