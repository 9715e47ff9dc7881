// The backward pass of attention moments, a strip of queries at a time. Compiled once per instruction set.
//
// A is the softmax, s the variance of the scores, and d_j = v_j - mean the deviation of key j's value.
// With g and h the gradients of the mean and of the variance, and a dot for a sum along a value:
//
//     c_j = 2 A_j^2 s_j h d_j      G = g - sum c_j      dv_j = A_j G + c_j      ds_j = A_j^2 (h . d_j^2)
//     dA_j = G . d_j + 2 A_j (h . v_var_j + s_j (h . d_j^2))
//
// As in attention.h, a deviation is formed as (v_j - v_top) - shift, where top is the query's heaviest key.
// The two terms of dv_top would cancel too. But the dv_j add up to g, so it is formed from the other keys'.
#include "../strips.h"
#include "kernels.h"

namespace uq::UQ_ISA {
namespace {

// The loops below keep the sums of so many queries or keys in registers. A last tile repeats its last one.
constexpr int kTile = kNativeWidth == 16 ? 4 : 2;
#define UQ_EACH_OF_TILE UQ_UNROLLED(int t = 0; t < kTile; ++t)

// A vector as wide as a value for each query of the strip, in two layouts.
struct ByQuery {
  float *rows, *transposed;  // [kWidth, stride] and [width, kWidth]

  ByQuery(int64_t stride, float*& room)
      : rows(take(room, kWidth * stride)), transposed(take(room, kWidth * stride)) {}
};

// All of the backward pass that reads the deviations.
struct Deviations {
  const QueryStrip& strip;
  int64_t stride;  // The width of a value, in whole vectors.
  ByQuery top, shift, G, h;
  float* value_panels;    // [width / kWidth, keys, kWidth]
  float *others, *terms;  // [keys, kWidth]: A and A^2 s, each with a zero for the top key

  Deviations(const QueryStrip& strip, int64_t keys, float*& room)
      : strip(strip),
        stride(ceil_div(strip.width, kWidth) * kWidth),
        top(stride, room),
        shift(stride, room),
        G(stride, room),
        h(stride, room),
        value_panels(take(room, keys * stride)),
        others(take(room, keys * kWidth)),
        terms(take(room, keys * kWidth)) {}

  // Finds each query's top value, shift and G, and adds the top key's gradient to `dv`, if that is wanted.
  __attribute__((noinline)) void prepare(HeadRows v, const float* s, HeadRows grad_mean, HeadRows grad_var,
                                         HeadRows dv) const {
    const float* A = strip.weights;
    Lanes most = 0.0f, place = 0.0f, other_weights = 0.0f, other_terms = 0.0f;
    for (int64_t j = 0; j < strip.keys; ++j) {
      const Lanes a = load(A + j * kWidth);
      place = select(most < a, float(j), place), most = select(most < a, a, most);
    }
    for (int64_t j = 0; j < strip.keys; ++j) {
      const Lanes a = select(place == float(j), 0.0f, load(A + j * kWidth)),
                  term = a * a * load(s + j * kWidth);
      store(others + j * kWidth, a), store(terms + j * kWidth, term);
      other_weights = other_weights + a, other_terms = other_terms + term;
    }
    float places[kWidth], rest[kWidth], rest_terms[kWidth];
    store(places, place), store(rest, other_weights), store(rest_terms, other_terms);
    int64_t tops[kWidth];
    for (int r = 0; r < kWidth; ++r) tops[r] = smaller(places[r], strip.keys - 1);
    pack_panels<kWidth>(floats(v.data), v.stride, strip.keys, strip.width, value_panels);

    for_each_vector(0, strip.width, [&](auto at) UQ_BODY {
      const float* panel = value_panels + at.index * strip.keys;
      for (int64_t first = 0; first < strip.count; first += kTile) {
        int64_t r[kTile];
        Lanes own_top[kTile], own_shift[kTile], weighted[kTile];
        UQ_EACH_OF_TILE {
          r[t] = smaller(first + t, strip.count - 1);
          own_top[t] = load(panel + tops[r[t]] * kWidth), own_shift[t] = weighted[t] = 0.0f;
        }
        for (int64_t j = 0; j < strip.keys * kWidth; j += kWidth) {
          UQ_EACH_OF_TILE {
            const Lanes gap = load(panel + j) - own_top[t];
            own_shift[t] = own_shift[t] + A[j + r[t]] * gap;
            weighted[t] = weighted[t] + terms[j + r[t]] * gap;
          }
        }
        UQ_EACH_OF_TILE if (first + t < strip.count) {
          const int64_t row = strip.first + r[t], to = r[t] * stride + at.index, key = tops[r[t]];
          const float weight = A[key * kWidth + r[t]], term = weight * weight * s[key * kWidth + r[t]];
          const Lanes own_g = at.load(floats(grad_mean.at(row))), own_h = at.load(floats(grad_var.at(row)));
          const Lanes c_others = 2.0f * own_h * (weighted[t] - rest_terms[r[t]] * own_shift[t]);
          const Lanes c_all = c_others - 2.0f * own_h * (term * own_shift[t]);
          store(top.rows + to, own_top[t]), store(shift.rows + to, own_shift[t]);
          store(G.rows + to, own_g - c_all), store(h.rows + to, own_h);
          if (dv.data) add_to(at, floats(dv.at(key)), weight * own_g + rest[r[t]] * c_all - c_others);
        }
      }
    });
    for (ByQuery x : {top, shift, G, h})
      pack_transposed(x.rows, stride, strip.count, strip.width, x.transposed);
  }

