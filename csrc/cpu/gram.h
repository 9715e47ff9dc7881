// Each example's Gram matrix x diag(weights) x^T, in a little over half the multiplications of a product.
//
// A strip of kWidth tokens is weighted and transposed once, and meets only the tokens from its own first on.
// Those are read where they lie, so the weighted x never exists, and nor does a second copy.
#pragma once

#include "adjoint.h"

namespace uq::UQ_ISA {

static_assert(kWidth <= kGramStrip);

using Quad = float __attribute__((vector_size(16)));

// Four of the eight elements of a and b.
template <int... kIndices>
UQ_INLINE Quad pick(Quad a, Quad b) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, kIndices...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kIndices...});
#endif
}

// panel[width, kWidth] = (x[count, width] * weights)^T. The last token fills the lanes beyond `count`.
UQ_INLINE void pack_strip(const float* x, const float* weights, int64_t count, int64_t width, float* panel) {
  for (int lane = 0; lane < kWidth; lane += 4) {
    const float* from[4];
    for (int j = 0; j < 4; ++j) from[j] = x + smaller(lane + j, count - 1) * width;
    int64_t i = 0;
    for (; i + 4 <= width; i += 4) {
      const Quad w = read<Quad>(weights, i, 0);
      const Quad a = read<Quad>(from[0], i, 0) * w, b = read<Quad>(from[1], i, 0) * w;
      const Quad c = read<Quad>(from[2], i, 0) * w, d = read<Quad>(from[3], i, 0) * w;
      const Quad ab0 = pick<0, 4, 1, 5>(a, b), ab2 = pick<2, 6, 3, 7>(a, b);
      const Quad cd0 = pick<0, 4, 1, 5>(c, d), cd2 = pick<2, 6, 3, 7>(c, d);
      write(panel, (i + 0) * kWidth + lane, 0, pick<0, 1, 4, 5>(ab0, cd0));
      write(panel, (i + 1) * kWidth + lane, 0, pick<2, 3, 6, 7>(ab0, cd0));
      write(panel, (i + 2) * kWidth + lane, 0, pick<0, 1, 4, 5>(ab2, cd2));
      write(panel, (i + 3) * kWidth + lane, 0, pick<2, 3, 6, 7>(ab2, cd2));
    }
    for (; i < width; ++i) {
      for (int j = 0; j < 4; ++j) panel[i * kWidth + lane + j] = from[j][i] * weights[i];
    }
  }
}

// tile[kPanelRows, kWidth] = x[count, width] panel. The last token fills the rows beyond `count`.
UQ_INLINE void multiply_strip(const float* x, const float* panel, int64_t count, int64_t width, float* tile) {
  const float* from[kPanelRows];
  Lanes sums[kPanelRows];
  UQ_UNROLLED(int r = 0; r < kPanelRows; ++r) {
    from[r] = x + smaller(r, count - 1) * width;
    sums[r] = 0.0f;
  }
  _Pragma("GCC unroll 2") for (int64_t i = 0; i < width; ++i) {
    const Lanes right = load(panel + i * kWidth);
    UQ_UNROLLED(int r = 0; r < kPanelRows; ++r) sums[r] = sums[r] + from[r][i] * right;
  }
  UQ_UNROLLED(int r = 0; r < kPanelRows; ++r) store(tile + r * kWidth, sums[r]);
}

inline void weighted_gram(Array x, Array weights, Array gram, Array scratch, uintptr_t spans, int64_t batch,
                          int64_t tokens, int64_t width, int threads) {
  const int64_t strips = ceil_div(tokens, kWidth), jobs = batch * strips;
  if (jobs == 0) return;
  for_each_range(jobs, ceil_div(jobs, threads), threads, [=](int64_t worker, int64_t begin, int64_t end) {
    float *panel = static_cast<float*>(scratch.data) + worker * width * kGramStrip, tile[kPanelRows * kWidth];
    for (int64_t job = begin; job < end; ++job) {
      // Long and short strips alternate, so that any run of jobs has its share of the work.
      const int64_t b = job / strips, turn = job % strips;
      const Tokens live = tokens_of(spans, b, tokens);
      const int64_t first = live.start + (turn % 2 ? strips - 1 - turn / 2 : turn / 2) * kWidth;
      if (first >= live.stop) continue;
      const float* own = static_cast<const float*>(x.data) + b * tokens * width;
      float* out = static_cast<float*>(gram.data) + b * tokens * tokens;
      pack_strip(own + first * width, static_cast<const float*>(weights.data), live.stop - first, width,
                 panel);
      for (int64_t top = first; top < live.stop; top += kPanelRows) {
        multiply_strip(own + top * width, panel, live.stop - top, width, tile);
        for (int64_t t = top; t < smaller(top + kPanelRows, live.stop); ++t) {
          for (int64_t s = first; s < smaller(first + kWidth, t + 1); ++s) {
            out[t * tokens + s] = out[s * tokens + t] = tile[(t - top) * kWidth + s - first];
          }
        }
      }
    }
  });
}

}  // namespace uq::UQ_ISA
