// Sums over S draws p = softmax(log q + d) of a row's probabilities: of p, (p - q)^2, KL(p, q) and the
// entropy.
//
// One sweep finds each draw's normalizer, and a second adds up. No draw is stored.
#pragma once

#include "kernels.h"
#include "terms.h"

namespace uq::UQ_ISA {

// A few rows take each block of columns in turn, so that draws which they share come from the second cache.
constexpr int64_t kSumRows = 8, kSumDraws = 64, kSumColumns = 512;

// One block of one row, in whole vectors.
struct ClassBlock {
  alignas(64) float log_q[kSumColumns], sd[kSumColumns], d[kSumColumns];
  int64_t size, padded;

  UQ_INLINE ClassBlock(Array log_qs, Array sds, float scale, int64_t size)
      : size(size), padded(ceil_div(size, kWidth) * kWidth) {
    for_each_vector(true, 0, size, [&](auto at) UQ_BODY {
      store(log_q + at.index, at.inside(at.load(log_qs), kMasked));
      store(sd + at.index, load_or(at, sds, 1) * scale);
    });
  }

  template <class At>
  UQ_INLINE Lanes deviation(At at, Array draw) const {
    const Lanes d = load_or(at, draw, 0) * load(sd + at.index);
    return select(load(log_q + at.index) <= kMasked, 0.0f, max(d, -1e30f));
  }

  // Adds to a draw's normalizer, which is total exp(top).
  UQ_INLINE void normalize(Array draw, float& top, float& total) {
    Lanes tops = top, sums = 0.0f;
    for_each_vector(true, 0, size, [&](auto at) UQ_BODY {
      const Lanes x = load(log_q + at.index) + deviation(at, draw);
      store(d + at.index, x);
      tops = max(tops, x);
    });
    const float peak = largest(tops);
    for (int64_t c = 0; c < padded; c += kWidth) sums = sums + pow2((load(d + c) - peak) * kLog2e);
    total = (peak == top ? total : total * __builtin_expf(top - peak)) + sum(sums), top = peak;
  }
};

void softmax_sums(LogitDraws in, SoftmaxSums out, int threads) {
  const int64_t step = in.rows < threads * kSumRows ? 1 : kSumRows;
  for_each_range(in.rows, step, threads, [=](int64_t, int64_t begin, int64_t end) {
    double divergences[kSumRows] = {}, entropies[kSumRows] = {};
    const auto each_block = [&](auto body) UQ_BODY {
      for (int64_t column = 0; column < in.classes; column += kSumColumns) {
        for (int64_t row = begin; row < end; ++row) {
          const int64_t start = row * in.classes + column;
          ClassBlock block(offset(in.log_q, start), offset(in.sd, start), in.scale,
                           smaller(kSumColumns, in.classes - column));
          body(block, row - begin, start, offset(in.draws, row * in.row_stride + column));
        }
      }
    };
    for (int64_t first = 0; first < in.samples; first += kSumDraws) {
      const int64_t count = smaller(kSumDraws, in.samples - first);
      // One more draw has no noise. Measured from its normalizer, any other such draw has a gap of exactly 0.
      float tops[kSumRows][kSumDraws + 1], shifts[kSumRows][kSumDraws + 1] = {};
      for (auto& row : tops) {
        for (float& top : row) top = -1e30f;
      }
      each_block([&](ClassBlock& block, int64_t r, int64_t, Array own) UQ_BODY {
        for (int64_t s = 0; s <= count; ++s) {
          block.normalize(s < count ? offset(own, (first + s) * in.sample_stride) : Array{}, tops[r][s],
                          shifts[r][s]);
        }
      });
      for (int64_t r = 0; r < end - begin; ++r) {
        for (int64_t s = 0; s < count; ++s) {
          shifts[r][s] =
              double(tops[r][s]) - tops[r][count] + __builtin_log(double(shifts[r][s]) / shifts[r][count]);
        }
      }
      each_block([&](ClassBlock& block, int64_t r, int64_t start, Array own) UQ_BODY {
        alignas(64) float qs[kSumColumns], ps[kSumColumns] = {}, changes[kSumColumns] = {};
        for (int64_t c = 0; c < block.padded; c += kWidth)
          store(qs + c, pow2(load(block.log_q + c) * kLog2e));
        Lanes terms = 0.0f, entropy = 0.0f;
        for (int64_t s = 0; s < count; ++s) {
          const Array draw = offset(own, (first + s) * in.sample_stride);
          const float shift = shifts[r][s];
          for_each_vector(true, 0, block.size, [&](auto at) UQ_BODY {
            const Lanes gap = block.deviation(at, draw) - shift, q = load(qs + at.index);
            const Lanes log_p = min(load(block.log_q + at.index) + gap, 0.0f);
            const Lanes p = at.inside(pow2(log_p * kLog2e));
            const auto [term, change] = divergence(p, q, gap);
            terms = terms + term;
            entropy = entropy - p * log_p;
            store(ps + at.index, load(ps + at.index) + p);
            store(changes + at.index, load(changes + at.index) + change * change);
          });
        }
        divergences[r] += sum(terms), entropies[r] += sum(entropy);
        for_each_vector(true, 0, block.size, [&](auto at) UQ_BODY {
          const Array p = offset(out.probs, start), square = offset(out.squares, start);
          at.store(p, load(ps + at.index) + (first ? at.load(p) : 0.0f));
          at.store(square, load(changes + at.index) + (first ? at.load(square) : 0.0f));
        });
      });
    }
    for (int64_t row = begin; row < end; ++row) {
      as_floats(out.totals)[2 * row] = divergences[row - begin];
      as_floats(out.totals)[2 * row + 1] = entropies[row - begin];
    }
  });
}

}  // namespace uq::UQ_ISA
