// Attention in a backward chain. With A = softmax(q k^T scale + bias), and g the gradient of A v:
//
//     v' = A^T g      A' = g v^T      s' = A (A' - sum A A') scale      q' = s' k      k' = s'^T q
//
// The queries lie along the lanes, so a softmax needs no step across them. All outputs share a head's A.
#pragma once

#include "../../math/moments.h"
#include "step.h"

namespace uq::UQ_ISA {

struct AttentionStep {
  static constexpr float kHidden = -__builtin_inff();

  int64_t heads, queries, keys, features, width, is_causal;
  struct {
    int64_t example, head, row;
  } strides[4];  // Of q, k, v and the bias.

  int64_t lanes() const { return whole_panels(queries); }
  int64_t deepest() const { return features > width ? features : width; }
  int64_t workspace(BackwardChain) const { return (2 * keys + deepest()) * lanes(); }

  void run(const ExampleGroup& at) const {
    // The first two are [keys, lanes]. No product reads the lanes past the last query.
    float *weights = at.workspace, *scores = weights + keys * lanes(), *panel = scores + keys * lanes();
    const float scale = at.step->number;
    clear(at.workspace, workspace(at.chain));
    for (int64_t b = 0; b < at.count; ++b) {
      for (int64_t h = 0; h < heads; ++h) {
        const auto own = [&](int n) {
          const float* all = at.operand(n, strides[n].example);
          return Panel{all ? all + b * strides[n].example + h * strides[n].head : nullptr, strides[n].row};
        };
        const Panel q = own(0), k = own(1), v = own(2), bias = own(3);
        pair_up(k, q, features, panel, weights);
        if (bias.data) transpose_into(bias, queries, keys, scores, lanes());
        softmax(weights, scale, bias.data ? scores : nullptr);

        for (int64_t n = b * at.outputs(); n < (b + 1) * at.outputs(); ++n) {
          const int64_t head = n * heads + h;
          const Panel g{at.in() + head * queries * width, width};
          pair_up(v, g, width, panel, scores);
          pull_softmax(weights, scale, scores);
          multiply_into(queries, features, {{scores, 1, lanes()}, k, keys},
                        at.out(0) + head * queries * features, features);
          multiply_into(keys, features, {{scores, lanes(), 1}, q, queries},
                        at.out(1) + head * keys * features, features);
          multiply_into(keys, width, {{weights, lanes(), 1}, g, queries}, at.out(2) + head * keys * width,
                        width);
        }
      }
    }
  }

  // out[keys, queries] = by_key by_query^T
  void pair_up(Panel by_key, Panel by_query, int64_t depth, float* panel, float* out) const {
    transpose_into(by_query, queries, depth, panel, lanes());
    const int64_t columns = ceil_div(queries, kNativeWidth) * kNativeWidth;
    multiply_into(keys, columns, {{by_key.data, by_key.stride, 1}, {panel, lanes()}, depth}, out, lanes());
  }

  // A query that may see no key gets zeros.
  void softmax(float* weights, float scale, const float* bias) const {
    const int64_t stride = lanes(), end = keys * stride;
    for (int64_t first = 0; first < stride; first += kWidth) {
      Lanes place, top = kHidden, total = 0.0f;
      for (int lane = 0; lane < kWidth; ++lane) place.v[lane / kNativeWidth][lane % kNativeWidth] = lane;
      for (int64_t j = 0, i = first; i < end; ++j, i += stride) {
        Lanes x = load(weights + i) * scale;
        if (bias) x = x + load(bias + i);
        if (is_causal) x = select(place < float(j - first), kHidden, x);
        top = max(top, x);
        store(weights + i, x);
      }
      top = select(top == kHidden, 0.0f, top);
      for (int64_t i = first; i < end; i += stride) {
        const Lanes e = pow2((load(weights + i) - top) * kLog2e);
        total = total + e;
        store(weights + i, e);
      }
      const Lanes share = rcp(select(total == 0.0f, 1.0f, total));
      for (int64_t i = first; i < end; i += stride) store(weights + i, load(weights + i) * share);
    }
  }

  void pull_softmax(const float* weights, float scale, float* grads) const {
    const int64_t stride = lanes(), end = keys * stride;
    for (int64_t first = 0; first < stride; first += kWidth) {
      Lanes expected = 0.0f;
      for (int64_t i = first; i < end; i += stride) expected = expected + load(weights + i) * load(grads + i);
      for (int64_t i = first; i < end; i += stride) {
        store(grads + i, load(weights + i) * (load(grads + i) - expected) * scale);
      }
    }
  }
};

}  // namespace uq::UQ_ISA
