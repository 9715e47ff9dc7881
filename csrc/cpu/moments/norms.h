// LayerNorm (`centered`) and RMSNorm moments, a row at a time. A row is read from memory once, and again
// from cache; backward recomputes its statistics, which is cheaper than keeping them.
#pragma once

#include "../row.h"
#include "kernels.h"

namespace uq::UQ_ISA {

template <class At>
UQ_INLINE Lanes load_variance(At at, Array a) {
  const Lanes v = at.load(a);
  return nan_unless(v >= 0.0f, v);
}

struct Norm : NormParameters {
  int64_t width;
  Shares k;

  UQ_INLINE Norm(NormParameters parameters, int64_t width)
      : NormParameters(parameters), width(width), k(width, centered) {}

  // One row. `y_var` may be `v`.
  UQ_INLINE void apply(Array mu, Array v, Array y_mean, Array y_var) const {
    const bool plain = all_float32(mu, v, weight, bias, weight_var, bias_var);
    const Row row(plain, mu, v, width, var_scale, eps, centered, k);
    for_each_vector(plain, 0, width, [&](auto at) UQ_BODY {
      prefetch(mu, width + at.index), prefetch(v, width + at.index);
      const Lanes m_hat = row.m_hat(at.load(mu)), v_hat = row.v_hat(at.load(v));
      const Lanes gamma = load_or(at, weight, 1);
      Lanes spread = gamma * gamma * v_hat;
      if (weight_var.data) spread = spread + load_variance(at, weight_var) * (v_hat + m_hat * m_hat);
      if (bias_var.data) spread = spread + load_variance(at, bias_var);
      at.store(y_mean, gamma * m_hat + load_or(at, bias, 0));
      at.store(y_var, spread);
    });
  }
};

void norm_forward(MomentArrays in, MomentArrays out, NormParameters parameters, int64_t rows, int64_t width,
                  int threads) {
  const Norm norm(parameters, width);
  for_each_range(rows, ceil_div(2 * kTaskSize, width), threads, [=](int64_t, int64_t begin, int64_t end) {
    for (int64_t start = begin * width; start < end * width; start += width)
      norm.apply(offset(in.mean, start), offset(in.var, start), offset(out.mean, start),
                 offset(out.var, start));
  });
}

void norm_backward(MomentArrays in, MomentArrays grad_out, MomentArrays grad_in, NormParameters norm,
                   NormSums totals, int64_t rows, int64_t width, int64_t tasks, int threads) {
  const bool plain = all_float32(in.mean, in.var, norm.weight, norm.weight_var);
  const Shares k(width, norm.centered);
  for_each_range(
      rows, rows > 0 ? ceil_div(rows, tasks) : 1, threads, [=](int64_t task, int64_t begin, int64_t end) {
        const Array d_gamma = offset(totals.weight, task * width), d_beta = offset(totals.bias, task * width);
        const Array d_gamma_var = offset(totals.weight_var, task * width),
                    d_beta_var = offset(totals.bias_var, task * width);
        double scale_sum = 0;
        for (int64_t start = begin * width; start < end * width; start += width) {
          const Array mu = offset(in.mean, start), v = offset(in.var, start);
          const Array g_mean = offset(grad_out.mean, start), g_var = offset(grad_out.var, start);
          const Array d_mu = offset(grad_in.mean, start), d_v = offset(grad_in.var, start);
          const Row row(plain, mu, v, width, norm.var_scale, norm.eps, norm.centered, k);

          // The normalized moments and the gradients that reach them.
          struct Normalized {
            Lanes m_hat, v_hat, gm, gv, gamma, grad_m_hat, grad_v_hat;
          };
          const auto normalized = [&](auto at) UQ_BODY {
            const Lanes m_hat = row.m_hat(at.load(mu)), gm = at.load(g_mean), gv = at.load(g_var);
            const Lanes gamma = load_or(at, norm.weight, 1);
            const Lanes spread = norm.weight_var.data ? gv * load_variance(at, norm.weight_var) : Lanes(0.0f);
            return Normalized{at.inside(m_hat),
                              row.v_hat(at.load(v)),
                              gm,
                              gv,
                              gamma,
                              gm * gamma + 2.0f * spread * at.inside(m_hat),
                              gv * gamma * gamma + spread};
          };

          float means[3];
          row_means(plain, width, means, [&](auto at, Lanes* sums) UQ_BODY {
            const Normalized n = normalized(at);
            sums[0] = sums[0] + n.grad_m_hat;
            sums[1] = sums[1] + n.grad_v_hat;
            sums[2] = sums[2] + n.grad_m_hat * n.m_hat + 2.0f * n.grad_v_hat * n.v_hat;
            add_to(at, d_gamma, n.gm * n.m_hat + 2.0f * n.gv * n.gamma * n.v_hat);
            add_to(at, d_beta, n.gm);
            add_to(at, d_gamma_var, n.gv * (n.v_hat + n.m_hat * n.m_hat));
            add_to(at, d_beta_var, n.gv);
          });

          const float common_m = norm.centered ? means[0] : 0,
                      common_v = k.k3 * means[1] - 0.5f * k.k1 * means[2];
          const float through_rho = means[2];
          float scale_mean[1];
          row_means(plain, width, scale_mean, [&](auto at, Lanes* sums) UQ_BODY {
            prefetch(mu, width + at.index), prefetch(v, width + at.index);
            prefetch(g_mean, width + at.index), prefetch(g_var, width + at.index);
            const Normalized n = normalized(at);
            const Lanes grad_v = (n.grad_v_hat * k.k2 + common_v) * (row.rho * row.rho);
            sums[0] = sums[0] + grad_v * at.load(v);
            at.store(d_mu, (n.grad_m_hat - common_m - n.m_hat * through_rho) * row.rho);
            at.store(d_v, grad_v * norm.var_scale);
          });
          scale_sum += double(scale_mean[0]) * width;
        }
        if (totals.var_scale.data) static_cast<float*>(totals.var_scale.data)[task] = scale_sum;
      });
}

}  // namespace uq::UQ_ISA
