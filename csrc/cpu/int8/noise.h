// The rounding noise of a product, from the scales of its operands, and the test of a row against it.
//
// In a sum of terms a_k b_k, rounding moves each a_k by a share of its block's step, and each b_k likewise.
// After the rotation of rotation.h, the errors add up as noise, of a size in proportion to
//
//     spread = step(a) norm(b) + norm(a) step(b).
//
// With several blocks, the left's step and norm are summed in squares, and the right's are their largest.
// The noise then has a standard deviation of about a fifth of the spread.
#pragma once

#include "dot.h"

namespace uq::UQ_ISA {

// A row of signed values passes if most of these differences exceed so many times their two spreads. The
// first limits the noise to about 4% of a typical element, and the second to 10% of a typical difference.
constexpr float kWithinRow = 2.5f, kBetweenRows = 1.0f;

// A row of variances passes if the noise in each has a standard deviation of at most this share of it.
constexpr float kNoiseOfVariances = 0.04f;

// Rounding errors average out over an example's tokens, unless one holds most of its gradient, as the last
// one does in a language model. So a token with this share of the squared gradient fails.
constexpr double kHeavyShare = 0.5;

// The shares of a variance sum S G^2 that the rounding noise may have. The sum of the noise adds half its
// share to an sd. The noise in one element moves an sd by the root of its share, at worst, if it is the whole
// sum.
constexpr float kShareOfNoise = 0.01f, kShareOfOneElement = 0.0075f * 0.0075f;

// The variance of the noise over the sum of the squares of the spread's two terms.
constexpr float kNoiseVariance = 1.0f / 12;

UQ_INLINE const StripHead& head_of(const char* strip) { return *reinterpret_cast<const StripHead*>(strip); }

UQ_INLINE Floats size_of(Floats x) { return Floats(Ints(x) & 0x7fffffff); }
UQ_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

UQ_INLINE Lanes among_zeros(Floats x) {
  Lanes lanes = 0.0f;
  lanes.v[0] = x;
  return lanes;
}

UQ_INLINE Floats square_root(Floats x) { return sqrt(among_zeros(x)).v[0]; }

// Fills in the head of a strip whose blocks are packed.
template <bool kIsLeft>
void summarize_strip(char* strip, int64_t depth) {
  auto* head = reinterpret_cast<StripHead*>(strip);
  const auto block = [=](int64_t k) {
    return reinterpret_cast<const Block<kIsLeft>*>(strip + strip_bytes<kIsLeft>(k));
  };
  for (int v = 0; v < kAcross; ++v) {
    Floats top = {};
    for (int64_t k = 0; k < depth; k += kBlock) top = larger(read<Floats>(block(k)->scales, 0, v), top);
    // In units of the largest step, so that no square overflows.
    const Floats unit = 1.0f / top;
    Floats steps = {}, norms = {};
    for (int64_t k = 0; k < depth; k += kBlock) {
      const Floats step = read<Floats>(block(k)->scales, 0, v) * unit;
      const Floats squares = step * step * read<Floats>(block(k)->squares, 0, v);
      const Floats live_step = squares > 0 ? step * step : Floats{};  // Zeros are exact.
      steps = kIsLeft ? steps + live_step : larger(live_step, steps);
      norms = kIsLeft ? norms + squares : larger(squares, norms);
    }
    write(head->steps, 0, v, top * square_root(steps));
    write(head->norms, 0, v, top * square_root(norms));
  }
}

// For each row of a strip, how many more of its tests failed than passed, lane by lane.
struct Votes {
  Ints within[kStrip], between[kStrip];
};

UQ_INLINE int32_t total_of(Ints votes) { return sum(among_zeros(__builtin_convertvector(votes, Floats))); }

UQ_INLINE Ints vote(Floats difference, Floats least) {
  // A true comparison is -1. A NaN does not vote, and nor do zeros.
  return (size_of(difference) > least) - (size_of(difference) < least);
}

// Tests the rows of a tile of signed values. What counts is not their size, but what is left of it after a
// norm has taken out the mean of a row, or the mean over the rows. Each column is first divided by the norm
// of its right operand, and a majority decides, so that no outlying column hides the others.
UQ_INLINE void test_signed(const float* tile, int64_t height, const StripHead& left, const StripHead& right,
                           Votes& votes) {
  Floats units[kAcross], steps[kAcross], is_live[kAcross];
  UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
    const Floats norms = read<Floats>(right.norms, 0, v);
    units[v] = norms > 0 ? 1.0f / norms : Floats{};
    is_live[v] = norms > 0 ? 1.0f + Floats{} : Floats{};
    steps[v] = read<Floats>(right.steps, 0, v) * units[v];
  }
  UQ_UNROLLED(int v = 0; v < kAcross; v += 2) {
    Floats above = {}, spread_above = {};
    for (int64_t r = 0; r < height; ++r) {
      const Floats first = read<Floats>(tile, r * kStrip, v) * units[v];
      const Floats second = read<Floats>(tile, r * kStrip, v + 1) * units[v + 1];
      const Floats spread = left.steps[r] * is_live[v] + left.norms[r] * steps[v];
      const Floats both = spread + left.steps[r] * is_live[v + 1] + left.norms[r] * steps[v + 1];
      votes.within[r] += vote(first - second, kWithinRow * both);
      if (r > 0) votes.between[r] += vote(first - above, kBetweenRows * (spread + spread_above));
      above = first, spread_above = spread;
    }
  }
}

