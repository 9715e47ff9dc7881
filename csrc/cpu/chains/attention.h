// Attention's backward pass for several outputs at once, as a step of a chain and as a kernel of its own.
// With A = softmax(q k^T scale + bias), and g the gradient of A v:
//
//     v' = A^T g      A' = g v^T      s' = A (A' - sum A A') scale      q' = s' k      k' = s'^T q
//
// A block of queries lies along the lanes, so a softmax needs no step across them. All outputs share its A,
// which is found again from q and k.
#pragma once

#include "../../math/moments.h"
#include "step.h"

namespace uq::UQ_ISA {

// A dense matrix for each output, `stride` floats apart.
struct ByOutput {
  float* data;
  int64_t stride;

  UQ_INLINE float* of(int64_t output) const { return data + output * stride; }
};

struct HeadBackward {
  static constexpr float kHidden = -__builtin_inff();
  static constexpr int64_t kBlock = kAttentionBlock;
  static_assert(kBlock % kWidth == 0);

  AttentionSettings s;
  int64_t outputs;
  float* room;

  static int64_t workspace(int64_t keys, int64_t features, int64_t width) {
    return (2 * keys + (features > width ? features : width)) * kBlock;
  }

  __attribute__((noinline)) void run(Panel q, Panel k, Panel v, Panel bias, ByOutput g, ByOutput to_q,
                                     ByOutput to_k, ByOutput to_v) const {
    const int64_t features = s.features, width = s.width;
    for (int64_t n = 0; n < outputs; ++n) {
      clear(to_q.of(n), s.queries * features);
      clear(to_k.of(n), s.keys * features);
      clear(to_v.of(n), s.keys * width);
    }
    const auto [start, stop] = live_rows(g.data, outputs, g.stride, s.queries, width);
    for (int64_t first = start; first < stop; first += kBlock) {
      const int64_t count = smaller(kBlock, stop - first), lanes = whole_panels(count);
      const int64_t keys = s.is_causal ? smaller(first + count, s.keys) : s.keys;
      // The first two are [keys, lanes]. No product reads the lanes past the last query.
      float *weights = room, *scores = weights + keys * lanes, *panel = scores + keys * lanes;
      const auto pair_up = [&](Panel by_key, Panel by_query, int64_t depth, float* out) {
        transpose_into(by_query, count, depth, panel, lanes);
        const int64_t columns = ceil_div(count, kNativeWidth) * kNativeWidth;
        multiply_into(keys, columns, {{by_key.data, by_key.stride, 1}, {panel, lanes}, depth}, out, lanes);
      };

      const Panel own_q{q.data + first * q.stride, q.stride};
      pair_up(k, own_q, features, weights);
      if (bias.data)
        transpose_into({bias.data + first * bias.stride, bias.stride}, count, keys, scores, lanes);
      softmax(weights, bias.data ? scores : nullptr, first, keys, lanes);
      for (int64_t n = 0; n < outputs; ++n) {
        const Panel own_g{g.of(n) + first * width, width};
        pair_up(v, own_g, width, scores);
        pull_softmax(weights, scores, keys, lanes);
        multiply_into(count, features, {{scores, 1, lanes}, k, keys}, to_q.of(n) + first * features,
                      features);
        multiply_into(keys, features, {{scores, lanes, 1}, own_q, count}, to_k.of(n), features, true);
        multiply_into(keys, width, {{weights, lanes, 1}, own_g, count}, to_v.of(n), width, true);
      }
    }
  }

  // A query that may see no key gets zeros.
  void softmax(float* weights, const float* bias, int64_t first, int64_t keys, int64_t lanes) const {
    const int64_t end = keys * lanes;
    const float scale = s.scale;
    for (int64_t strip = 0; strip < lanes; strip += kWidth) {
      Lanes place, top = kHidden, total = 0.0f;
      for (int lane = 0; lane < kWidth; ++lane) place.v[lane / kNativeWidth][lane % kNativeWidth] = lane;
      for (int64_t j = 0, i = strip; i < end; ++j, i += lanes) {
        Lanes x = load(weights + i) * scale;
        if (bias) x = x + load(bias + i);
        if (s.is_causal) x = select(place < float(j - first - strip), kHidden, x);
        top = max(top, x);
        store(weights + i, x);
      }
      top = select(top == kHidden, 0.0f, top);
      for (int64_t i = strip; i < end; i += lanes) {
        const Lanes e = pow2((load(weights + i) - top) * kLog2e);
        total = total + e;
        store(weights + i, e);
      }
      const Lanes share = rcp(select(total == 0.0f, 1.0f, total));
      for (int64_t i = strip; i < end; i += lanes) store(weights + i, load(weights + i) * share);
    }
  }

