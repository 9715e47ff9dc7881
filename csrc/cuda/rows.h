// A row of a norm's inputs, shared by a team, and its statistics.
#pragma once

#include "../math/norms.h"
#include "blocks.h"
#include "memory.h"

namespace uq::cuda {

// One thread's share of a row of M arrays: K vectors of each, read once and held in registers.
template <class A, int M, int K>
class Row {
 public:
  // A team with no row passes a width of 0.
  UQ_INLINE Row(const Array (&arrays)[M], int64_t start, int64_t width) : width_(width) {
    // Past the row's end it reads the array's start. A branch around a load would wait for that load.
    typename A::Bits bits[K][M];
    UQ_UNROLL for (int m = 0; m < M; ++m) {
      UQ_UNROLL for (int k = 0; k < K; ++k) {
        bits[k][m] = A::fetch(arrays[m], column(k) < width_ ? start + column(k) : 0);
      }
    }
    UQ_UNROLL for (int k = 0; k < K; ++k) {
      UQ_UNROLL for (int m = 0; m < M; ++m) held_[k][m] = A::widen(arrays[m], bits[k][m]);
    }
  }

  static UQ_INLINE unsigned column(int k) { return (k * blockDim.x + threadIdx.x) * A::kWidth; }

  // Calls body(k, column, vectors) for each of the thread's columns.
  template <class Body>
  UQ_INLINE void each(Body body) const {
    UQ_UNROLL for (int k = 0; k < K; ++k) {
      if (column(k) < width_) body(k, column(k), held_[k]);
    }
  }

 private:
  const unsigned width_;
  typename A::Floats held_[K][M];
};

// A row too wide to hold is read again from cache for each pass, which is where this design gets slow.
template <class A, int M>
class Row<A, M, 0> {
 public:
  UQ_INLINE Row(const Array (&arrays)[M], int64_t start, int64_t width)
      : arrays_(arrays), start_(start), width_(width) {}

  template <class Body>
  UQ_INLINE void each(Body body) const {
    UQ_ROLLED for (int64_t column = threadIdx.x * A::kWidth; column < width_;
                   column += blockDim.x * A::kWidth) {
      typename A::Bits bits[M];
      typename A::Floats x[M];
      UQ_UNROLL for (int m = 0; m < M; ++m) bits[m] = A::fetch(arrays_[m], start_ + column);
      UQ_UNROLL for (int m = 0; m < M; ++m) x[m] = A::widen(arrays_[m], bits[m]);
      body(0, column, x);
    }
  }

 private:
  const Array (&arrays_)[M];
  const int64_t start_, width_;
};

// The positions of the arrays in a Row.
enum { kMean, kVar, kGradMean, kGradVar };

struct Norm {
  int64_t rows, width;
  Shares k;
  float per_column, eps;  // per_column is 1 / width
  bool centered;
};

// As Row in cpu/moments/norms.h: the mean is center + shift, which keeps its digits beside a large common offset.
struct Statistics {
  float center, shift, rho, v_gain, v_floor;

  template <class A, int M, int K>
  UQ_INLINE Statistics(const Row<A, M, K>& row, const Norm& n, float scale) {
    float first[2] = {}, second[2] = {};
    row.each([&](int, int64_t, const auto& x) {
      UQ_UNROLL for (int i = 0; i < A::kWidth; ++i) {
        const float v = x[kVar][i] * scale;
        first[0] += x[kMean][i], first[1] += nan_unless(v >= 0.0f, v);
      }
    });
    team_sum(first);
    center = n.centered ? first[0] * n.per_column : 0.0f;
    row.each([&](int, int64_t, const auto& x) {
      UQ_UNROLL for (int i = 0; i < A::kWidth; ++i) {
        const float d = x[kMean][i] - center;
        second[0] += d, second[1] += d * d;
      }
    });
    team_sum(second);
    shift = n.centered ? second[0] * n.per_column : 0.0f;
    const float v_bar = first[1] * n.per_column, s2 = second[1] * n.per_column - shift * shift;
    rho = rsqrt(max(s2, 0.0f) + n.k.k1 * v_bar + n.eps);
    v_gain = n.k.k2 * scale * rho * rho, v_floor = n.k.k3 * v_bar * rho * rho;
  }

  UQ_INLINE float m_hat(float mu) const { return (mu - center - shift) * rho; }
  UQ_INLINE float v_hat(float unscaled) const { return unscaled * v_gain + v_floor; }
};

}  // namespace uq::cuda
