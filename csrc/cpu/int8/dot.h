// Each instruction set's sum of products of bytes, and the largest operands with which it cannot overflow.
//
// Operands are rounded in blocks of kBlock along the depth, each with a scale of its own. Only one block is
// ever summed as integers.
#pragma once

#include <type_traits>

#include "../loops.h"
#include "kernels.h"

namespace uq::UQ_ISA {

// The vectors of floats in one row of a strip.
constexpr int kAcross = kStrip / kNativeWidth;

// A step takes kStep of the depth. A register holds that for kColumns columns of the right operand, which is
// stored plus kOffset. kRows x kRegisters sums stay in registers.
#if defined(UQ_VNNI) && defined(UQ_ISA_avx512)
// vpdpbusd: a block's sum is at most 128 * 127 * 255, in 32 bits.
constexpr int kBlock = 128, kStep = 4, kColumns = 16, kOffset = 128, kRows = 8, kRegisters = 2;
constexpr float kLargestLeft = 127, kLargestRight = 127, kLargestNorm = 0;
using Sums = __m512i;

UQ_INLINE Sums dot(Sums sums, int32_t left, Sums right) {
#if defined(__AVX512VNNI__)
  // With the intrinsic, GCC 12 copies every sum twice in each step.
  __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(right), "v"(_mm512_set1_epi32(left)));
  return sums;
#else
  return _mm512_dpbusd_epi32(sums, right, _mm512_set1_epi32(left));
#endif
}
#elif defined(UQ_VNNI)
// The same on 256 bits, as AVX-VNNI. Twelve sums hide its latency, and leave four registers for the operands.
constexpr int kBlock = 128, kStep = 4, kColumns = 8, kOffset = 128, kRows = 6, kRegisters = 2;
constexpr float kLargestLeft = 127, kLargestRight = 127, kLargestNorm = 0;
using Sums = Ints;

UQ_INLINE Sums dot(Sums sums, int32_t left, Sums right) {
  __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(right), "x"(left + Ints{}));
  return sums;
}
#elif defined(UQ_ISA_avx512) || defined(UQ_ISA_avx2)
// vpmaddubsw and vpaddw, in 16 bits. A pair is at most 2 * 63 * 255, and so does not saturate. Rounding moves
// each element by at most 1/2, and a block's Euclidean norm from 178 to less than 181, so by Cauchy-Schwarz
// its true sum is below 2^15. That the sum wraps around on the way does no harm. The blocks are
// short, as a longer one would share that norm among more elements, and leave each with fewer bits.
constexpr int kBlock = 32, kStep = 2, kColumns = 2 * kNativeWidth, kOffset = 128;
constexpr int kRegisters = kStrip / kColumns, kRows = 8 / kRegisters;
constexpr float kLargestLeft = 63, kLargestRight = 127, kLargestNorm = 178;
using Sums = Ints;

UQ_INLINE Sums dot(Sums sums, int32_t left, Sums right) {
#if defined(__AVX2__)
  // With intrinsics, GCC 12 regroups the additions, or copies every sum twice in each step.
  Sums pairs;
  __asm__("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0"
          : "+v"(sums), "=&v"(pairs)
          : "v"(right), "v"(left + Ints{}));
  return sums;
#else
  return Sums(_mm512_add_epi16(__m512i(sums), _mm512_maddubs_epi16(__m512i(right), _mm512_set1_epi32(left))));
#endif
}
#elif defined(UQ_ISA_neon)
// sdot: a block's sum is at most 128 * 127 * 127, in 32 bits.
constexpr int kBlock = 128, kStep = 4, kColumns = 4, kOffset = 0, kRows = 4, kRegisters = 4;
constexpr float kLargestLeft = 127, kLargestRight = 127, kLargestNorm = 0;
using Sums = int32x4_t;

UQ_INLINE Sums dot(Sums sums, int32_t left, Sums right) {
  return vdotq_s32(sums, int8x16_t(right), int8x16_t(vdupq_n_s32(left)));
}
#endif

// The depth is padded with zeros to whole runs of four steps.
constexpr int kRun = 4 * kStep;

constexpr int64_t padded_depth(int64_t depth) { return ceil_div(depth, kRun) * kRun; }

// Vectors of floats for each register of sums. With two, each word holds column j and j + kNativeWidth.
constexpr int kParts = kColumns / kNativeWidth;

UQ_INLINE Floats part_of(Sums sums, int part) {
  const Ints wide = kParts == 1 ? Ints(sums) : Ints(Words(sums) << (part ? 0 : 16)) >> 16;
  return __builtin_convertvector(wide, Floats);
}

// A strip begins with the step and the norm of each of its columns, as noise.h defines them.
struct StripHead {
  float steps[kStrip], norms[kStrip];
};

// Then come its blocks, each with its bytes behind it. `squares` sums those of a column, in steps.
template <bool kIsLeft>
struct Block {
  float scales[kStrip], squares[kStrip];