// Whether the noise in one row of a tile of variances is too large, with each block's own steps and norms.
__attribute__((noinline)) inline bool is_too_noisy(const float* variances, int64_t r, const char* left,
                                                   const char* right, int64_t depth) {
  Floats units[kAcross], shares[kAcross] = {};
  UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
    units[v] = 1.0f / larger(read<Floats>(variances, 0, v), 0x1p-126f + Floats{});
  }
  for (int64_t k = 0; k < depth; k += kBlock) {
    const auto* a = reinterpret_cast<const Block<true>*>(left + strip_bytes<true>(k));
    const auto* b = reinterpret_cast<const Block<false>*>(right + strip_bytes<false>(k));
    UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
      const Floats step = a->scales[r] * read<Floats>(b->scales, 0, v) * units[v];
      const Floats squares = read<Floats>(b->squares, 0, v);
      // A block of zeros is exact.
      shares[v] += squares * a->squares[r] > 0 ? step * step * (a->squares[r] + squares) : Floats{};
    }
  }
  Ints failures = {};
  UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
    failures |= kNoiseVariance * shares[v] > kNoiseOfVariances * kNoiseOfVariances;
  }
  return total_of(failures) != 0;
}

// Tests the rows of a tile of variances. One failure is enough, so passes do not count. The spread settles
// most rows, but overstates the noise where the blocks' scales differ.
UQ_INLINE void test_variances(const float* tile, int64_t height, const char* left, const char* right,
                              int64_t depth, Votes& votes) {
  const StripHead &a = head_of(left), &b = head_of(right);
  for (int64_t r = 0; r < height; ++r) {
    Ints doubts = {};
    UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
      const Floats norms = read<Floats>(b.norms, 0, v), steps = read<Floats>(b.steps, 0, v);
      const Floats noise = __builtin_sqrtf(kNoiseVariance) * (a.steps[r] * norms + a.norms[r] * steps);
      doubts |= noise > kNoiseOfVariances * read<Floats>(tile, r * kStrip, v);
    }
    if (total_of(doubts) != 0 && votes.within[r][0] == 0) {
      votes.within[r][0] = is_too_noisy(tile + r * kStrip, r, left, right, depth);
    }
  }
}

// Calls mark(row) for each coarse row, given the votes [parts, rows, 2] of all parts of each row.
template <class Mark>
void find_coarse_rows(const int32_t* votes, int64_t parts, int64_t rows, bool compares_rows, Mark mark) {
  for (int64_t row = 0; row < rows; ++row) {
    int64_t within = 0, between = 0;
    for (int64_t part = 0; part < parts; ++part) {
      within += votes[(part * rows + row) * 2];
      between += votes[(part * rows + row) * 2 + 1];
    }
    if (within > 0) mark(row);
    if (!compares_rows || between <= 0) continue;
    // This row is too like the one above. Rows were not compared across strips, so their neighbours fail too.
    for (int64_t near = row < 2 ? 0 : row - 2; near < smaller(row + 2, rows); ++near) mark(near);
  }
}

// The covariance's noise. For each row of a strip, this sums S times the squares of the inputs' norms
// and steps, lane by lane.
struct RowWeights {
  Floats of_norms[kStrip], of_steps[kStrip];
};

// S times the rounding variance of one output's G, lane by lane: its sum, and a bound on its largest term.
struct WeightedNoise {
  Floats sum, top;

  UQ_INLINE void add_strip(const StripHead& grads, const RowWeights& weights, int64_t height) {
    for (int64_t r = 0; r < height; ++r) {
      const float step = grads.steps[r], norm = grads.norms[r];
      const Floats terms = step * step * weights.of_norms[r] + norm * norm * weights.of_steps[r];
      sum += terms;
      top = larger(terms, top);
    }
  }
};

}  // namespace uq::UQ_ISA