  void pull_softmax(const float* weights, float* grads, int64_t keys, int64_t lanes) const {
    const int64_t end = keys * lanes;
    const float scale = s.scale;
    for (int64_t strip = 0; strip < lanes; strip += kWidth) {
      Lanes expected = 0.0f;
      for (int64_t i = strip; i < end; i += lanes) expected = expected + load(weights + i) * load(grads + i);
      for (int64_t i = strip; i < end; i += lanes) {
        store(grads + i, load(weights + i) * (load(grads + i) - expected) * scale);
      }
    }
  }
};

struct AttentionStep {
  int64_t heads, queries, keys, features, width, is_causal;
  struct {
    int64_t example, head, row;
  } strides[4];  // Of q, k, v and the bias.

  int64_t workspace(BackwardChain) const { return HeadBackward::workspace(keys, features, width); }

  void run(const ExampleGroup& at) const {
    const AttentionSettings s{at.count,      heads, queries, keys, features, width, float(at.step->number),
                              is_causal != 0};
    const HeadBackward head{s, at.outputs(), at.workspace};
    for (int64_t b = 0; b < at.count; ++b) {
      for (int64_t h = 0; h < heads; ++h) {
        const auto operand = [&](int n) {
          const float* all = at.operand(n, strides[n].example);
          return Panel{all ? all + b * strides[n].example + h * strides[n].head : nullptr, strides[n].row};
        };
        const auto value = [&](const float* all, int64_t size) {
          return ByOutput{const_cast<float*>(all) + (b * at.outputs() * heads + h) * size, heads * size};
        };
        head.run(operand(0), operand(1), operand(2), operand(3), value(at.in(), queries * width),
                 value(at.out(0), queries * features), value(at.out(1), keys * features),
                 value(at.out(2), keys * width));
      }
    }
  }
};

// Copies rows of any dtype.
__attribute__((noinline)) inline void copy_rows(Array from, int64_t from_stride, int64_t rows,
                                                int64_t columns, Array to, int64_t to_stride) {
  for (int64_t r = 0; r < rows; ++r) {
    const Array in = offset(from, r * from_stride), out = offset(to, r * to_stride);
    for_each_vector(0, columns, [=](auto at) UQ_BODY { at.store(out, at.load(in)); });
  }
}

// Each head is copied to dense float32, as rows that lie far apart would collide in the cache.
void attention_vjp(AttentionInputs inputs, Heads bias, Heads grads, AttentionInputs results,
                   AttentionSettings s, int64_t outputs, Scratch scratch, int threads) {
  const int64_t jobs = s.batch * s.heads;
  for_each_range(jobs, ceil_div(jobs, threads), threads, [=](int64_t worker, int64_t begin, int64_t end) {
    const Heads from[] = {inputs.q, inputs.k, inputs.v, grads}, to[] = {results.q, results.k, results.v};
    const int64_t rows[] = {s.queries, s.keys, s.keys, s.queries};
    const int64_t columns[] = {s.features, s.features, s.width, s.width};
    const HeadBackward head{s, outputs, as_floats(scratch.floats) + worker * scratch.per_worker};
    // Those of q, k, v and g, and then of the three results.
    ByOutput copies[7];
    float* next = head.room + HeadBackward::workspace(s.keys, s.features, s.width);
    for (int n = 0; n < 7; ++n) {
      copies[n] = {next, rows[n % 4] * columns[n % 4]};
      next = copies[n].of(n < 3 ? 1 : outputs);
    }

    for (int64_t job = begin; job < end; ++job) {
      const auto own = [&](Heads x, int64_t output) {
        return offset(head_of(x, job / s.heads, job % s.heads), output * x.sample_stride);
      };
      for (int n = 0; n < 4; ++n) {
        for (int64_t k = 0; k < (n < 3 ? 1 : outputs); ++k) {
          copy_rows(own(from[n], k), from[n].row_stride, rows[n], columns[n], floats(copies[n].of(k)),
                    columns[n]);
        }
      }
      head.run({copies[0].data, s.features}, {copies[1].data, s.features}, {copies[2].data, s.width},
               {as_floats(own(bias, 0)), bias.row_stride}, copies[3], copies[4], copies[5], copies[6]);
      for (int n = 0; n < 3; ++n) {
        for (int64_t k = 0; k < outputs; ++k) {
          copy_rows(floats(copies[4 + n].of(k)), columns[n], rows[n], columns[n], own(to[n], k),
                    to[n].row_stride);
        }
      }
    }
  });
}

}  // namespace uq::UQ_ISA
