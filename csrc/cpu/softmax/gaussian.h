// The statistics of a softmax over a few Gaussian logits: the factorization, the draws and the sums.
//
// What is done once for a row runs with a row in each lane, and its draws with a draw in each lane.
//
// Let q be the softmax of the mean, and d the noise less its mean under q. With u = e^d - 1 - d, a draw's
// normalizer is Z = 1 + A for A = sum q u, and KL(p, q) = B / Z - log Z for B = sum q d (u + d). All terms of
// A and B are positive and of second order, so a tiny mutual information keeps its digits. It is the mean of
// KL(p, q), less that divergence of the mean p. One product and one polynomial serve both d and -d.
#pragma once

#include "../microkernel.h"
#include "kernels.h"
#include "row_group.h"
#include "terms.h"

namespace uq::UQ_ISA {

// Limits on the largest variance of d. Below the first, the few draws serve, as in the reference. Beyond the
// second, e^d could overflow.
constexpr float kNarrowVariance = 0.25f, kWideVariance = 64;
// What may be added to a covariance's diagonal so that it factors, as shares of its largest element. The last
// makes any matrix diagonally dominant.
constexpr double kJitters[] = {1e-10, 2e-7, 3e-6, 1e-4, 1e-2};

// A quantity of each class, for the kWidth rows of a task.
using ByClass = float[kFewClasses][kWidth];

// For each row of a group, the matrix that turns standard normal draws into d.
struct NoiseFactors {
  Doubles lower[kFewClasses * (kFewClasses + 1) / 2];
  float centred[kFewClasses * kFewClasses][kGroupRows];
  Doubles spread;  // the largest variance of d

  UQ_INLINE Doubles* row(int64_t i) { return lower + i * (i + 1) / 2; }

  UQ_INLINE void of_variances(const GaussianLogits& in, RowGroup group, const Flags* is_live) {
    for (int64_t i = 0; i < in.classes; ++i) {
      for (int64_t j = 0; j < i; ++j) row(i)[j] = Doubles{};
      row(i)[i] = is_live[i] ? square_root(group.load(in.cov, in.classes, i)) : 0.0;
    }
  }

  // Cholesky's factor, with the least jitter that lets each row factor.
  UQ_INLINE void of_covariance(const GaussianLogits& in, RowGroup group, const Flags* is_live) {
    const int64_t classes = in.classes;
    Doubles share = doubles(kJitters[0]), inverses[kFewClasses], largest = {}, poison = {};
    for (int attempt = 1;; ++attempt) {
      for (int64_t i = 0; i < classes; ++i) {
        for (int64_t j = 0; j <= i; ++j) {
          const Doubles x = group.load(in.cov, classes * classes, i * classes + j);
          row(i)[j] = (is_live[i] & is_live[j]) ? x : 0.0;
          largest = at_least(largest, magnitude(row(i)[j]));
          poison += 0.0 * row(i)[j];  // NaN if any element is not finite
        }
      }
      Flags has_failed = {};
      for (int64_t i = 0; i < classes; ++i) {
        Doubles* own = row(i);
        for (int64_t j = 0; j < i; ++j) own[j] = (own[j] - dot(own, row(j), j)) * inverses[j];
        const Doubles pivot = own[i] + share * largest + poison - dot(own, own, i);
        has_failed |= (pivot <= 0.0) & (largest > 0.0);
        own[i] = square_root(at_least(pivot, Doubles{}));
        inverses[i] = pivot > 0.0 ? 1.0 / own[i] : 0.0;
      }
      if (attempt > 5 || !any(has_failed)) return;
      share = has_failed ? doubles(attempt < 5 ? kJitters[attempt] : 2.0 * classes) : share;
    }
  }

