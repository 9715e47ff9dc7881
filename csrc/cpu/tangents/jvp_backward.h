// The backward passes of jvp.h. Below, g is the gradient of the value y, and h that of a tangent y'.
//
// A tangent's gradient is the transposed Jacobian on its h. The gradient of x is that on g, plus a term of
// the second derivative from each tangent. Those terms are summed in cache, so each tangent is read once.
#pragma once

#include "../../math/activations.h"
#include "../row.h"
#include "kernels.h"
#include "row_top.h"

namespace uq::UQ_ISA {

UQ_INLINE bool is_plain(JvpGradients a) {
  return all_float32(a.input.value, a.input.tangents, a.grad_output.value, a.grad_output.tangents);
}

template <class At>
UQ_INLINE void store_if_wanted(At at, Array a, Lanes x) {
  if (a.data) at.store(a, x);
}

// The tangents' share of one chunk: writes their gradients, and adds up sum h x' in `through_slope`.
__attribute__((noinline)) inline void pull_tangents(JvpGradients a, Array bias_dot, Array bias_sums,
                                                    JvpSizes n, Chunk chunk, const float* slopes,
                                                    float* through_slope) {
  const bool plain = is_plain(a) && all_float32(bias_dot);
  const int64_t size = n.rows * n.width;
  for (int64_t sample = 0; sample < n.samples; ++sample) {
    const Array shift = offset(bias_dot, sample * n.width + chunk.column);
    const Array d_shift = offset(bias_sums, sample * n.width + chunk.column);
    for (int64_t first = 0; first < chunk.size; first += chunk.columns) {
      const int64_t start = sample * size + chunk.start + first;
      const Array in = offset(a.input.tangents, start), given = offset(a.grad_output.tangents, start);
      const Array out = offset(a.grad_input.tangents, start);
      for_each_vector(plain, 0, chunk.columns, [&](auto at) UQ_BODY {
        prefetch(in, size + at.index), prefetch(given, size + at.index);
        const Lanes h = at.load(given), pulled = h * load(slopes + first + at.index);
        store_if_wanted(at, out, pulled);
        add_to(at, d_shift, pulled);
        add_to(at, floats(through_slope + first), h * (at.load(in) + load_or(at, shift, 0)));
      });
    }
  }
}

// dx' = f' h      dx = f' g + f'' sum h x'
template <class Activation>
void point_jvp_backward(Activation f, JvpGradients a, Array bias_dot, Array bias_sums, JvpSizes n,
                        int64_t groups, int threads) {
  for_each_chunk(n.rows, n.width, ceil_div(n.rows, groups), threads, [=](int64_t group, Chunk chunk) UQ_BODY {
    alignas(64) float slopes[kChunk + kWidth], curvatures[kChunk + kWidth], through_slope[kChunk + kWidth];
    for_each_vector(0, chunk.size, [&](auto at) UQ_BODY {
      const Lanes x = at.load(offset(a.input.value, chunk.start));
      store(slopes + at.index, f.point(x).slope);
      store(curvatures + at.index, f.curvature(x));
      store(through_slope + at.index, 0.0f);
    });
    const Array own_sums = offset(bias_sums, group * n.samples * n.width);
    pull_tangents(a, bias_dot, own_sums, n, chunk, slopes, through_slope);
    for_each_vector(0, chunk.size, [&](auto at) UQ_BODY {
      const Lanes g = at.load(offset(a.grad_output.value, chunk.start));
      at.store(offset(a.grad_input.value, chunk.start),
               g * load(slopes + at.index) + load(curvatures + at.index) * load(through_slope + at.index));
    });
  });
}

void activation_jvp_backward(int activation, float parameter, JvpGradients a, Array bias_dot, Array bias_sums,
                             JvpSizes n, int64_t groups, int threads) {
  with_activation(activation, parameter,
                  [&](auto f) { point_jvp_backward(f, a, bias_dot, bias_sums, n, groups, threads); });
}

// Calls body(group, start, first, second) with each row's first flat index, and two rows of scratch.
template <class Body>
void for_each_row_of_groups(JvpSizes n, int64_t groups, Array scratch, int threads, Body body) {
  for_each_range(n.rows, ceil_div(n.rows, groups), threads, [=](int64_t group, int64_t begin, int64_t end) {
    const Array first = floats(as_floats(scratch) + 2 * group * n.width), second = offset(first, n.width);
    for (int64_t row = begin; row < end; ++row) body(group, row * n.width, first, second);
  });
}

// With m the normalized row, u = gamma h, c = x' - mean x', and P(z) = rho (z - mean z - m mean(m z)):
//
//     m' = P(x')      dx' = P(u)      dx = P(dm) - rho m sum mean(u m')
//     dm = gamma g + sum (gamma' h - rho (u mean(m x') + c mean(m u)))
//
// An RMSNorm subtracts no means.
void norm_jvp_backward(JvpGradients a, DualNormParameters norm, DualArrays weight_sums, DualArrays bias_sums,
                       JvpSizes n, int64_t groups, Array scratch, int threads) {
  const bool plain = is_plain(a) && all_float32(norm.weight.value, norm.weight.tangents);
  const int64_t width = n.width, size = n.rows * width;
  const Shares k(width, norm.centered);
  const auto body = [=](int64_t group, int64_t start, Array m_hat, Array d_m_hat) UQ_BODY {
    const Array mu = offset(a.input.value, start), gamma = norm.weight.value;
    const Array d_gamma = offset(weight_sums.value, group * width);
    const Row row(plain, mu, Array{}, width, 1, norm.eps, norm.centered, k);
    for_each_vector(plain, 0, width, [&](auto at) UQ_BODY {
      const Lanes m = row.m_hat(at.load(mu)), g = at.load(offset(a.grad_output.value, start));
      at.store(m_hat, m);
      at.store(d_m_hat, g * load_or(at, gamma, 1));
      add_to(at, d_gamma, g * m);
      add_to(at, offset(bias_sums.value, group * width), g);
    });

    float through_rho = 0, means[4], mean[1];
    for (int64_t sample = 0; sample < n.samples; ++sample) {
      const int64_t own = sample * size + start, slot = (group * n.samples + sample) * width;
      const Array in = offset(a.input.tangents, own), given = offset(a.grad_output.tangents, own);
      const Array out = offset(a.grad_input.tangents, own);
      const Array gamma_dot = offset(norm.weight.tangents, sample * width);
      const Array d_gamma_dot = offset(weight_sums.tangents, slot),
                  d_beta_dot = offset(bias_sums.tangents, slot);
      row_means(plain, width, means, [&](auto at, Lanes* sums) UQ_BODY {
        if (out.data) prefetch(out, at.index);
        const Lanes m = at.load(m_hat), d = at.load(in), u = at.load(given) * load_or(at, gamma, 1);
        sums[0] = sums[0] + d, sums[1] = sums[1] + d * m;
        sums[2] = sums[2] + u, sums[3] = sums[3] + u * m;
      });
      const float d_common = norm.centered ? means[0] : 0, d_along = means[1];
      const float u_common = norm.centered ? means[2] : 0, u_along = means[3];
      row_means(plain, width, mean, [&](auto at, Lanes* sums) UQ_BODY {
        prefetch(in, size + at.index), prefetch(given, size + at.index);
        const Lanes m = at.load(m_hat), c = at.load(in) - d_common, h = at.load(given);
        const Lanes u = h * load_or(at, gamma, 1), m_dot = (c - m * d_along) * row.rho;
        sums[0] = sums[0] + u * m_dot;
        store_if_wanted(at, out, (u - u_common - m * u_along) * row.rho);
        add_to(at, d_m_hat, load_or(at, gamma_dot, 0) * h - (u * d_along + c * u_along) * row.rho);
        add_to(at, d_gamma, h * m_dot);
        add_to(at, d_gamma_dot, h * m);
        add_to(at, d_beta_dot, h);
      });
      through_rho += mean[0];
    }

    float pulled[2];
    row_means(plain, width, pulled, [&](auto at, Lanes* sums) UQ_BODY {
      sums[0] = sums[0] + at.load(d_m_hat);
      sums[1] = sums[1] + at.load(d_m_hat) * at.load(m_hat);
    });
    const float common = norm.centered ? pulled[0] : 0, along = pulled[1] + through_rho;
    for_each_vector(plain, 0, width, [&](auto at) UQ_BODY {
      at.store(offset(a.grad_input.value, start),
               (at.load(d_m_hat) - common - at.load(m_hat) * along) * row.rho);
    });
  };
  for_each_row_of_groups(n, groups, scratch, threads, body);
}

// With C(z) = z - sum y z:      dx' = y C(h)      dx = y C(g + sum C(h) C(x'))
void softmax_jvp_backward(JvpGradients a, JvpSizes n, int64_t groups, Array scratch, int threads) {
  const bool plain = is_plain(a);
  const int64_t width = n.width, size = n.rows * width;
  const auto body = [=](int64_t, int64_t start, Array weights, Array d_weights) UQ_BODY {
    const Array scores = offset(a.input.value, start);
    const float top = row_top(plain, scores, width);
    double total[1], expected[2];
    row_sums(plain, width, total, [&](auto at, Lanes* sums) UQ_BODY {
      const Lanes e = at.inside(pow2((at.load(scores) - top) * kLog2e));
      at.store(weights, e);
      sums[0] = sums[0] + e;
    });
    for_each_vector(plain, 0, width, [&](auto at) UQ_BODY {
      at.store(weights, at.load(weights) * float(1 / total[0]));
      at.store(d_weights, at.load(offset(a.grad_output.value, start)));
    });

    for (int64_t own = start; own < n.samples * size; own += size) {
      const Array in = offset(a.input.tangents, own), given = offset(a.grad_output.tangents, own);
      row_sums(plain, width, expected, [&](auto at, Lanes* sums) UQ_BODY {
        sums[0] = sums[0] + at.load(weights) * at.load(in);
        sums[1] = sums[1] + at.load(weights) * at.load(given);
      });
      for_each_vector(plain, 0, width, [&](auto at) UQ_BODY {
        prefetch(in, size + at.index), prefetch(given, size + at.index);
        const Lanes h = at.load(given) - float(expected[1]);
        store_if_wanted(at, offset(a.grad_input.tangents, own), at.load(weights) * h);
        add_to(at, d_weights, h * (at.load(in) - float(expected[0])));
      });
    }

    row_sums(plain, width, total, [&](auto at, Lanes* sums) UQ_BODY {
      sums[0] = sums[0] + at.load(weights) * at.load(d_weights);
    });
    for_each_vector(plain, 0, width, [&](auto at) UQ_BODY {
      at.store(offset(a.grad_input.value, start), at.load(weights) * (at.load(d_weights) - float(total[0])));
    });
  };
  for_each_row_of_groups(n, groups, scratch, threads, body);
}

}  // namespace uq::UQ_ISA