  // The gradients of all keys but each query's top one.
  __attribute__((noinline)) void add_to_values(HeadRows dv) const {
    for_each_vector(0, strip.width, [&](auto at) UQ_BODY {
      for (int64_t first = 0; first < strip.keys; first += kTile) {
        int64_t j[kTile];
        Lanes v[kTile], total[kTile];
        UQ_EACH_OF_TILE {
          j[t] = smaller(first + t, strip.keys - 1) * kWidth;
          v[t] = load(value_panels + at.index * strip.keys + j[t]), total[t] = 0.0f;
        }
        for (int64_t r = 0, i = at.index; r < strip.count; ++r, i += stride) {
          const Lanes twice_h = 2.0f * load(h.rows + i);
          UQ_EACH_OF_TILE {
            const Lanes d = (v[t] - load(top.rows + i)) - load(shift.rows + i);
            total[t] = total[t] + others[j[t] + r] * load(G.rows + i) + terms[j[t] + r] * (twice_h * d);
          }
        }
        UQ_EACH_OF_TILE if (first + t < strip.keys) add_to(at, floats(dv.at(first + t)), total[t]);
      }
    });
  }

  // Writes G . d and h . d^2, each [keys, kWidth].
  __attribute__((noinline)) void project(HeadRows v, float* linear, float* square) const {
    for (int64_t first = 0; first < strip.keys; first += kTile) {
      int64_t j[kTile];
      Lanes by_g[kTile], by_h[kTile];
      UQ_EACH_OF_TILE j[t] = smaller(first + t, strip.keys - 1), by_g[t] = by_h[t] = 0.0f;
      for (int64_t c = 0, i = 0; c < strip.width; ++c, i += kWidth) {
        UQ_EACH_OF_TILE {
          const Lanes d =
              (v.data[j[t] * v.stride + c] - load(top.transposed + i)) - load(shift.transposed + i);
          by_g[t] = by_g[t] + load(G.transposed + i) * d;
          by_h[t] = by_h[t] + load(h.transposed + i) * d * d;
        }
      }
      UQ_EACH_OF_TILE store(linear + j[t] * kWidth, by_g[t]), store(square + j[t] * kWidth, by_h[t]);
    }
  }
};

// dq = a^T k, if it is wanted. `panel` is scratch.
void to_queries(const QueryStrip& strip, const float* a, HeadRows k, float* panel, HeadRows dq) {
  if (!dq.data) return;
  __builtin_memset(panel, 0, strip.features * kWidth * sizeof(float));
  add_to_queries(strip, a, k.data, k.stride, panel);
  unpack_transposed(panel, strip.count, strip.features, dq.at(strip.first), dq.stride);
}

}  // namespace

void attention_backward(AttentionMomentGradients a, AttentionSettings settings, int64_t splits,
                        Scratch scratch, int threads) {
  const int64_t heads = settings.heads, features = settings.features, jobs = settings.batch * heads * splits;
  const float scale = settings.scale;
  for_each_range(jobs, ceil_div(jobs, threads), threads, [=](int64_t worker, int64_t begin, int64_t end) {
    float* room = as_floats(scratch.floats) + worker * scratch.per_worker;
    QueryStrip strip(settings, room);
    const Deviations deviations(strip, settings.keys, room);
    float *const A = strip.weights, *const s = strip.weights_dot,
                 *const panel = take(room, features * kWidth);
    float *const dA = take(room, settings.keys * kWidth), *const ds = take(room, settings.keys * kWidth);
    float* const of_values = take(room, settings.keys * kWidth);
    StripRows q(features, room), q_var(features, room), q_square(features, room);
    StripRows given(settings.width, room);

    for (int64_t n = begin; n < end; ++n) {
      const HeadJob job(n, heads, splits);
      const HeadOperands x = job.operands(a.means), dx = job.gradients(a.grad_means);
      const HeadOperands var = job.operands(a.variances), dvar = job.gradients(a.grad_variances);
      const HeadOperands square = job.operands(a.squares), dsquare = job.gradients(a.grad_squares);
      const HeadRows g = job.rows(a.grad_mean), h = job.rows(a.grad_var);

      for (int64_t first = job.split * kWidth; first < settings.queries; first += splits * kWidth) {
        strip.move_to(first, settings);
        const int64_t size = strip.keys * kWidth;
        q.pack(x.q, strip);
        strip.score(q.with(x.k), {}, scale, A);
        strip.softmax(job.rows(a.bias), settings.is_causal);

        if (var.q.data || var.k.data) {
          q_var.pack(var.q, strip), q_square.pack(square.q, strip);
          strip.score(q_var.with(square.k), q_square.with(var.k), scale * scale, s);
          deviations.prepare(x.v, s, g, h, dx.v);
          if (dx.v.data) deviations.add_to_values(dx.v);
          deviations.project(x.v, dA, ds);
          for (int64_t j = 0; j < size; j += kWidth) {
            const Lanes weight = load(A + j), spread = weight * load(ds + j);
            store(dA + j, load(dA + j) + 2.0f * load(s + j) * spread);
            store(ds + j, weight * spread * (scale * scale));
          }
          add_to_keys(strip, ds, q_var, dsquare.k);
          add_to_keys(strip, ds, q_square, dvar.k);
          to_queries(strip, ds, square.k, panel, dvar.q);
          to_queries(strip, ds, var.k, panel, dsquare.q);
        } else {
          given.pack(g, strip);
          strip.score(given.with(x.v), {}, 1, dA);
          add_to_keys(strip, A, given, dx.v);
        }

        if (var.v.data) {
          given.pack(h, strip);
          strip.score(given.with(var.v), {}, 2, of_values);
          for (int64_t j = 0; j < size; j += kWidth) {
            const Lanes weight = load(A + j);
            store(dA + j, load(dA + j) + weight * load(of_values + j));
            store(of_values + j, weight * weight);
          }
          add_to_keys(strip, of_values, given, dvar.v);
        }

        strip.through_softmax(dA, scale);
        add_to_keys(strip, dA, q, dx.k);
        to_queries(strip, dA, x.k, panel, dx.q);
      }
    }
  });
}

}  // namespace uq::UQ_ISA
