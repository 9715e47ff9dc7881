// Rounds a matrix to bytes, in the order in which int8_dot.h reads them.
//
// A block is first gathered as float32 [depth, kStrip] in the first cache, whichever way its matrix lies.
// After that every column is a lane, so its scale and its words need no step across lanes.
#pragma once

#include "../panels.h"
#include "noise.h"
#include "rotation.h"

namespace uq::UQ_ISA {

// From [depth, width] with those strides, padded with zeros to whole runs and a whole strip.
UQ_INLINE void gather(Array from, int64_t depth_stride, int64_t width_stride, int64_t depth, int64_t width,
                      Gathered& to) {
  const auto ahead = [=](int64_t index) UQ_BODY { __builtin_prefetch(offset(from, index).data, 0, 2); };
  if (width_stride == 1) {
    for (int64_t k = 0; k < padded_depth(depth); ++k) {
      UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
        const int64_t index = k * depth_stride + v * kNativeWidth, count = width - v * kNativeWidth;
        to[k][v] = k < depth && count > 0 ? load_up_to(from, index, count) : Floats{};
        if (v * kNativeWidth % 16 == 0) ahead(index + kStrip);
      }
    }
    return;
  }
  for (int v = 0; v < kAcross; ++v) {
    for (int64_t k = 0; k < padded_depth(depth); k += kNativeWidth) {
      Floats x[kNativeWidth];
      UQ_UNROLLED(int i = 0; i < kNativeWidth; ++i) {
        const int64_t column = v * kNativeWidth + i;
        x[i] =
            column < width && k < depth ? load_up_to(from, column * width_stride + k, depth - k) : Floats{};
        ahead(column * width_stride + k + kBlock);
      }
      transpose(x);
      UQ_UNROLLED(int i = 0; i < kNativeWidth; ++i) to[k + i][v] = x[i];
    }
  }
}

// Writes the block's scales and squares, and gives what takes each column to its integers. A column that is
// not finite has the scale NaN.
template <bool kIsLeft>
UQ_INLINE void find_scales(const Gathered& x, int64_t depth, Block<kIsLeft>* block,
                           Floats (&inverses)[kAcross]) {
  // As integers, absolute values keep their order, and NaN is the largest. A floor keeps scales normal.
  Ints tops[kAcross];
  UQ_UNROLLED(int v = 0; v < kAcross; ++v) tops[v] = Ints(0x1p-116f + Floats{});
  for (int64_t k = 0; k < depth; ++k) {
    UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
      const Ints size = Ints(size_of(x[k][v]));
      tops[v] = size > tops[v] ? size : tops[v];
    }
  }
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
UQ_INLINE void round_block(const Gathered& x, int64_t depth, Block<kIsLeft>* block) {
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
  constexpr float kRound = 12582912.0f + (kIsLeft ? 0 : kOffset);
  Floats inverses[kAcross];
  find_scales(x, depth, block, inverses);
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
__attribute__((noinline)) void pack_block(Array from, const float* factors, int64_t depth_stride,
                                          int64_t width_stride, int64_t depth, int64_t width, char* to) {
  Gathered x;
  if (all_float32(from) && width == kStrip && depth == kBlock) {
    gather({from.data, DType::kFloat32}, depth_stride, width_stride, kBlock, kStrip, x);
  } else {
    gather(from, depth_stride, width_stride, depth, width, x);
  }
  rotate<kIsLeft>(x, factors, depth);
  round_block(x, padded_depth(depth), reinterpret_cast<Block<kIsLeft>*>(to));
}

}  // namespace uq::UQ_ISA
