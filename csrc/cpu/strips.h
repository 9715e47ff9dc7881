// Attention for a strip of kWidth queries, which the JVP and both backward passes share.
//
// The queries lie along the lanes, so a softmax needs no step across them, and keys are read where they lie.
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

// A strip's rows of one matrix, in both forms that the products read.
struct StripRows {
  const float* rows = nullptr;
  int64_t stride = 0, columns;
  float *transposed, *panels;  // [columns, kWidth] and [columns / kWidth, queries, kWidth]

  StripRows(int64_t columns, float*& room) : columns(columns) {
    transposed = take(room, columns * kWidth);
    panels = take(room, ceil_div(columns, kWidth) * kWidth * kWidth);
  }

  void pack(HeadRows x, const QueryStrip& strip, int64_t sample = 0) {
    rows = x.at(strip.first, sample), stride = x.stride;
    if (!rows) return;
    strip.pack_queries(rows, stride, columns, transposed);
    pack_panels<kWidth>(floats(rows), stride, strip.count, columns, panels);
  }

  QueryStrip::Pair with(HeadRows keys, int64_t sample = 0) const {
    return {rows, transposed, keys.at(0, sample), stride, keys.stride, columns};
  }
};

// out[keys, columns] += a x, for a of [keys, kWidth].
__attribute__((noinline)) inline void add_to_keys(const QueryStrip& strip, const float* a, const StripRows& x,
                                                  HeadRows out, int64_t sample = 0) {
  if (!out.data || !x.rows) return;
  for_each_vector(0, x.columns, [&](auto at) UQ_BODY {
    multiply(strip.keys, {{a, kWidth, 1}, {x.panels + at.index * strip.count}, strip.count}, {},
             [&](int64_t j, Lanes sums) UQ_BODY { add_to(at, floats(out.at(j, sample)), sums); });
  });
}

// panel[features, kWidth] += k^T a. In this form the keys need no packing.
__attribute__((noinline)) inline void add_to_queries(const QueryStrip& strip, const float* a, const float* k,
                                                     int64_t stride, float* panel) {
  if (!k) return;
  multiply(strip.features, {{k, 1, stride}, {a}, strip.keys}, {}, [&](int64_t f, Lanes sums) UQ_BODY {
    store(panel + f * kWidth, load(panel + f * kWidth) + sums);
  });
}

struct HeadOperands {
  HeadRows q, k, v;
};

// In a backward pass, `splits` jobs share a head, and take turns at its strips.
struct HeadJob {
  int64_t splits, split, head, example;

  HeadJob(int64_t job, int64_t heads, int64_t splits)
      : splits(splits), split(job % splits), head(job / splits % heads), example(job / splits / heads) {}

  HeadRows rows(Heads x) const { return rows_of(x, example, head); }
  HeadOperands operands(AttentionInputs x) const { return {rows(x.q), rows(x.k), rows(x.v)}; }

  // Each job adds to an example of its own in the gradients of keys and values.
  HeadOperands gradients(AttentionInputs x) const {
    const int64_t own = example * splits + split;
    return {rows(x.q), rows_of(x.k, own, head), rows_of(x.v, own, head)};
  }
};

}  // namespace uq::UQ_ISA
