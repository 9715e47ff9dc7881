// Copies matrices into the panels that the microkernels read, as they are or transposed.
#pragma once

#include <utility>

#include "loops.h"

namespace uq::UQ_ISA {

// The first or the second half of a0, b0, a1, b1 and so on.
template <int kFrom, int... kLane>
UQ_INLINE Floats interleave(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kFrom + kLane / 2 + kLane % 2 * kNativeWidth)...);
#else
  return __builtin_shuffle(a, b, Ints{(kFrom + kLane / 2 + kLane % 2 * kNativeWidth)...});
#endif
}

UQ_INLINE void transpose(Floats (&x)[kNativeWidth]) {
  constexpr int kHalf = kNativeWidth / 2;
  constexpr std::make_integer_sequence<int, kNativeWidth> kLanes;
  UQ_UNROLLED(int round = 1; round < kNativeWidth; round *= 2) {
    Floats y[kNativeWidth];
    UQ_UNROLLED(int i = 0; i < kHalf; ++i) {
      y[2 * i] = interleave<0>(x[i], x[i + kHalf], kLanes);
      y[2 * i + 1] = interleave<kHalf>(x[i], x[i + kHalf], kLanes);
    }
    UQ_UNROLLED(int i = 0; i < kNativeWidth; ++i) x[i] = y[i];
  }
}

// Copies [tokens, length] out of a matrix, whose rows would collide in the cache, into panels of
// [tokens, kPanel], as float32 with the last vector's padding zero.
template <int kPanel>
__attribute__((noinline)) void pack_panels(Array from, int64_t stride, int64_t tokens, int64_t length,
                                           float* to) {
  const auto pack = [=](Array a) UQ_BODY {
    const int64_t whole = length / kPanel * kPanel;
    for (int64_t t = 0; whole && t < tokens; ++t) {
      for (int64_t c = 0; c < whole; c += kPanel) {
        UQ_UNROLLED(int i = 0; i < kPanel; i += kNativeWidth) {
          write(to, c * tokens + t * kPanel + i, 0, load_up_to(a, t * stride + c + i, kNativeWidth));
        }
      }
    }
    for (int64_t c = whole; c < length; c += kNativeWidth) {
      float* column = to + whole * tokens + c - whole;
      for (int64_t t = 0; t < tokens; ++t) {
        write(column, t * kPanel, 0, load_up_to(a, t * stride + c, length - c));
      }
    }
  };
  all_float32(from) ? pack({from.data, DType::kFloat32}) : pack(from);
}

// panel[depth, kWidth] = from[count, depth]^T, with zeros beyond `count`.
__attribute__((noinline)) inline void pack_transposed(const float* from, int64_t stride, int64_t count,
                                                      int64_t depth, float* panel) {
  for (int v = 0; v < kVectors; ++v) {
    for (int64_t k = 0; k < depth; k += kNativeWidth) {
      Floats x[kNativeWidth];
      UQ_UNROLLED(int i = 0; i < kNativeWidth; ++i) {
        const int64_t row = v * kNativeWidth + i;
        x[i] = row < count ? load_up_to(floats(from), row * stride + k, depth - k) : Floats{};
      }
      transpose(x);
      UQ_UNROLLED(int i = 0; i < kNativeWidth; ++i) {
        if (k + i < depth) write(panel, (k + i) * kWidth, v, x[i]);
      }
    }
  }
}

// The inverse of pack_transposed, for the first `count` rows.
__attribute__((noinline)) inline void unpack_transposed(const float* panel, int64_t count, int64_t depth,
                                                        float* to, int64_t stride) {
  const int64_t whole = depth / kNativeWidth * kNativeWidth;
  for (int v = 0; v < kVectors; ++v) {
    for (int64_t k = 0; k < whole; k += kNativeWidth) {
      Floats x[kNativeWidth];
      UQ_UNROLLED(int i = 0; i < kNativeWidth; ++i) x[i] = read<Floats>(panel, (k + i) * kWidth, v);
      transpose(x);
      UQ_UNROLLED(int i = 0; i < kNativeWidth; ++i) {
        if (v * kNativeWidth + i < count) write(to, (v * kNativeWidth + i) * stride + k, 0, x[i]);
      }
    }
  }
  for (int64_t k = whole; k < depth; ++k) {
    for (int64_t row = 0; row < count; ++row) to[row * stride + k] = panel[k * kWidth + row];
  }
}

}  // namespace uq::UQ_ISA
