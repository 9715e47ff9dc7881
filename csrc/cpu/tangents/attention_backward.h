// The backward pass of attention_jvp.h, on the same strips of queries. It finds their weights A again.
//
// With g and h the gradients of y and y', and C(z) = z - sum A z along the keys:
//
//     U = C(h v^T)      T = g v^T + sum (h v'^T + U C(scores'))      dscores' = A U      dscores = A C(T)
//
//     dq = (dscores k + sum dscores' k') scale      dq' = dscores' k scale      and likewise for the keys
//     dv = A^T g + sum A'^T h                       dv' = A^T h
#pragma once

#include "attention_jvp.h"

namespace uq::UQ_ISA {

void attention_jvp_backward(AttentionGradients a, AttentionSettings settings, int64_t samples, int64_t splits,
                            Scratch scratch, int threads) {
  const int64_t heads = settings.heads, features = settings.features, jobs = settings.batch * heads * splits;
  const float scale = settings.scale;
  for_each_range(jobs, ceil_div(jobs, threads), threads, [=](int64_t worker, int64_t begin, int64_t end) {
    float* room = as_floats(scratch.floats) + worker * scratch.per_worker;
    QueryStrip strip(settings, room);
    float *const A = strip.weights, *const A_dot = strip.weights_dot;
    float *const T = take(room, settings.keys * kWidth), *const U = take(room, settings.keys * kWidth);
    float *const dq = take(room, features * kWidth), *const dq_dot = take(room, features * kWidth);
    StripRows q(features, room), q_dot(features, room), given(settings.width, room);

    for (int64_t n = begin; n < end; ++n) {
      const HeadJob job(n, heads, splits);
      const HeadOperands x = job.operands(a.primals), dx = job.gradients(a.grad_primals);
      const HeadOperands x_dot = job.operands(a.tangents), dx_dot = job.gradients(a.grad_tangents);

      for (int64_t first = job.split * kWidth; first < settings.queries; first += splits * kWidth) {
        strip.move_to(first, settings);
        const int64_t size = strip.keys * kWidth;
        q.pack(x.q, strip);
        strip.score(q.with(x.k), {}, scale, A);
        strip.softmax(job.rows(a.bias), settings.is_causal);
        given.pack(job.rows(a.grad_out), strip);
        strip.score(given.with(x.v), {}, 1, T);
        add_to_keys(strip, A, given, dx.v);
        __builtin_memset(dq, 0, features * kWidth * sizeof(float));

        for (int64_t s = 0; s < samples; ++s) {
          q_dot.pack(x_dot.q, strip, s);
          given.pack(job.rows(a.grad_out_dot), strip, s);
          if (x_dot.v.data) {
            strip.score(given.with(x_dot.v, s), {}, 1, U);
            for (int64_t j = 0; j < size; j += kWidth) store(T + j, load(T + j) + load(U + j));
          }
          add_to_keys(strip, A, given, dx_dot.v, s);
          if (!x_dot.q.data && !x_dot.k.data) continue;

          strip.score(q_dot.with(x.k), q.with(x_dot.k, s), scale, A_dot);
          strip.score(given.with(x.v), {}, 1, U);
          const Lanes score_mean = strip.expected(A_dot), u_mean = strip.expected(U);
          for (int64_t j = 0; j < size; j += kWidth) {
            const Lanes centred = load(A_dot + j) - score_mean, u = load(U + j) - u_mean;
            store(T + j, load(T + j) + u * centred);
            store(A_dot + j, load(A + j) * centred);
            store(U + j, load(A + j) * u * scale);
          }
          add_to_keys(strip, A_dot, given, dx.v);
          add_to_keys(strip, U, q_dot, dx.k);
          add_to_keys(strip, U, q, dx_dot.k, s);
          if (dx.q.data) add_to_queries(strip, U, x_dot.k.at(0, s), x_dot.k.stride, dq);
          if (dx_dot.q.data) {
            __builtin_memset(dq_dot, 0, features * kWidth * sizeof(float));
            add_to_queries(strip, U, x.k.data, x.k.stride, dq_dot);
            unpack_transposed(dq_dot, strip.count, features, dx_dot.q.at(first, s), dx_dot.q.stride);
          }
        }

        strip.through_softmax(T, scale);
        add_to_keys(strip, T, q, dx.k);
        if (dx.q.data) {
          add_to_queries(strip, T, x.k.data, x.k.stride, dq);
          unpack_transposed(dq, strip.count, features, dx.q.at(first), dx.q.stride);
        }
      }
    }
  });
}

}  // namespace uq::UQ_ISA