  UQ_INLINE void centre(int64_t classes, const Doubles* q, const Flags* is_live, double scale) {
    Doubles centres[kFewClasses], total = {};
    for (int64_t i = 0; i < classes; ++i) total += q[i];
    const Doubles inverse = 1.0 / total;
    for (int64_t j = 0; j < classes; ++j) {
      centres[j] = Doubles{};
      for (int64_t i = j; i < classes; ++i) centres[j] += q[i] * row(i)[j];
      centres[j] *= inverse;
    }
    spread = Doubles{};
    for (int64_t i = 0; i < classes; ++i) {
      Doubles variance = {};
      for (int64_t j = 0; j < classes; ++j) {
        const Doubles x = is_live[i] ? ((j <= i ? row(i)[j] : Doubles{}) - centres[j]) * scale : 0.0;
        variance += x * x;
        for (int lane = 0; lane < kGroupRows; ++lane) centred[i * classes + j][lane] = x[lane];
      }
      spread = at_least(spread, variance);
    }
  }
};

// One row's noise, in antithetic pairs.
struct RowNoise {
  Strided factor;
  const float* normals;
  int64_t classes, draws;

  // d for kWidth draws from `first` on.
  __attribute__((noinline)) void draw(int64_t first, Lanes* d) const {
    multiply(classes, {factor, {normals + first, draws}, classes}, {},
             [&](int64_t c, Lanes x) UQ_BODY { d[c] = x; });
  }
};

// u for d and for -d, each within 3e-6 of its size. |d| is below 87.
struct Remainders {
  Lanes up, down;

