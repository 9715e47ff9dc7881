// Each example's Gram matrix x diag(weights) x^T, in a little over half the multiplications of a product.
//
// A strip of kWidth tokens is weighted and transposed once, and meets only the tokens from its own first on.
// Those are read where they lie, so the weighted x never exists, and nor does a second copy.
#pragma once

#include "../microkernel.h"
#include "../panels.h"
#include "kernels.h"

namespace uq::UQ_ISA {

void weighted_gram(Array x, Array weights, Array gram, Array scratch, uintptr_t spans, int64_t batch,
                   int64_t tokens, int64_t width, int threads) {
  const int64_t strips = ceil_div(tokens, kWidth), jobs = batch * strips;
  if (jobs == 0) return;
  for_each_range(jobs, ceil_div(jobs, threads), threads, [=](int64_t worker, int64_t begin, int64_t end) {
    float* panel = as_floats(scratch) + worker * width * kWidestPanel;
    for (int64_t job = begin; job < end; ++job) {
      // Long and short strips alternate, so that any run of jobs has its share of the work.
      const int64_t b = job / strips, turn = job % strips;
      const Tokens live = tokens_of(spans, b, tokens);
      const int64_t first = live.start + (turn % 2 ? strips - 1 - turn / 2 : turn / 2) * kWidth;
      if (first >= live.stop) continue;
      const float* own = as_floats(x) + (b * tokens + first) * width;
      float* out = as_floats(gram) + (b * tokens + first) * tokens + first;
      pack_transposed(own, width, live.stop - first, width, panel);
      for (int64_t i = 0; i < width; ++i)
        store(panel + i * kWidth, load(panel + i * kWidth) * as_floats(weights)[i]);
      multiply(live.stop - first, {{own, width, 1}, {panel}, width}, {}, [&](int64_t t, Lanes sums) UQ_BODY {
        float row[kWidth];
        store(row, sums);
        for (int64_t s = 0; s < smaller(kWidth, t + 1); ++s)
          out[t * tokens + s] = out[s * tokens + t] = row[s];
      });
    }
  });
}

}  // namespace uq::UQ_ISA
