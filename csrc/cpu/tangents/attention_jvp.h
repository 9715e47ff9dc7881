// Attention and its S tangents. With A = softmax(q k^T scale + bias):
//
//     scores' = (q' k^T + q k'^T) scale      A' = A (scores' - sum A scores')      y' = A' v + A v'
//
// A strip of kWidth queries lies along the lanes, so a softmax needs no step across them, and keys are read
// where they lie. The strip's A is found once, and each tangent then goes through its four products in cache.
#pragma once

#include "../../math/moments.h"
#include "../microkernel.h"
#include "../panels.h"
#include "kernels.h"

namespace uq::UQ_ISA {

// One head's matrix, and its stride from one tangent to the next.
struct HeadRows {
  float* data;
  int64_t stride, sample_stride;

  UQ_INLINE float* at(int64_t row, int64_t sample = 0) const {
    return data ? data + sample * sample_stride + row * stride : nullptr;
  }
};

UQ_INLINE HeadRows rows_of(Heads x, int64_t example, int64_t head) {
  return {as_floats(head_of(x, example, head)), x.row_stride, x.sample_stride};
}

// The next `count` floats of a worker's scratch.
UQ_INLINE float* take(float*& room, int64_t count) {
  room += count;
  return room - count;
}

struct QueryStrip {
  static constexpr float kHidden = -__builtin_inff();
  // So few queries would leave most lanes empty, and take their scores as dot products.
  static constexpr int64_t kFewQueries = kWidth / 8;

  int64_t first = 0, count = 0, keys = 0;  // Its queries, and the keys that they may see.
  int64_t features, width;
  float *weights, *weights_dot;  // [keys, kWidth]

  QueryStrip(AttentionSettings s, float*& room) : features(s.features), width(s.width) {
    weights = take(room, s.keys * kWidth);
    weights_dot = take(room, s.keys * kWidth);
  }

  void move_to(int64_t query, AttentionSettings s) {
    first = query;
    count = smaller(kWidth, s.queries - first);
    keys = s.is_causal ? smaller(first + count, s.keys) : s.keys;
  }

  // Queries and keys, of which either may be absent.
  struct Pair {
    const float *q, *panel, *k;
    int64_t q_stride, k_stride, depth;
  };

  // out = (a.k a.q^T + b.k b.q^T) scale
  __attribute__((noinline)) void score(Pair a, Pair b, float scale, float* out) const {
    const auto product = [&](Pair x) {
      return Product{{x.k, x.k_stride, 1}, {x.panel}, x.q && x.k ? x.depth : 0};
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

  // Returns each query's largest bias, which is kHidden if it may see no key. Its weights are then zero.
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
      store(weights + j * kWidth, select(top_bias == kHidden, 0.0f, load(weights + j * kWidth) * share));
    }
    return top_bias;
  }

  // A query that may see no key gets zeros, whatever the values hold.
  void clear_blind(Lanes top_bias, float* out, int64_t stride) const {
    for (int64_t r = 0; r < count; ++r) {
      if (top_bias.v[r / kNativeWidth][r % kNativeWidth] == kHidden)
        __builtin_memset(out + r * stride, 0, width * sizeof(float));
    }
  }

  // Each query's mean of x, [keys, kWidth], under its weights.
  Lanes expected(const float* x) const {
    Lanes total = 0.0f;
    for (int64_t j = 0; j < keys * kWidth; j += kWidth) total = total + load(weights + j) * load(x + j);
    return total;
  }

  // Multiplies x by the softmax's Jacobian, which is symmetric, and by `factor`.
  void through_softmax(float* x, float factor) const {
    const Lanes mean = expected(x);
    for (int64_t j = 0; j < keys * kWidth; j += kWidth)
      store(x + j, load(weights + j) * (load(x + j) - mean) * factor);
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

  void pack_queries(const float* q, int64_t stride, int64_t columns, float* panel) const {
    if (q && count > kFewQueries) pack_transposed(q, stride, count, columns, panel);
  }
};

void attention_jvp(AttentionInputs primals, AttentionInputs tangents, Heads bias, Heads out, Heads out_dot,
                   AttentionSettings settings, int64_t samples, Scratch scratch, int threads) {
  const int64_t heads = settings.heads, features = settings.features, width = settings.width;
  const int64_t strips = ceil_div(settings.queries, kWidth), jobs = settings.batch * heads * strips;
  for_each_range(jobs, ceil_div(jobs, threads), threads, [=](int64_t worker, int64_t begin, int64_t end) {
    float* room = as_floats(scratch.floats) + worker * scratch.per_worker;
    QueryStrip strip(settings, room);
    const int64_t panels = settings.keys * ceil_div(width, kWidth) * kWidth;
    float *const q_panel = take(room, features * kWidth), *const q_dot_panel = take(room, features * kWidth);
    float *const v_panels = take(room, panels), *const v_dot_panels = take(room, panels);

    for (int64_t job = begin; job < end; ++job) {
      const int64_t head = job / strips, first = job % strips * kWidth;
      const auto own = [&](Heads x) { return rows_of(x, head / heads, head % heads); };
      const HeadRows q = own(primals.q), k = own(primals.k), v = own(primals.v), y = own(out);
      const HeadRows q_dot = own(tangents.q), k_dot = own(tangents.k), v_dot = own(tangents.v);
      const HeadRows y_dot = own(out_dot);
      strip.move_to(first, settings);
      // The next strip of a head reads the same values, unless it sees more keys.
      const bool has_values = job > begin && first > 0 && !settings.is_causal;

      strip.pack_queries(q.at(first), q.stride, features, q_panel);
      strip.score({q.at(first), q_panel, k.data, q.stride, k.stride, features}, {}, settings.scale,
                  strip.weights);
      const Lanes top_bias = strip.softmax(own(bias), settings.is_causal);
      if (!has_values) pack_panels<kWidth>(floats(v.data), v.stride, strip.keys, width, v_panels);
      strip.average(strip.weights, v_panels, nullptr, v_panels, y.at(first), y.stride);
      strip.clear_blind(top_bias, y.at(first), y.stride);

      const bool has_scores = q_dot.data || k_dot.data;
      for (int64_t s = 0; s < samples; ++s) {
        if (has_scores) {
          strip.pack_queries(q_dot.at(first, s), q_dot.stride, features, q_dot_panel);
          strip.score({q_dot.at(first, s), q_dot_panel, k.data, q_dot.stride, k.stride, features},
                      {q.at(first), q_panel, k_dot.at(0, s), q.stride, k_dot.stride, features},
                      settings.scale, strip.weights_dot);
          strip.through_softmax(strip.weights_dot, 1);
        }
        if (v_dot.data && (!has_values || samples > 1))
          pack_panels<kWidth>(floats(v_dot.at(0, s)), v_dot.stride, strip.keys, width, v_dot_panels);
        strip.average(has_scores ? strip.weights_dot : nullptr, v_panels,
                      v_dot.data ? strip.weights : nullptr, v_dot_panels, y_dot.at(first, s), y_dot.stride);
        strip.clear_blind(top_bias, y_dot.at(first, s), y_dot.stride);
      }
    }
  });
}

}  // namespace uq::UQ_ISA
