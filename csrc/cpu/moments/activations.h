// The loops of every activation's moments. Backward recomputes from the inputs.
#pragma once

#include "../../math/activations.h"
#include "../loops.h"
#include "kernels.h"

namespace uq::UQ_ISA {

UQ_INLINE Mask valid(Lanes mu, Lanes v) { return (mu == mu) & (v >= 0.0f); }

// A formula is long, so this loop is compiled once for all its callers. `out_var` may be `var`.
template <class Activation>
__attribute__((noinline)) void activate(Activation f, Array mean, Array var, Array out_mean, Array out_var,
                                        float var_scale, int64_t begin, int64_t end) {
  for_each_vector(begin, end, [&](auto at) UQ_BODY {
    const Lanes mu = at.load(mean), v = at.load(var) * var_scale;
    const Moments<Lanes> out = f.moments(mu, v);
    at.store(out_mean, nan_unless(valid(mu, v), out.mean));
    at.store(out_var, nan_unless(valid(mu, v), max(out.var, 0.0f)));
  });
}

template <class Activation>
void moments_forward(Activation f, MomentArrays in, MomentArrays out, float var_scale, int64_t size,
                     int threads) {
  for_each_range(size, kTaskSize, threads, [=](int64_t, int64_t begin, int64_t end) {
    activate(f, in.mean, in.var, out.mean, out.var, var_scale, begin, end);
  });
}

template <class Activation>
void moments_backward(Activation f, MomentArrays in, MomentArrays grad_out, MomentArrays grad_in,
                      Array scale_sums, float var_scale, int64_t size, int threads) {
  for_each_range(size, kTaskSize, threads, [=](int64_t task, int64_t begin, int64_t end) {
    Lanes scale_sum = 0.0f;
    for_each_vector(begin, end, [&](auto at) UQ_BODY {
      const Lanes mu = at.load(in.mean), unscaled = at.load(in.var), v = unscaled * var_scale;
      const Gradients<Lanes> d = f.gradients(mu, v);
      const Lanes gm = nan_unless(valid(mu, v), at.load(grad_out.mean)), gv = at.load(grad_out.var);
      const Lanes grad_v = gm * d.mean_by_var + gv * d.var_by_var;
      at.store(grad_in.mean, gm * d.mean_by_mean + gv * d.var_by_mean);
      at.store(grad_in.var, grad_v * var_scale);
      scale_sum = scale_sum + grad_v * unscaled;
    });
    if (scale_sums.data) static_cast<float*>(scale_sums.data)[task] = sum(scale_sum);
  });
}

void activation_forward(int activation, float parameter, MomentArrays in, MomentArrays out, float var_scale,
                        int64_t size, int threads) {
  with_activation(activation, parameter,
                  [&](auto f) { moments_forward(f, in, out, var_scale, size, threads); });
}

// In place, on a block of a matrix.
void activate_rows(int activation, MomentArrays moments, int64_t stride, int64_t rows, int64_t columns) {
  with_activation(activation, 0, [&](auto f) {
    for (int64_t start = 0; start < rows * stride; start += stride) {
      activate(f, moments.mean, moments.var, moments.mean, moments.var, 1, start, start + columns);
    }
  });
}

void activation_backward(int activation, float parameter, MomentArrays in, MomentArrays grad_out,
                         MomentArrays grad_in, Array scale_sums, float var_scale, int64_t size, int threads) {
  with_activation(activation, parameter, [&](auto f) {
    moments_backward(f, in, grad_out, grad_in, scale_sums, var_scale, size, threads);
  });
}

}  // namespace uq::UQ_ISA
