// z = mu + sigma noise, with the KL and the diagnostics. The inputs are read once, a chunk at a time, however
// many samples are drawn. Backward draws the same noise again.
#pragma once

#include "../philox.h"
#include "kernels.h"

namespace uq::UQ_ISA {

// Short rows would be mostly partial vectors. Where they lie end to end, a chunk is worked as one long row.
UQ_INLINE bool are_merged(Latents in) {
  const auto is_dense = [&](LatentRows x) UQ_BODY { return !x.values.data || x.stride == in.width; };
  return in.width < 4 * kWidth && in.width % kWidth && is_dense(in.mean) && is_dense(in.log_var) &&
         is_dense(in.prior_mean) && is_dense(in.prior_log_var);
}

UQ_INLINE bool is_plain(Latents in) {
  return all_float32(in.mean.values, in.log_var.values, in.prior_mean.values, in.prior_log_var.values);
}

UQ_INLINE Array row_of(LatentRows x, int64_t row, int64_t column) {
  return offset(x.values, row * x.stride + column);
}

// The prior of one vector, whose rows are absent if it is fixed.
template <class At>
UQ_INLINE Prior<Lanes> prior_at(At at, Array mean, Array log_var, ReparamSettings s) {
  if (mean.data) return learned_prior(at.load(mean), at.load(log_var), s.low, s.high);
  return {s.prior_mean, s.prior_log_var, s.prior_precision, s.low, s.high};
}

UQ_INLINE Chunk as_one_row(Chunk chunk) {
  chunk.rows = 1;
  chunk.columns = chunk.size;
  return chunk;
}

void reparam_forward(Latents in, ReparamSettings settings, Array z, KlSums out, int threads) {
  const bool plain = is_plain(in);
  const int64_t spans = ceil_div(in.width, kSpan), kinds = out.column_sums.data ? 4 : 1;
  for_each_chunk(in.rows, in.width, out.rows_per_group, threads, [=](int64_t group, Chunk chunk) UQ_BODY {
    alignas(64) float mus[kChunk + kWidth], sigmas[kChunk + kWidth], kls[kChunk + kWidth];
    const int64_t merged = kinds == 1 && are_merged(in) ? chunk.rows : 0;
    if (merged) chunk = as_one_row(chunk);
    for (int64_t r = 0; r < chunk.rows; ++r) {
      const int64_t row = chunk.row + r;
      const Array mu_row = row_of(in.mean, row, chunk.column);
      const Array log_var_row = row_of(in.log_var, row, chunk.column);
      const Array prior_mean = row_of(in.prior_mean, row, chunk.column);
      const Array prior_log_var = row_of(in.prior_log_var, row, chunk.column);
      Lanes sums[4] = {0.0f, 0.0f, 0.0f, 0.0f};
      const auto pass = [&](auto diagnose) UQ_BODY {
        for_each_vector(plain, 0, chunk.columns, [&](auto at) UQ_BODY {
          prefetch(mu_row, kChunk + at.index), prefetch(log_var_row, kChunk + at.index);
          if (settings.samples) prefetch(z, chunk.start + r * chunk.columns + at.index);
          const Lanes mu = at.load(mu_row);
          const Prior<Lanes> prior = prior_at(at, prior_mean, prior_log_var, settings);
          const Local<Lanes> q = local_posterior(mu, at.load(log_var_row), prior);
          store(mus + r * chunk.columns + at.index, mu);
          store(sigmas + r * chunk.columns + at.index, q.sigma);
          diagnose(at, mu, q);
        });
      };
      if (out.column_sums.data) {
        pass([&](auto at, Lanes mu, Local<Lanes> q) UQ_BODY {
          const Lanes in_band = select((mu >= out.band_low) & (mu <= out.band_high), 1.0f, 0.0f);
          const Lanes values[] = {q.kl, q.sigma * q.sigma, mu * mu, in_band};
          for (int k = 0; k < 4; ++k) {
            sums[k] = sums[k] + at.inside(values[k]);
            add_to(at, offset(out.column_sums, (group * 4 + k) * in.width + chunk.column), values[k]);
          }
        });
      } else {
        pass([&](auto at, Lanes, Local<Lanes> q) UQ_BODY {
          if (merged) store(kls + at.index, q.kl);
          sums[0] = sums[0] + at.inside(q.kl);
        });
      }
      float* totals = static_cast<float*>(out.row_sums.data) + (row * spans + chunk.column / kSpan) * kinds;
      for (int k = 0; k < kinds; ++k) totals[k] = (chunk.column % kSpan ? totals[k] : 0) + sum(sums[k]);
    }
    for (int64_t r = 0; r < merged; ++r) {
      Lanes total = 0.0f;  // In the order of a row that is not merged, so that strides change no bit.
      for_each_vector(0, in.width, [&](auto at) UQ_BODY {
        total = total + at.inside(load(kls + r * in.width + at.index));
      });
      as_floats(out.row_sums)[chunk.row + r] = sum(total);
    }

    Noise noise;
    for (int64_t sample = 0; sample < settings.samples; ++sample) {
      const float* epsilon = noise.draw(settings.seed, 0, sample, chunk.start, chunk.size);
      const Array drawn = offset(z, sample * in.rows * in.width + chunk.start);
      for_each_vector(plain, 0, chunk.size, [&](auto at) UQ_BODY {
        at.store(drawn, load(mus + at.index) + load(sigmas + at.index) * load(epsilon + at.index));
      });
    }
  });
}

void reparam_backward(Latents in, ReparamSettings settings, ReparamGrads grads, int threads) {
  const bool plain = is_plain(in);
  for_each_chunk(
      in.rows, in.width, ceil_div(kTaskSize, in.width), threads, [=](int64_t, Chunk chunk) UQ_BODY {
        // Over the samples after the first: the sum of z's gradient, and of its product with the noise.
        alignas(64) float direct[kChunk + kWidth], noisy[kChunk + kWidth];
        Noise noise;
        for (int64_t sample = 1; sample < settings.samples; ++sample) {
          const float* epsilon = noise.draw(settings.seed, 0, sample, chunk.start, chunk.size);
          const Array incoming = offset(grads.z, sample * in.rows * in.width + chunk.start);
          for_each_vector(plain, 0, chunk.size, [&](auto at) UQ_BODY {
            const Lanes g = at.load(incoming);
            store(direct + at.index, (sample > 1 ? load(direct + at.index) : 0.0f) + g);
            store(noisy + at.index,
                  (sample > 1 ? load(noisy + at.index) : 0.0f) + g * load(epsilon + at.index));
          });
        }

        // The first sample, usually the only one, goes straight into the result.
        const float* epsilon =
            settings.samples ? noise.draw(settings.seed, 0, 0, chunk.start, chunk.size) : nullptr;

        alignas(64) float g_kls[kChunk + kWidth];
        const bool is_merged = are_merged(in);
        for (int64_t r = 0; is_merged && r < chunk.rows; ++r) {
          for (int64_t c = 0; c < in.width; c += kWidth)
            store(g_kls + r * in.width + c, as_floats(grads.kl)[chunk.row + r]);
        }
        if (is_merged) chunk = as_one_row(chunk);
        for (int64_t r = 0; r < chunk.rows; ++r) {
          const int64_t row = chunk.row + r, first = r * chunk.columns;
          const Array mu_row = row_of(in.mean, row, chunk.column);
          const Array log_var_row = row_of(in.log_var, row, chunk.column);
          const Array prior_mean = row_of(in.prior_mean, row, chunk.column);
          const Array prior_log_var = row_of(in.prior_log_var, row, chunk.column);
          const Array d_mu = offset(grads.mean, chunk.start + first),
                      d_log_var = offset(grads.log_var, chunk.start + first);
          const float own_g_kl = as_floats(grads.kl)[row];
          for_each_vector(plain, 0, chunk.columns, [&](auto at) UQ_BODY {
            prefetch(mu_row, kChunk + at.index), prefetch(log_var_row, kChunk + at.index);
            prefetch(d_mu, kChunk + at.index), prefetch(d_log_var, kChunk + at.index);
            if (settings.samples) prefetch(grads.z, chunk.start + first + kChunk + at.index);
            const Lanes l = at.load(log_var_row);
            const Prior<Lanes> prior = prior_at(at, prior_mean, prior_log_var, settings);
            const Local<Lanes> q = local_posterior(at.load(mu_row), l, prior);
            Lanes g = 0.0f, g_noise = 0.0f;
            if (settings.samples) {
              g = at.load(offset(grads.z, chunk.start + first));
              g_noise = g * load(epsilon + first + at.index);
            }
            if (settings.samples > 1) {
              g = g + load(direct + first + at.index);
              g_noise = g_noise + load(noisy + first + at.index);
            }
            const Lanes g_kl = is_merged ? load(g_kls + at.index) : Lanes(own_g_kl);
            const Lanes by_log_var = 0.5f * q.sigma * g_noise + g_kl * q.kl_by_log_var;
            at.store(d_mu, g + g_kl * q.kl_by_mean);
            at.store(d_log_var, select(l < settings.low, 0.0f, select(l > settings.high, 0.0f, by_log_var)));
            if (grads.prior_mean.data)
              at.store(offset(grads.prior_mean, chunk.start + first), -g_kl * q.kl_by_mean);
            if (grads.prior_log_var.data) {
              at.store(offset(grads.prior_log_var, chunk.start + first), g_kl * q.kl_by_prior_log_var);
            }
          });
        }
      });
}

void noise_forward(Array var, Array out, uint64_t seed, uint32_t stream, int64_t first_sample,
                   int64_t samples, int64_t size, int threads) {
  const bool plain = all_float32(var);
  for_each_range(size, kChunk * ceil_div(kTaskSize / kChunk, samples + !samples), threads,
                 [=](int64_t, int64_t begin, int64_t end) {
                   Noise noise;
                   for (; begin < end; begin += kChunk) {
                     const int64_t count = smaller(kChunk, end - begin);
                     const Array v = offset(var, begin);
                     for (int64_t sample = 0; sample < samples; ++sample) {
                       const float* epsilon = noise.draw(seed, stream, first_sample + sample, begin, count);
                       const Array row = offset(out, sample * size + begin);
                       for_each_vector(plain, 0, count, [&](auto at) UQ_BODY {
                         at.store(row, sqrt(at.load(v)) * load(epsilon + at.index));
                       });
                     }
                   }
                 });
}

}  // namespace uq::UQ_ISA
