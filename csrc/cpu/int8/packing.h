// Rounds a matrix to bytes, in the order in which dot.h reads them.
//
// A block is first gathered as float32 [depth, kStrip] in the first cache, whichever way its matrix lies.
// After that every column is a lane, so its scale and its words need no step across lanes.
#pragma once

#include "rotation.h"

namespace uq::UQ_ISA {

// Writes the block's scales and squares, and gives what takes each column to its integers. A column that is
// not finite has the scale NaN.
template <bool kIsLeft>
UQ_INLINE void find_scales(const Gathered& x, int64_t depth, const Ints (&tops)[kAcross],
                           Block<kIsLeft>* block, Floats (&inverses)[kAcross]) {
  UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
    inverses[v] = (kIsLeft ? kLargestLeft : kLargestRight) / Floats(tops[v]);
  }
  // Four sums side by side, so that the additions overlap. The depth is a multiple of four.
  Floats sums[4][kAcross] = {};
  for (int64_t k = 0; k < depth; k += 4) {
    UQ_UNROLLED(int n = 0; n < 4 * kAcross; ++n) {
      const Floats steps = x[k + n / kAcross][n % kAcross] * inverses[n % kAcross];
      sums[n / kAcross][n % kAcross] += steps * steps;
    }
  }
  UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
    Floats squares = (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]);
    if constexpr (kLargestNorm > 0) {
      const Floats excess = larger(squares * (1 / (kLargestNorm * kLargestNorm)), 1.0f + Floats{});
      inverses[v] /= square_root(excess);
      squares /= excess;
    }
    write(block->scales, 0, v, 1.0f / inverses[v] + Floats(tops[v]) * 0.0f);
    write(block->squares, 0, v, squares);
  }
}

// `depth` is a multiple of a run of steps.
template <bool kIsLeft>
UQ_INLINE void round_block(const Gathered& x, int64_t depth, const Ints (&tops)[kAcross],
                           Block<kIsLeft>* block) {
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
  constexpr float kRound = 12582912.0f + (kIsLeft ? 0 : kOffset);
  Floats inverses[kAcross];
  find_scales(x, depth, tops, block, inverses);
  Words totals[kAcross] = {};
  char* to = reinterpret_cast<char*>(block + 1);
  for (int64_t k = 0; k < depth; k += kStep, to += block->kStepBytes) {
    Words words[kAcross] = {};
    UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
      UQ_UNROLLED(int i = 0; i < kStep; ++i) {
        const Words bits = Words(x[k + i][v] * inverses[v] + kRound);
        totals[v] += bits;
        words[v] |= (bits & 0xff) << 8 * i;
      }
    }
    UQ_UNROLLED(int v = 0; v < (kIsLeft ? kAcross : kAcross / kParts); ++v) {
      if constexpr (kParts == 1)
        write(to, 0, v, words[v]);
      else
        write(to, 0, v, kIsLeft ? words[v] | words[v] << 16 : words[2 * v] | words[2 * v + 1] << 16);
    }
  }
  if constexpr (kIsLeft) {
    UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
      const Words start = (Words(kRound + Floats{}) * uint32_t(depth) - totals[v]) * kOffset;
      write(block->starts, 0, v, kParts == 1 ? start : (start & 0xffff) | start << 16);
    }
  }
}

template <bool kIsLeft>
__attribute__((noinline)) void pack_block(const Window& from, const BlockFactors& factors, Floats* squares,
                                          char* strip, int64_t k) {
  Gathered x;
  mix_within_runs(from, factors, squares, x);
  // This floor keeps the scales normal.
  Ints tops[kAcross];
  UQ_UNROLLED(int v = 0; v < kAcross; ++v) tops[v] = Ints(0x1p-116f + Floats{});
  const int64_t depth = padded_depth(from.depth);
  mix_between_runs(x, depth, kPerPlace<kIsLeft>.stretches, tops);
  round_block(x, depth, tops, reinterpret_cast<Block<kIsLeft>*>(strip + strip_bytes<kIsLeft>(k)));
}

// Packed matrices [depth, width].
struct Strips {
  char* data;
  bool is_left;
  int64_t count, bytes;

  Strips(char* start, bool left, int64_t depth, int64_t width)
      : data(start),
        is_left(left),
        count(ceil_div(width, kStrip)),
        bytes(left ? strip_bytes<true>(depth) : strip_bytes<false>(depth)) {}
  char* at(int64_t matrix, int64_t column) const { return data + (matrix * count + column / kStrip) * bytes; }
};

inline int64_t packed_bytes(bool is_left, int64_t depth, int64_t width) {
  const Strips strips(nullptr, is_left, depth, width);
  return strips.count * strips.bytes;
}

// How `pack` reads its source. Matrix b belongs to example b % examples.
struct Packing {
  const float* factors;  // [examples, depth], which multiply the rows
  int64_t examples = 1;
  uintptr_t spans = 0;              // or int64 [examples, 2]: only that span of the depth counts
  const int64_t* chosen = nullptr;  // as for a Window
  float* squares = nullptr;         // gets each column's sum of squares, [batch, width]
  const float* weights = nullptr;   // [examples, depth], of those squares
};

inline void pack(Matrices source, Packing how, Strips strips, int threads) {
  // A task takes a few strips through each block, so that it reads long runs of memory.
  constexpr int64_t kMostStrips = 8;
  const bool has_long_columns = source.width_stride != 1 && source.depth > kBlock;
  const int64_t shared = ceil_div(source.batch * strips.count, 2 * threads);
  const int64_t each = has_long_columns || shared == 0 ? 1 : smaller(kMostStrips, shared);
  const int64_t groups = ceil_div(strips.count, each);
  const auto pack_one = strips.is_left ? pack_block<true> : pack_block<false>;
  const auto summarize = strips.is_left ? summarize_strip<true> : summarize_strip<false>;
  for_each_range(source.batch * groups, 1, threads, [=](int64_t job, int64_t, int64_t) {
    const int64_t b = job / groups, first = job % groups * each, count = smaller(each, strips.count - first);
    const auto [start, stop] = tokens_of(how.spans, b % how.examples, source.depth);
    Floats squares[kMostStrips][kAcross] = {};
    for (int64_t k = start; k < stop; k += kBlock) {
      const int64_t depth = smaller(kBlock, stop - k), at = b % how.examples * source.depth + k;
      const BlockFactors factors(how.factors + at, how.weights ? how.weights + at : nullptr, depth);
      for (int64_t s = 0; s < count; ++s) {
        const int64_t column = (first + s) * kStrip;
        pack_one(Window(source, b, k, column, depth, how.chosen), factors, how.squares ? squares[s] : nullptr,
                 strips.at(b, column), k - start);
      }
    }
    for (int64_t s = 0; s < count; ++s) summarize(strips.at(b, (first + s) * kStrip), stop - start);
    if (!how.squares) return;
    const int64_t columns = smaller(count * kStrip, source.width - first * kStrip);
    __builtin_memcpy(how.squares + b * source.width + first * kStrip, squares, columns * sizeof(float));
  });
}

}  // namespace uq::UQ_ISA
