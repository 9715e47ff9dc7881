// Attention moments with uncertain scores, for a head whose keys and values fit the second cache. They are
// packed once, and a few queries at a time then go through all seven products without leaving the cache.
//
// The score term is sum_j A_j^2 s_j (mu_j - mean)^2. Its deviations are formed in registers, as
// (mu_j - mu_top) - shift, where top is the query's heaviest key and shift = mean - mu_top. So neither an
// offset that the values share nor a key that takes nearly all the weight makes anything cancel.
#pragma once

#include "../../math/moments.h"
#include "kernels.h"
#include "norms.h"

#define UQ_EACH_QUERY _Pragma("GCC unroll 4") for (int r = 0; r < kQueries; ++r)

namespace uq::UQ_ISA {

// Three Lanes for each query fill most of the registers.
constexpr int kQueries = kNativeWidth == 16 ? 4 : 2;
static_assert(kQueries <= kAttentionQueries && kAttentionPadding % kWidth == 0);

constexpr int64_t kAhead = 4;
constexpr float kHidden = -__builtin_inff();

// One head of an operand.
struct Rows {
  Array first;
  int64_t stride;

  UQ_INLINE Array operator[](int64_t row) const { return offset(first, row * stride); }

  // A head's rows usually lie pages apart, where the processor does not fetch ahead.
  UQ_INLINE void prefetch_at(int64_t row, int64_t column) const {
    if (first.data) prefetch(first, row * stride + column);
  }
};

struct Head {
  Rows q, q_var, k, k_var, v, v_var, bias, out_mean, out_var;
};

// An absent variance is zero, and a negative one NaN.
template <class At>
UQ_INLINE Lanes variance_or_zero(At at, Array var) {
  return var.data ? load_variance(at, var) : Lanes(0.0f);
}

struct Attention {
  int64_t keys, features, width;
  float scale;
  bool is_causal;
  int64_t padded_keys, padded_features;
  float* key_panels;    // [keys / kWidth, features, 3, kWidth]: k, k^2 + k_var and k_var
  float* value_panels;  // [width / kWidth, keys, 2, kWidth]: v and v_var
  float* places;        // [keys]: 0, 1, 2, ...
  float* queries;       // [kQueries, 3, features]: q, q_var and q^2, scaled
  float* weights;       // [kQueries, keys]: the scores, then A
  float* terms;         // [kQueries, keys]: s, then A^2 s

  Attention(AttentionSettings s, float* scratch)
      : keys(s.keys), features(s.features), width(s.width), scale(s.scale), is_causal(s.is_causal) {
    const auto padded = [](int64_t size) { return ceil_div(size, kWidth) * kWidth; };
    padded_keys = padded(keys);
    padded_features = padded(features);
    key_panels = scratch;
    value_panels = key_panels + 3 * features * padded_keys;
    places = value_panels + 2 * padded(width) * keys;
    queries = places + padded_keys;
    weights = queries + kQueries * 3 * padded_features;
    terms = weights + kQueries * padded_keys;
    for (int64_t j = 0; j < padded_keys; ++j) places[j] = j;
  }

  // The last key fills the lanes beyond it.
  __attribute__((noinline)) void pack(const Head& head) const {
    for (int64_t j = 0; j < padded_keys; ++j) {
      if (j < keys) {
        for_each_vector(0, features, [&](auto at) UQ_BODY {
          head.k.prefetch_at(j + kAhead, at.index), head.k_var.prefetch_at(j + kAhead, at.index);
          store(queries + at.index, at.load(head.k[j]));
          store(queries + padded_features + at.index, variance_or_zero(at, head.k_var[j]));
        });
        for_each_vector(0, width, [&](auto at) UQ_BODY {
          head.v.prefetch_at(j + kAhead, at.index), head.v_var.prefetch_at(j + kAhead, at.index);
          float* to = value_panels + 2 * (at.index * keys + j * kWidth);
          store(to, at.load(head.v[j])), store(to + kWidth, variance_or_zero(at, head.v_var[j]));
        });
      }
      float* to = key_panels + j / kWidth * kWidth * 3 * features + j % kWidth;
      for (int64_t e = 0; e < features; ++e, to += 3 * kWidth) {
        const float k = queries[e], k_var = queries[padded_features + e];
        to[0] = k, to[kWidth] = k * k + k_var, to[2 * kWidth] = k_var;
      }
    }
  }

  __attribute__((noinline)) void pack_query(const Head& head, int64_t row, int r) const {
    for_each_vector(0, features, [&](auto at) UQ_BODY {
      head.q.prefetch_at(row + kAhead, at.index), head.q_var.prefetch_at(row + kAhead, at.index);
      float* to = queries + r * 3 * padded_features + at.index;
      const Lanes q = at.load(head.q[row]) * scale;
      store(to, q), store(to + padded_features, variance_or_zero(at, head.q_var[row]) * (scale * scale));
      store(to + 2 * padded_features, q * q);
    });
  }

  __attribute__((noinline)) void score(int64_t count) const {
    for (int64_t j = 0; j < count; j += kWidth) {
      Lanes mean[kQueries], var[kQueries];
      UQ_EACH_QUERY mean[r] = var[r] = 0.0f;
      const float* panel = key_panels + j * 3 * features;
      for (int64_t e = 0; e < features; ++e, panel += 3 * kWidth) {
        const Lanes k = load(panel), k_second = load(panel + kWidth), k_var = load(panel + 2 * kWidth);
        UQ_EACH_QUERY {
          const float* q = queries + r * 3 * padded_features + e;
          mean[r] = mean[r] + q[0] * k;
          var[r] = var[r] + q[padded_features] * k_second + q[2 * padded_features] * k_var;
        }
      }
      UQ_EACH_QUERY store(weights + r * padded_keys + j, mean[r]), store(terms + r * padded_keys + j, var[r]);
    }
  }

