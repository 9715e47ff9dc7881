// Attention and its S tangents. With A = softmax(q k^T scale + bias):
//
//     scores' = (q' k^T + q k'^T) scale      A' = A (scores' - sum A scores')      y' = A' v + A v'
//
// A strip of queries finds its A once, and each tangent then goes through its four products in cache.
#pragma once

#include "../strips.h"
#include "kernels.h"

namespace uq::UQ_ISA {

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
