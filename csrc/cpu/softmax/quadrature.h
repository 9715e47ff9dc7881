// The statistics of a sigmoid of one Gaussian logit, by the quadrature of the reference, with a row in each
// lane. One sweep finds the mean probability, and a second compares each node with it.
//
// The logit is reflected to a negative mean. The probability of "yes" is then the small one, which has all
// its digits.
#pragma once

#include "kernels.h"
#include "terms.h"

namespace uq::UQ_ISA {

// The nodes, how many standard deviations they span, and the logit within which they are densest.
constexpr int kNodes = 64;
constexpr float kReach = 8, kKnee = 4;

UQ_INLINE Lanes inverse_sinh(Lanes x) {
  const Lanes size = log(abs(x) + sqrt(x * x + 1.0f));
  return select(x < 0.0f, -size, size);
}

struct SigmoidStatistics {
  Lanes yes, no, variance, entropy, expected_entropy, information;

  UQ_INLINE SigmoidStatistics(Lanes mean, Lanes sd) {
    const Lanes width = max(sd, 1.0f), centre = max(mean, -2 * kReach * width), inverse_width = rcp(width);
    const Lanes low = inverse_sinh((centre - kReach * width) * (1 / kKnee));
    const Lanes high = inverse_sinh((centre + kReach * width) * (1 / kKnee));
    struct {
      Lanes weight, yes, no, log_yes, log_no;
    } nodes[kNodes];
    Lanes total = yes = no = variance = expected_entropy = information = 0.0f;
    for (int i = 0; i < kNodes; ++i) {
      const Lanes rising = exponential(low + (high - low) * (i / (kNodes - 1.0f))), falling = rcp(rising);
      const Lanes z = (kKnee / 2 * (rising - falling) - centre) * inverse_width;
      const Lanes x = max(mean + sd * z, kMasked), odds = exponential(-abs(x));
      const Lanes larger = rcp(1.0f + odds), log_total = log_one_plus(odds);
      const auto& node = nodes[i] = {
          (rising + falling) * exponential(-0.5f * z * z), select(x < 0.0f, odds * larger, larger),
          select(x < 0.0f, larger, odds * larger), min(x, 0.0f) - log_total, -max(x, 0.0f) - log_total};
      total = total + node.weight, yes = yes + node.weight * node.yes, no = no + node.weight * node.no;
      expected_entropy = expected_entropy - node.weight * (node.yes * node.log_yes + node.no * node.log_no);
    }
    const Lanes inverse = rcp(total);
    yes = yes * inverse, no = select(yes < 0.25f, 1.0f - yes, no * inverse);
    const Lanes log_yes = log(max(yes, kLeastProb)), log_no = log_one_plus(-yes);
    for (const auto& node : nodes) {
      const Divergence of_yes = divergence(node.yes, yes, node.log_yes - log_yes);
      information =
          information + node.weight * (of_yes.term + divergence(node.no, no, node.log_no - log_no).term);
      variance = variance + node.weight * of_yes.change * of_yes.change;
    }
    const Mask is_certain = (sd == 0.0f) & (mean == mean);
    variance = select(is_certain, 0.0f, variance * inverse);
    information = select(is_certain, 0.0f, max(information * inverse, 0.0f));
    entropy = -yes * log_yes - no * log_no, expected_entropy = expected_entropy * inverse;
  }
};

void sigmoid_statistics(GaussianLogits in, int threads) {
  for_each_range(in.rows, kWidth, threads, [=](int64_t, int64_t begin, int64_t end) {
    alignas(64) float means[kWidth] = {}, variances[kWidth] = {}, results[6][kWidth];
    for (int64_t row = begin; row < end; ++row) {
      const float* mean = as_floats(in.mean) + row * in.classes;
      const float* cov = as_floats(in.cov) + row * in.classes * (in.is_diagonal ? 1 : in.classes);
      float logit = mean[0], variance = cov[0];
      if (in.classes == 2) {
        logit = mean[1] - mean[0];
        variance = in.is_diagonal ? cov[0] + cov[1] : cov[0] + cov[3] - 2 * cov[1];
        if (!in.is_diagonal && variance < 0) variance = 0;
      }
      means[row - begin] = logit, variances[row - begin] = __builtin_isfinite(logit) ? variance : 0;
    }
    const float scale = 1 / in.temperature;
    const Lanes mean = load(means) * scale;
    const SigmoidStatistics found(-abs(mean), sqrt(load(variances)) * scale);
    store(results[0], select(mean > 0.0f, found.yes, found.no));
    store(results[1], select(mean > 0.0f, found.no, found.yes));
    store(results[2], found.variance), store(results[3], found.entropy);
    store(results[4], found.expected_entropy), store(results[5], found.information);
    for (int64_t row = begin; row < end; ++row) {
      float *probs = as_floats(in.by_class) + 2 * row, *probs_var = probs + 2 * in.rows;
      for (int c = 0; c < 2; ++c) probs[c] = results[c][row - begin], probs_var[c] = results[2][row - begin];
      for (int k = 0; k < 3; ++k) as_floats(in.by_row)[k * in.rows + row] = results[3 + k][row - begin];
    }
  });
}

}  // namespace uq::UQ_ISA
