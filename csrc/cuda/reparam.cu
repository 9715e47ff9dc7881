// z = mu + sigma noise, with the KL and the diagnostics, as in cpu/moments/reparam.h. A team takes one span of a row.
// The inputs are read once, however many samples are drawn.
#include "blocks.h"
#include "philox.h"

namespace uq::cuda {

struct Reparam {
  Array mean, log_var;
  int64_t mean_stride, log_var_stride;
  const uint64_t* seed;
  int64_t samples;
  Prior<> prior;
  int64_t rows, width;
  unsigned spans;
};

struct ReparamForward {
  Reparam r;
  Array z, row_sums, column_sums;
  float band_low, band_high;
  int64_t parts;
};

struct ReparamBackward {
  Reparam r;
  Array grad_z, grad_kl, grad_mean, grad_log_var;
};

// The first row of this thread's block, its span, and the thread's own column.
template <class A>
struct Place {
  int64_t top, span, column;

  UQ_INLINE explicit Place(const Reparam& r)
      : top(int64_t(blockIdx.x / r.spans) * blockDim.y),
        span(blockIdx.x % r.spans),
        column(span * kSpan + threadIdx.x * A::kWidth) {}
};

// kKinds is 4 with the diagnostics, whose sums down a column need a thread for each vector of the span. It is
// 1 for the KL alone, and then a smaller team walks the span, so that several vectors share one reduction.
template <int kKinds, class A>
__global__ void __launch_bounds__(kSpan / A::kWidth) reparam_fwd_kernel(const ReparamForward a) {
  const Reparam& r = a.r;
  const Place<A> place(r);
  const int64_t part = place.top + threadIdx.y, next_span = (place.span + 1) * kSpan;
  const int64_t end = next_span < r.width ? next_span : r.width;
  const uint64_t seed = r.samples ? *r.seed : 0;
  typename A::Floats down[kKinds] = {};

  // Every team of a block takes as many turns, since they share its barriers.
  for (int64_t top = place.top; top < r.rows; top += a.parts) {
    const int64_t row = top + threadIdx.y;
    const bool has_row = part < a.parts && row < r.rows;
    float along[kKinds] = {};
    UQ_ROLLED for (int64_t column = place.column; has_row && column < end; column += blockDim.x * A::kWidth) {
      const int64_t at = row * r.width + column;
      const auto mean_bits = A::fetch(r.mean, row * r.mean_stride + column);
      const auto log_var_bits = A::fetch(r.log_var, row * r.log_var_stride + column);
      const auto mu = A::widen(r.mean, mean_bits), log_var = A::widen(r.log_var, log_var_bits);
      typename A::Floats sigma;
      UQ_UNROLL for (int i = 0; i < A::kWidth; ++i) {
        const Local<float> q = local_posterior(mu[i], log_var[i], r.prior);
        const float in_band = select((mu[i] >= a.band_low) & (mu[i] <= a.band_high), 1.0f, 0.0f);
        const float values[] = {q.kl, q.sigma * q.sigma, mu[i] * mu[i], in_band};
        UQ_UNROLL for (int k = 0; k < kKinds; ++k) along[k] += values[k], down[k][i] += values[k];
        sigma[i] = q.sigma;
      }
      UQ_ROLLED for (int64_t sample = 0; sample < r.samples; ++sample) {
        auto z = normals<A::kWidth>(seed, sample, at);
        UQ_UNROLL for (int i = 0; i < A::kWidth; ++i) z[i] = mu[i] + sigma[i] * z[i];
        A::store(a.z, sample * r.rows * r.width + at, z);
      }
      if (kKinds > 1) break;
    }
    team_sum(along);
    if (has_row && threadIdx.x == 0) {
      float* totals = floats(a.row_sums) + (row * r.spans + place.span) * kKinds;
      UQ_UNROLL for (int k = 0; k < kKinds; ++k) totals[k] = along[k];
    }
  }

  if (kKinds > 1 && part < a.parts && place.column < r.width) {
    UQ_UNROLL for (int k = 0; k < kKinds; ++k) {
      A::add_to(a.column_sums, (part * kKinds + k) * r.width + place.column, down[k]);
    }
  }
}

template <class A>
__global__ void __launch_bounds__(kSpan / A::kWidth) reparam_bwd_kernel(const ReparamBackward a) {
  const Reparam& r = a.r;
  const Place<A> place(r);
  const int64_t row = place.top + threadIdx.y, at = row * r.width + place.column;
  if (row >= r.rows || place.column >= r.width) return;
  const auto mean_bits = A::fetch(r.mean, row * r.mean_stride + place.column);
  const auto log_var_bits = A::fetch(r.log_var, row * r.log_var_stride + place.column);
  const float g_kl = floats(a.grad_kl)[row];

  // Over the samples: the sum of z's gradient, and of its product with the noise.
  typename A::Floats direct = {}, noisy = {};
  UQ_ROLLED for (int64_t sample = 0; sample < r.samples; ++sample) {
    const auto g_bits = A::fetch(a.grad_z, sample * r.rows * r.width + at);
    const auto epsilon = normals<A::kWidth>(*r.seed, sample, at), g = A::widen(a.grad_z, g_bits);
    UQ_UNROLL for (int i = 0; i < A::kWidth; ++i) direct[i] += g[i], noisy[i] += g[i] * epsilon[i];
  }

  const auto mu = A::widen(r.mean, mean_bits), l = A::widen(r.log_var, log_var_bits);
  typename A::Floats grad_mean, grad_log_var;
  UQ_UNROLL for (int i = 0; i < A::kWidth; ++i) {
    const Local<float> q = local_posterior(mu[i], l[i], r.prior);
    const bool clamped = (l[i] < r.prior.low) | (l[i] > r.prior.high);
    grad_mean[i] = direct[i] + g_kl * q.kl_by_mean;
    grad_log_var[i] = select(clamped, 0.0f, 0.5f * q.sigma * noisy[i] + g_kl * q.kl_by_log_var);
  }
  A::store(a.grad_mean, at, grad_mean);
  A::store(a.grad_log_var, at, grad_log_var);
}

static Reparam describe(Array mean, Array log_var, int64_t mean_stride, int64_t log_var_stride,
                        uintptr_t seed, int64_t samples, Prior<> prior, int64_t rows, int64_t width) {
  const auto* key = reinterpret_cast<const uint64_t*>(seed);
  const unsigned spans = ceil_div(width, kSpan);
  return {mean, log_var, mean_stride, log_var_stride, key, samples, prior, rows, width, spans};
}

// A thread takes up to `turns` vectors of a span.
template <class A, class Arguments>
void launch_spans(void (*kernel)(Arguments), Queue queue, int64_t parts, int turns, const Arguments& a) {
  const dim3 block = teams(ceil_div(a.r.width, A::kWidth), kSpan / A::kWidth / turns);
  launch(kernel, queue, ceil_div(parts, block.y) * a.r.spans, block, a);
}

void reparam_forward(Queue queue, Array mean, Array log_var, Array z, Array row_sums, Array column_sums,
                     int64_t mean_stride, int64_t log_var_stride, uintptr_t seed, int64_t samples,
                     float prior_mean, float prior_log_var, float prior_precision, float low, float high,
                     float band_low, float band_high, int64_t rows, int64_t width, int64_t parts) {
  const Prior<> prior{prior_mean, prior_log_var, prior_precision, low, high};
  const Reparam r = describe(mean, log_var, mean_stride, log_var_stride, seed, samples, prior, rows, width);
  with_access({mean, log_var, z}, {width, mean_stride, log_var_stride}, [&](auto access) {
    using A = decltype(access);
    launch_spans<A>(column_sums.data ? reparam_fwd_kernel<4, A> : reparam_fwd_kernel<1, A>, queue, parts,
                    column_sums.data ? 1 : 4,
                    ReparamForward{r, z, row_sums, column_sums, band_low, band_high, parts});
  });
}

void reparam_backward(Queue queue, Array mean, Array log_var, Array grad_z, Array grad_kl, Array grad_mean,
                      Array grad_log_var, int64_t mean_stride, int64_t log_var_stride, uintptr_t seed,
                      int64_t samples, float prior_mean, float prior_log_var, float prior_precision,
                      float low, float high, int64_t rows, int64_t width) {
  const Prior<> prior{prior_mean, prior_log_var, prior_precision, low, high};
  const Reparam r = describe(mean, log_var, mean_stride, log_var_stride, seed, samples, prior, rows, width);
  const auto run = [&](auto access) {
    using A = decltype(access);
    launch_spans<A>(reparam_bwd_kernel<A>, queue, rows, 1,
                    ReparamBackward{r, grad_z, grad_kl, grad_mean, grad_log_var});
  };
  with_access({mean, log_var, grad_z, grad_mean, grad_log_var}, {width, mean_stride, log_var_stride}, run);
}

}  // namespace uq::cuda