  // Of the first `count` keys, the query sees `visible`. Returns its top key, or -1 if all are hidden.
  __attribute__((noinline)) int64_t softmax(Array bias, int r, int64_t visible, int64_t count) const {
    float *a = weights + r * padded_keys, *s = terms + r * padded_keys;
    Lanes most = kHidden, most_bias = kHidden, total = 0.0f, top = 0.0f;
    for_each_vector(0, count, [&](auto at) UQ_BODY {
      const Mask sees = load(places + at.index) < float(visible);
      const Lanes b = bias.data ? at.load(floats(bias.data)) : Lanes(0.0f);
      const Lanes x = select(sees, load(a + at.index) + b, kHidden);
      most = max(most, x), most_bias = max(most_bias, select(sees, b, kHidden));
      store(a + at.index, x);
    });
    const float peak = largest(most);
    for (int64_t j = 0; j < count; j += kWidth) {
      const Lanes x = load(a + j), e = pow2((x - peak) * kLog2e);
      top = select(x == peak, load(places + j), top), total = total + e;
      store(a + j, e);
    }
    const float share = 1 / sum(total);
    for (int64_t j = 0; j < count; j += kWidth) {
      const Lanes weight = load(a + j) * share;
      store(a + j, weight), store(s + j, weight * weight * load(s + j));
    }
    return bias.data && largest(most_bias) == kHidden ? -1 : smaller(largest(top), count - 1);
  }

  // The moments of one panel of values.
  __attribute__((noinline)) void average(const float* panel, int64_t count, const int64_t* tops,
                                         Moments<Lanes>* out) const {
    Lanes top[kQueries], shift[kQueries], var[kQueries];
    UQ_EACH_QUERY top[r] = load(panel + (tops[r] < 0 ? 0 : tops[r]) * 2 * kWidth), shift[r] = var[r] = 0.0f;
    for (int64_t j = 0; j < count; ++j) {
      const Lanes v = load(panel + j * 2 * kWidth);
      UQ_EACH_QUERY shift[r] = shift[r] + weights[r * padded_keys + j] * (v - top[r]);
    }
    for (int64_t j = 0; j < count; ++j) {
      const Lanes v = load(panel + j * 2 * kWidth), v_var = load(panel + (2 * j + 1) * kWidth);
      UQ_EACH_QUERY {
        const float a = weights[r * padded_keys + j];
        const Lanes deviation = (v - top[r]) - shift[r];
        var[r] = var[r] + terms[r * padded_keys + j] * deviation * deviation + a * a * v_var;
      }
    }
    UQ_EACH_QUERY out[r] =
        tops[r] < 0 ? Moments<Lanes>{0.0f, 0.0f} : Moments<Lanes>{top[r] + shift[r], var[r]};
  }

  // The queries from `first` to `last`. The last one fills the tile.
  void attend(const Head& head, int64_t first, int64_t last) const {
    const auto visible = [&](int64_t row) { return is_causal ? smaller(row + 1, keys) : keys; };
    const int64_t count = visible(last);
    int64_t tops[kQueries];
    UQ_EACH_QUERY pack_query(head, smaller(first + r, last), r);
    score(count);
    UQ_EACH_QUERY {
      const int64_t row = smaller(first + r, last);
      tops[r] = softmax(head.bias[row], r, visible(row), count);
    }
    for_each_vector(0, width, [&](auto at) UQ_BODY {
      Moments<Lanes> out[kQueries];
      average(value_panels + 2 * at.index * keys, count, tops, out);
      for (int64_t row = first; row <= last; ++row) {
        at.store(head.out_mean[row], out[row - first].mean);
        at.store(head.out_var[row], out[row - first].var);
      }
    });
  }
};

void attention_forward(AttentionInputs means, AttentionInputs variances, Heads bias, Heads out_mean,
                       Heads out_var, AttentionSettings settings, Scratch scratch, int threads) {
  // A worker takes a run of all the heads' queries, so that one head alone also has work for every thread.
  const int64_t heads = settings.heads, queries = settings.queries, rows = settings.batch * heads * queries;
  for_each_range(rows, ceil_div(rows, threads), threads, [=](int64_t worker, int64_t begin, int64_t end) {
    const Attention attention(settings, as_floats(scratch.floats) + worker * scratch.per_worker);
    for (int64_t n = begin / queries; n * queries < end; ++n) {
      const auto own = [&](Heads x) { return Rows{head_of(x, n / heads, n % heads), x.row_stride}; };
      const Head head{own(means.q),     own(variances.q), own(means.k),  own(variances.k), own(means.v),
                      own(variances.v), own(bias),        own(out_mean), own(out_var)};
      attention.pack(head);
      const int64_t start = begin - n * queries, stop = smaller(end - n * queries, queries);
      for (int64_t row = start < 0 ? 0 : start; row < stop; row += kQueries)
        attention.attend(head, row, smaller(row + kQueries, stop) - 1);
    }
  });
}

}  // namespace uq::UQ_ISA

#undef UQ_EACH_QUERY