  static constexpr int kStepBytes = kStrip * kStep;
};

// Each step has one word for a column, ready to be broadcast. `starts` takes kOffset out of the sums.
template <>
struct Block<true> {
  float scales[kStrip], squares[kStrip];
  int32_t starts[kStrip];

  static constexpr int kStepBytes = kStrip * 4;
};

// Of a strip, or of its part before `depth`.
template <bool kIsLeft>
constexpr int64_t strip_bytes(int64_t depth) {
  return sizeof(StripHead) + ceil_div(depth, kBlock) * sizeof(Block<kIsLeft>) +
         padded_depth(depth) / kStep * Block<kIsLeft>::kStepBytes;
}

constexpr int64_t kPrefetchBytes = strip_bytes<false>(128) - sizeof(StripHead);

// tile[kCount, kStrip] (+)= one block's product, for the left's columns from `row` on.
template <bool kIsFirst, int kCount>
UQ_INLINE void multiply_block(const Block<true>* left, const Block<false>* right, int64_t runs, int row,
                              float* tile) {
  for (int first = 0; first < kStrip / kColumns; first += kRegisters) {
    Sums sums[kCount][kRegisters];
    UQ_UNROLLED(int r = 0; r < kCount; ++r) {
      UQ_UNROLLED(int v = 0; v < kRegisters; ++v) sums[r][v] = Sums(left->starts[row + r] + Ints{});
    }
    const int32_t* a = reinterpret_cast<const int32_t*>(left + 1) + row;
    const char* b = reinterpret_cast<const char*>(right + 1);
    // With a second loop for a remainder, GCC 12 copies the sums from register to register.
    _Pragma("GCC unroll 1") for (int64_t run = 0; run < runs; ++run) {
      // Every group of rows prefetches a share of the later blocks, which may not be in any cache.
      __builtin_prefetch(b + kPrefetchBytes + row / kCount % 4 * right->kStepBytes);
      UQ_UNROLLED(int step = 0; step < kRun / kStep; ++step) {
        Sums columns[kRegisters];
        UQ_UNROLLED(int v = 0; v < kRegisters; ++v) columns[v] = read<Sums>(b, 0, first + v);
        UQ_UNROLLED(int r = 0; r < kCount; ++r) {
          UQ_UNROLLED(int v = 0; v < kRegisters; ++v) sums[r][v] = dot(sums[r][v], a[r], columns[v]);
        }
        a += kStrip, b += right->kStepBytes;
      }
    }
    UQ_UNROLLED(int r = 0; r < kCount; ++r) {
      UQ_UNROLLED(int v = 0; v < kRegisters * kParts; ++v) {
        const int at = first * kParts + v;
        // One scale at a time, as their product could underflow.
        Floats x = part_of(sums[r][v / kParts], v % kParts) * read<Floats>(right->scales, 0, at);
        x *= left->scales[row + r];
        write(tile, r * kStrip, at, kIsFirst ? x : x + read<Floats>(tile, r * kStrip, at));
      }
    }
  }
}

// Memory that the caller needs next: `bytes` for each row of a tile, `stride` apart.
struct Ahead {
  const void* data;
  int64_t stride, bytes;
};

// tile[height, kStrip] = left^T right, for one strip of each. `depth` is at least 1.
__attribute__((noinline)) inline void multiply_strips(const char* left, const char* right, int64_t depth,
                                                      int64_t height, float* tile, Ahead ahead) {
  // If groups of kRows do not fill a strip, its last eight rows go in two groups of four.
  constexpr int kEdge = kStrip % kRows ? kStrip - 8 : kStrip;
  static_assert(kEdge % kRows == 0);
  for (int64_t k = 0; k < depth; k += kBlock) {
    const auto* a = reinterpret_cast<const Block<true>*>(left + strip_bytes<true>(k));
    const auto* b = reinterpret_cast<const Block<false>*>(right + strip_bytes<false>(k));
    const int64_t runs = ceil_div(smaller(kBlock, depth - k), kRun), line = k / kBlock * 64;
    int row = 0;
    const auto group = [&](auto rows) UQ_BODY {
      constexpr int kCount = decltype(rows)::value;
      // A few lines at a time, as the multiplications would wait behind a burst of them.
      if (line < ahead.bytes) {
        const char* first = static_cast<const char*>(ahead.data) + row * ahead.stride + line;
        UQ_UNROLLED(int r = 0; r < kCount; ++r) __builtin_prefetch(first + r * ahead.stride, 0, 2);
      }
      k ? multiply_block<false, kCount>(a, b, runs, row, tile + row * kStrip)
        : multiply_block<true, kCount>(a, b, runs, row, tile + row * kStrip);
      row += kCount;
    };
    while (row < smaller(height, kEdge)) group(std::integral_constant<int, kRows>{});
    if constexpr (kEdge < kStrip) {
      while (row < height) group(std::integral_constant<int, 4>{});
    }
  }
}

}  // namespace uq::UQ_ISA