  UQ_INLINE explicit Remainders(Lanes d) {
    // d = n log 2 + f, as in `pow2`.
    constexpr float kRound = 12582912.0f + 127.0f;
    const Lanes rounded = d * kLog2e + kRound, f = d - (rounded - kRound) * 0.693147181f, square = f * f;
    const Lanes power = low_bits_as_exponent(rounded), inverse = bits_minus(0x1p127f, power);
    const Lanes even = square * (0.5f + square * (1 / 24.0f + square * (1 / 720.0f)));
    const Lanes odd = square * f * (1 / 6.0f + square * (1 / 119.6f));
    // For n = 0, the inner sums are exactly 0.
    up = power * (even + odd) + (power * f + (power - 1.0f - d));
    down = inverse * (even - odd) + ((inverse - 1.0f + d) - inverse * f);
  }
};

// The means over a row's draws, for the rows of a task.
struct RowMeans {
  alignas(64) ByClass changes, squares;   // of p - q, and of its square
  alignas(64) float divergences[kWidth];  // of KL(p, q)
};

UQ_INLINE void sweep(RowNoise noise, const ByClass& qs, int64_t r, RowMeans& means) {
  // As four arrays, these would lie 4096 bytes apart, where a load waits for a store to another.
  struct {
    Lanes up, down;  // q (e^d - 1), for d and for -d
    Lanes changes, squares;
  } of[kFewClasses];
  Lanes d[kFewClasses], divergences = 0.0f;
  for (int64_t c = 0; c < noise.classes; ++c) of[c].changes = of[c].squares = 0.0f;
  for (int64_t first = 0; first < noise.draws / 2; first += kWidth) {
    noise.draw(first, d);
    Lanes a_up = 0.0f, a_down = 0.0f, b_up = 0.0f, b_down = 0.0f;
    for (int64_t c = 0; c < noise.classes; ++c) {
      const Remainders u(d[c]);
      const Lanes q = qs[c][r], first_order = q * d[c];
      of[c].up = q * u.up + first_order, of[c].down = q * u.down - first_order;
      a_up = a_up + q * u.up, a_down = a_down + q * u.down;
      b_up = b_up + of[c].up * d[c], b_down = b_down - of[c].down * d[c];
    }
    const Lanes inverse_up = rcp(1.0f + a_up), inverse_down = rcp(1.0f + a_down);
    divergences = divergences + (b_up * inverse_up - log_one_plus(a_up)) +
                  (b_down * inverse_down - log_one_plus(a_down));
    for (int64_t c = 0; c < noise.classes; ++c) {
      const Lanes q = qs[c][r];
      const Lanes up = (of[c].up - q * a_up) * inverse_up, down = (of[c].down - q * a_down) * inverse_down;
      of[c].changes = of[c].changes + (up + down);
      of[c].squares = of[c].squares + up * up + down * down;
    }
  }
  const float weight = 1.0f / noise.draws;
  for (int64_t c = 0; c < noise.classes; ++c) {
    means.changes[c][r] = sum(of[c].changes) * weight, means.squares[c][r] = sum(of[c].squares) * weight;
  }
  means.divergences[r] = sum(divergences) * weight;
}

// Where the noise is so wide that the mean p may be far from q, one sweep finds that mean, and a second
// compares each draw with it. This writes the results of `row`.
inline void sweep_twice(const GaussianLogits& in, RowNoise noise, const ByClass& logits, int64_t r,
                        int64_t row) {
  const int64_t classes = in.classes;
  float *probs = as_floats(in.by_class) + row * classes, *variances = probs + in.rows * classes;
  float log_probs[kFewClasses], entropy = 0;
  Lanes expected_entropy = 0.0f, information = 0.0f;
  for (int pass = 0; pass < 2; ++pass) {
    Lanes d[kFewClasses], x[kFewClasses], ps[kFewClasses], sums[kFewClasses];
    for (int64_t c = 0; c < classes; ++c) sums[c] = 0.0f;
    for (int64_t step = 0; step < noise.draws / kWidth; ++step) {
      if (step % 2 == 0) noise.draw(step / 2 * kWidth, d);
      Lanes top = -__builtin_inff(), total = 0.0f;
      for (int64_t c = 0; c < classes; ++c) {
        x[c] = logits[c][r] + (step % 2 ? -1.0f : 1.0f) * d[c];
        top = max(top, x[c]);
      }
      for (int64_t c = 0; c < classes; ++c) {
        x[c] = max(x[c] - top, kMasked), ps[c] = exponential(x[c]);
        total = total + ps[c];
      }
      const Lanes inverse = rcp(total), log_total = log(total);
      for (int64_t c = 0; c < classes; ++c) {
        const Lanes p = ps[c] * inverse, log_p = x[c] - log_total;
        if (pass == 0) {
          sums[c] = sums[c] + p, expected_entropy = expected_entropy - p * log_p;
        } else {
          const Divergence found = divergence(p, probs[c], log_p - log_probs[c]);
          sums[c] = sums[c] + found.change * found.change, information = information + found.term;
        }
      }
    }
    for (int64_t c = 0; c < classes; ++c) (pass ? variances : probs)[c] = sum(sums[c]) / noise.draws;
    for (int64_t c = 0; pass == 0 && c < classes; ++c) {
      log_probs[c] = __builtin_logf(probs[c] < kLeastProb ? kLeastProb : probs[c]);
      entropy -= probs[c] * log_probs[c];
    }
  }
  float* totals = as_floats(in.by_row) + row;
  totals[0] = entropy, totals[in.rows] = sum(expected_entropy) / noise.draws;
  totals[2 * in.rows] = sum(max(information, 0.0f)) / noise.draws;
}

// The softmax of each row's mean. The logits are less the largest, and `log_total` turns them into log q.
struct MeanSoftmax {
  alignas(64) ByClass logits, q;
  Lanes log_total;

