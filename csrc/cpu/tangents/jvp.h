// Batched Jacobian-vector products. Each kernel finds its local derivative once, and then streams the
// tangents past it while it stays in cache.
#pragma once

#include "../../math/activations.h"
#include "../row.h"
#include "kernels.h"
#include "row_top.h"

namespace uq::UQ_ISA {

template <class Activation>
void point_jvp(Activation f, DualArrays input, DualArrays output, Array bias_dot, int64_t samples,
               int64_t rows, int64_t width, int threads) {
  const bool plain = all_float32(input.value, input.tangents, bias_dot);
  for_each_chunk(rows, width, ceil_div(kTaskSize / 2, width), threads, [=](int64_t, Chunk chunk) UQ_BODY {
    alignas(64) float slopes[kChunk + kWidth];
    for_each_vector(plain, 0, chunk.size, [&](auto at) UQ_BODY {
      const auto [value, slope] = f.point(at.load(offset(input.value, chunk.start)));
      at.store(offset(output.value, chunk.start), value);
      store(slopes + at.index, slope);
    });
    for (int64_t sample = 0; sample < samples; ++sample) {
      const Array shift = offset(bias_dot, sample * width + chunk.column);
      for (int64_t first = 0; first < chunk.size; first += chunk.columns) {
        const int64_t start = sample * rows * width + chunk.start + first;
        const Array in = offset(input.tangents, start), out = offset(output.tangents, start);
        for_each_vector(plain, 0, chunk.columns, [&](auto at) UQ_BODY {
          prefetch(in, rows * width + at.index), prefetch(out, rows * width + at.index);
          at.store(out, (at.load(in) + load_or(at, shift, 0)) * load(slopes + first + at.index));
        });
      }
    }
  });
}

void activation_jvp(int activation, float parameter, DualArrays input, DualArrays output, Array bias_dot,
                    int64_t samples, int64_t rows, int64_t width, int threads) {
  with_activation(activation, parameter,
                  [&](auto f) { point_jvp(f, input, output, bias_dot, samples, rows, width, threads); });
}

// Calls body(start), with each row's first flat index.
template <class Body>
void for_each_row(int64_t samples, int64_t rows, int64_t width, int threads, Body body) {
  for_each_range(rows, ceil_div(4 * kTaskSize, width * (samples + 1)), threads,
                 [=](int64_t, int64_t begin, int64_t end) {
                   for (int64_t row = begin; row < end; ++row) body(row * width);
                 });
}

void norm_jvp(DualArrays input, DualArrays output, DualNormParameters norm, int64_t samples, int64_t rows,
              int64_t width, int threads) {
  const bool plain = all_float32(input.value, input.tangents, norm.weight.value, norm.bias.value,
                                 norm.weight.tangents, norm.bias.tangents);
  const Shares k(width, norm.centered);
  for_each_row(samples, rows, width, threads, [=](int64_t start) UQ_BODY {
    const Array mu = offset(input.value, start);
    const Row row(plain, mu, Array{}, width, 1, norm.eps, norm.centered, k);
    for_each_vector(plain, 0, width, [&](auto at) UQ_BODY {
      at.store(offset(output.value, start),
               load_or(at, norm.weight.value, 1) * row.m_hat(at.load(mu)) + load_or(at, norm.bias.value, 0));
    });
    for (int64_t sample = 0; sample < samples; ++sample) {
      const Array in = offset(input.tangents, sample * rows * width + start),
                  out = offset(output.tangents, sample * rows * width + start);
      const Array gamma_dot = offset(norm.weight.tangents, sample * width),
                  beta_dot = offset(norm.bias.tangents, sample * width);
      float means[2];
      row_means(plain, width, means, [&](auto at, Lanes* sums) UQ_BODY {
        prefetch(out, at.index);
        const Lanes d = at.load(in);
        sums[0] = sums[0] + d;
        sums[1] = sums[1] + d * (at.load(mu) - row.center);
      });
      const float common = norm.centered ? means[0] : 0, along = (means[1] - row.shift * means[0]) * row.rho;
      for_each_vector(plain, 0, width, [&](auto at) UQ_BODY {
        prefetch(in, rows * width + at.index);
        const Lanes m_hat = row.m_hat(at.load(mu));
        const Lanes m_hat_dot = (at.load(in) - common - m_hat * along) * row.rho;
        at.store(out, load_or(at, norm.weight.value, 1) * m_hat_dot + load_or(at, gamma_dot, 0) * m_hat +
                          load_or(at, beta_dot, 0));
      });
    }
  });
}

void softmax_jvp(DualArrays input, DualArrays output, int64_t samples, int64_t rows, int64_t width,
                 int threads) {
  const bool plain = all_float32(input.value, input.tangents);
  for_each_row(samples, rows, width, threads, [=](int64_t start) UQ_BODY {
    const Array scores = offset(input.value, start), weights = offset(output.value, start);
    const float top = row_top(plain, scores, width);
    const auto exponential = [&](auto at)
                                 UQ_BODY { return at.inside(pow2((at.load(scores) - top) * kLog2e)); };
    float mean[1];
    row_means(plain, width, mean, [&](auto at, Lanes* sums) UQ_BODY { sums[0] = sums[0] + exponential(at); });
    const float scale = 1 / (mean[0] * width);
    for_each_vector(plain, 0, width, [&](auto at) UQ_BODY { at.store(weights, exponential(at) * scale); });

    // A half-precision output is too coarse to read back.
    const auto weight = [&](auto at) UQ_BODY {
      return output.value.type == DType::kFloat32 ? at.load(weights) : exponential(at) * scale;
    };
    for (int64_t sample = 0; sample < samples; ++sample) {
      const Array in = offset(input.tangents, sample * rows * width + start),
                  out = offset(output.tangents, sample * rows * width + start);
      row_means(plain, width, mean, [&](auto at, Lanes* sums) UQ_BODY {
        prefetch(out, at.index);
        sums[0] = sums[0] + weight(at) * at.load(in);
      });
      const float expected = mean[0] * width;
      for_each_vector(plain, 0, width, [&](auto at) UQ_BODY {
        prefetch(in, rows * width + at.index);
        at.store(out, weight(at) * (at.load(in) - expected));
      });
    }
  });
}

}  // namespace uq::UQ_ISA
