// Moments in one product. A layer's variance is then an outer product, and the next layer needs only two
// sums of each row. So an activation or a norm between them reads three numbers per column and two per row,
// and writes two per row, where it would otherwise read and write a variance for each element.
#pragma once

#include "activations.h"
#include "kernels.h"
#include "norms.h"

namespace uq::UQ_ISA {

// The variance var + [sums, 1] gains. All are float32, and `var` may be absent.
struct Outer {
  Array var, sums, gains;
  int64_t width;

  // Writes `count` columns of one row.
  __attribute__((noinline)) void form(int64_t row, int64_t column, int64_t count, Array out) const {
    const float* own = static_cast<const float*>(sums.data) + 2 * row;
    const float first = own[0], second = own[1];
    const Array a = offset(gains, column), r = offset(a, width), b = offset(r, width);
    const Array v = offset(var, row * width + column);
    for_each_vector(true, 0, count, [&](auto at) UQ_BODY {
      at.store(out, first * at.load(a) + (second * at.load(r) + (at.load(b) + load_or(at, v, 0))));
    });
  }
};

// Each row's sums of (mu^2 + v) shares[0] and v shares[1].
struct Pool {
  Array shares, sums;
  int64_t width;

  // Adds `count` columns of one row, whose moments start at `mean` and `var`. Column 0 starts the sums.
  __attribute__((noinline)) void add(int64_t row, int64_t column, int64_t count, Array mean,
                                     Array var) const {
    const Array b = offset(shares, column), c = offset(b, width);
    double totals[2];
    row_sums(all_float32(mean), count, totals, [&](auto at, Lanes* parts) UQ_BODY {
      const Lanes mu = at.load(mean), v = load_variance(at, var);
      parts[0] = parts[0] + (mu * mu + v) * at.load(b);
      parts[1] = parts[1] + v * at.load(c);
    });
    float* out = static_cast<float*>(sums.data) + 2 * row;
    for (int k = 0; k < 2; ++k) out[k] = (column ? out[k] : 0) + totals[k];
  }
};

// Calls body(row) in parallel.
template <class Body>
void for_rows(int64_t rows, int64_t width, int threads, Body body) {
  for_each_range(rows, ceil_div(2 * kTaskSize, width), threads, [=](int64_t, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) body(row);
  });
}

void pooled_sums(Array mean, Array var, Array shares, Array out_sums, int64_t rows, int64_t width,
                 int threads) {
  const Pool pool{shares, out_sums, width};
  for_rows(rows, width, threads, [=](int64_t row) {
    pool.add(row, 0, width, offset(mean, row * width), offset(var, row * width));
  });
}

// The variance is formed, activated and pooled a chunk at a time, in the first cache.
template <class Activation>
void pooled_moments(Activation f, PooledInput in, PooledOutput out, float var_scale, int64_t rows,
                    int64_t width, int threads) {
  const Outer outer{in.var, in.sums, in.gains, width};
  const Pool pool{out.shares, out.sums, width};
  for_rows(rows, width, threads, [=](int64_t row) {
    alignas(64) float chunk[kChunk];
    for (int64_t column = 0; column < width; column += kChunk) {
      const int64_t start = row * width + column, count = smaller(kChunk, width - column);
      const Array v = floats(chunk), y = offset(out.mean, start);
      outer.form(row, column, count, v);
      activate(f, offset(in.mean, start), v, y, out.shares.data ? v : offset(out.var, start), var_scale, 0,
               count);
      if (out.shares.data) pool.add(row, column, count, y, v);
    }
  });
}

void pooled_activation(int activation, float parameter, PooledInput in, PooledOutput out, float var_scale,
                       int64_t rows, int64_t width, int threads) {
  with_activation(activation, parameter,
                  [&](auto f) { pooled_moments(f, in, out, var_scale, rows, width, threads); });
}

// A row of `out_var` first holds the input's variance, and stays in the first cache through all the steps.
void pooled_norm(PooledInput in, PooledOutput out, NormParameters parameters, int64_t rows, int64_t width,
                 int threads) {
  const Outer outer{in.var, in.sums, in.gains, width};
  const Norm norm(parameters, width);
  const Pool pool{out.shares, out.sums, width};
  for_rows(rows, width, threads, [=](int64_t row) {
    const Array y = offset(out.mean, row * width), v = offset(out.var, row * width);
    outer.form(row, 0, width, v);
    norm.apply(offset(in.mean, row * width), v, y, v);
    if (out.shares.data) pool.add(row, 0, width, y, v);
  });
}

void square_sums(Array weight, Array by_row, Array by_column, int64_t rows, int64_t width, int64_t tasks,
                 int threads) {
  const bool plain = all_float32(weight);
  for_each_range(rows, ceil_div(rows, tasks), threads, [=](int64_t task, int64_t begin, int64_t end) {
    const Array columns = offset(by_column, task * width);
    for (int64_t row = begin; row < end; ++row) {
      const Array w = offset(weight, row * width);
      double total[1];
      row_sums(plain, width, total, [&](auto at, Lanes* sums) UQ_BODY {
        prefetch(w, width + at.index);
        const Lanes x = at.load(w), square = x * x;
        sums[0] = sums[0] + square;
        add_to(at, columns, square);
      });
      static_cast<float*>(by_row.data)[row] = total[0];
    }
  });
}

}  // namespace uq::UQ_ISA