  UQ_INLINE MeanSoftmax(const GaussianLogits& in, int64_t begin, int64_t count) {
    Lanes top = -__builtin_inff(), others = 0.0f, ties = -1.0f;
    for (int64_t c = 0; c < in.classes; ++c) {
      store(logits[c], 0.0f);
      for (int64_t r = 0; r < count; ++r) logits[c][r] = as_floats(in.mean)[(begin + r) * in.classes + c];
      top = max(top, load(logits[c]));
    }
    // The largest term is left out of the sum, so that the logarithm of a q near 1 keeps its digits.
    for (int64_t c = 0; c < in.classes; ++c) {
      const Lanes x = (load(logits[c]) - top) * (1 / in.temperature), term = exponential(x);
      store(logits[c], x), store(q[c], term);
      others = others + select(x == 0.0f, 0.0f, term), ties = ties + select(x == 0.0f, 1.0f, 0.0f);
    }
    log_total = log_one_plus(others + ties);
    const Lanes inverse = rcp(1.0f + others + ties);
    for (int64_t c = 0; c < in.classes; ++c) store(q[c], load(q[c]) * inverse);
  }
};

// Turns the means into the statistics of the rows that are not `is_done`.
UQ_INLINE void finish(const GaussianLogits& in, const MeanSoftmax& of_mean, const RowMeans& means,
                      int64_t begin, int64_t count, const bool* is_done) {
  const auto write = [&](Array out, int64_t start, int64_t stride, Lanes x) {
    alignas(64) float values[kWidth];
    store(values, x);
    for (int64_t r = 0; r < count; ++r) {
      if (!is_done[r]) as_floats(out)[start + (begin + r) * stride] = values[r];
    }
  };
  Lanes entropy = 0.0f, information = load(means.divergences);
  for (int64_t c = 0; c < in.classes; ++c) {
    const Lanes q = load(of_mean.q[c]), change = load(means.changes[c]), p = max(q + change, 0.0f);
    const Lanes gap = log_one_plus(max(change * rcp(max(q, kLeastProb)), -0.9999999f));
    entropy = entropy - p * (max(load(of_mean.logits[c]), kMasked) - of_mean.log_total + gap);
    information = information - divergence(p, q, gap).term;
    write(in.by_class, c, in.classes, min(p, 1.0f));
    write(in.by_class, in.rows * in.classes + c, in.classes,
          max(load(means.squares[c]) - change * change, 0.0f));
  }
  information = max(information, 0.0f);
  write(in.by_row, 0, 1, entropy);
  write(in.by_row, in.rows, 1, max(entropy - information, 0.0f));
  write(in.by_row, 2 * in.rows, 1, information);
}

void softmax_statistics(GaussianLogits in, int threads) {
  const int64_t step = in.rows < threads * kWidth ? kGroupRows : kWidth;
  for_each_range(in.rows, step, threads, [=](int64_t, int64_t begin, int64_t end) {
    const MeanSoftmax of_mean(in, begin, end - begin);
    RowMeans means = {};
    NoiseFactors factors;
    bool is_done[kWidth] = {};
    for (int64_t first = 0; first < end - begin; first += kGroupRows) {
      const RowGroup group{begin + first, smaller(kGroupRows, end - begin - first)};
      Doubles q[kFewClasses];
      Flags is_live[kFewClasses];
      for (int64_t c = 0; c < in.classes; ++c) {
        is_live[c] = group.load(in.mean, in.classes, c) != -__builtin_inf();
        for (int lane = 0; lane < kGroupRows; ++lane) q[c][lane] = of_mean.q[c][first + lane];
      }
      in.is_diagonal ? factors.of_variances(in, group, is_live) : factors.of_covariance(in, group, is_live);
      factors.centre(in.classes, q, is_live, 1.0 / in.temperature);

      for (int64_t lane = 0; lane < group.count; ++lane) {
        const int64_t r = first + lane;
        const bool takes_few = in.few_draws && factors.spread[lane] <= kNarrowVariance;
        const RowNoise noise{{factors.centred[0] + lane, in.classes * kGroupRows, kGroupRows},
                             as_floats(takes_few ? in.few_normals : in.normals),
                             in.classes,
                             takes_few ? in.few_draws : in.draws};
        is_done[r] = factors.spread[lane] > kWideVariance;
        is_done[r] ? sweep_twice(in, noise, of_mean.logits, r, begin + r) : sweep(noise, of_mean.q, r, means);
      }
    }
    finish(in, of_mean, means, begin, end - begin, is_done);
  });
}

}  // namespace uq::UQ_ISA
