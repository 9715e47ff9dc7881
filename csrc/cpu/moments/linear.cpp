// The moments of a linear layer, and their gradients. Each pass is three products on the microkernel.
//
// The right operand of a pass is Gaussian, with a mean m and a variance s. A block of it is packed as m, s
// and m^2 + s, and stays in the second cache while strips of the left operand go by. So no square is ever in
// memory. Each sum runs along the depth in one order, whatever the number of threads.
#include "../microkernel.h"
#include "../panels.h"
#include "kernels.h"

namespace uq::UQ_ISA {

// From activations.h, whose formulas are too long to compile twice.
void activate_rows(int activation, MomentArrays moments, int64_t stride, int64_t rows, int64_t columns);

namespace {

// A worker packs a block again after so many rows, which keeps their unfinished sums in the last cache.
constexpr int64_t kRowsPerPacking = 12 * kLinearRows;
// One more thread pays for each so many multiply-adds of one product.
constexpr int64_t kWorkPerThread = 1 << 17;

struct Range {
  int64_t start, size;
};

UQ_INLINE MomentArrays offset(MomentArrays x, int64_t elements) {
  return {floats(UQ_ISA::offset(x.mean, elements).data), floats(UQ_ISA::offset(x.var, elements).data)};
}
using UQ_ISA::offset;

// A sum would hide a negative variance behind positive ones.
UQ_INLINE Lanes checked(Lanes var) { return nan_unless(var >= 0.0f, var); }

// One worker's scratch: the panels of a block, a strip of the left operand twice, and three products' sums.
struct Packed {
  float *mean, *var, *second, *left[2], *sums[3];

  UQ_INLINE explicit Packed(float* room) {
    const auto take = [&](int64_t size) UQ_BODY { return (room += size) - size; };
    mean = take(kLinearDepth * kLinearColumns);
    var = take(kLinearDepth * kLinearColumns);
    second = take(kLinearDepth * kLinearColumns);
    for (float*& each : left) each = take(kLinearRows * kLinearDepth);
    for (float*& each : sums) each = take(kLinearRows * kWidestPanel);
  }

  // Completes one panel, whose means and variances have just been packed.
  UQ_INLINE void square(int64_t start, int64_t depth, bool has_var) const {
    for (int64_t i = start; i < start + depth * kWidth; i += kWidth) {
      const Lanes m = load(mean + i), s = has_var ? checked(load(var + i)) : Lanes(0.0f);
      if (has_var) store(var + i, s);
      store(second + i, m * m + s);
    }
  }
};

// sums[rows, kWidth] = first + second. Meanwhile the rows of `next`, where they will go, are fetched.
__attribute__((noinline)) void products(int64_t rows, Product first, Product second, float* sums, Array next,
                                        int64_t stride) {
  multiply(rows, first, second, [&](int64_t row, Lanes x) UQ_BODY {
    store(sums + row * kWidth, x);
    if (next.data) prefetch(floats(next.data), row * stride);
  });
}

// Shares a result among the workers. For each block of columns and of depth, a worker calls
// pack(packed, columns, depth), and then strip(packed, rows, columns, depth) for each of its strips of rows.
template <class Pack, class Strip>
void for_each_block(ProductSizes size, Scratch scratch, int threads, Pack pack, Strip strip) {
  if (size.rows == 0 || size.columns == 0) return;
  const int64_t panels = ceil_div(size.columns, kWidth), blocks = ceil_div(size.columns, kLinearColumns);
  const int64_t tiles = ceil_div(size.rows, kPanelRows);
  const int64_t workers = smaller(threads, 1 + size.rows * size.columns * size.depth / kWorkPerThread);
  const int64_t step = size.depth ? ceil_div(size.depth, ceil_div(size.depth, kLinearDepth)) : 0;
  const auto work = [=](int64_t worker, int64_t tile, int64_t last_tile) {
    const Packed packed(as_floats(scratch.floats) + worker * scratch.per_worker);
    while (tile < last_tile) {
      const int64_t block = tile / tiles, top = tile % tiles * kPanelRows;
      const int64_t count =
          smaller(smaller(last_tile, (block + 1) * tiles) - tile, kRowsPerPacking / kPanelRows);
      const int64_t bottom = smaller(top + count * kPanelRows, size.rows);
      const int64_t left = panels * block / blocks * kWidth, right = panels * (block + 1) / blocks * kWidth;
      const Range columns{left, smaller(right, size.columns) - left};
      int64_t k = 0;
      do {  // Without a depth, the result is still written.
        const Range depth{k, smaller(step, size.depth - k)};
        pack(packed, columns, depth);
        for (int64_t row = top; row < bottom; row += kLinearRows) {
          strip(packed, Range{row, smaller(kLinearRows, bottom - row)}, columns, depth);
        }
      } while ((k += step) < size.depth);
      tile += count;
    }
  };
  for_each_range(blocks * tiles, ceil_div(blocks * tiles, workers), threads, work);
}

}  // namespace

// mean = mu W^T + b, and var = v (W^2 + S)^T + mu^2 S^T + V_b.
void linear_forward(int activation, MomentArrays x, MomentArrays weight, MomentArrays bias, MomentArrays out,
                    ProductSizes size, Scratch scratch, int threads) {
  const bool has_v = x.var.data, has_s = weight.var.data;
  const auto pack = [=](const Packed& p, Range columns, Range depth) {
    for (int64_t c = 0; c < columns.size; c += kWidth) {
      const MomentArrays from = offset(weight, (columns.start + c) * size.depth + depth.start);
      const int64_t count = smaller(kWidth, columns.size - c), panel = c * depth.size;
      pack_transposed(as_floats(from.mean), size.depth, count, depth.size, p.mean + panel);
      if (has_s) pack_transposed(as_floats(from.var), size.depth, count, depth.size, p.var + panel);
      p.square(panel, depth.size, has_s);
    }
  };
  const auto strip = [=](const Packed& p, Range rows, Range columns, Range depth) {
    const MomentArrays in = offset(x, rows.start * size.depth + depth.start);
    for (int64_t r = 0; r < rows.size; ++r) {
      const MomentArrays row = offset(in, r * size.depth);
      for_each_vector(0, depth.size, [&](auto at) UQ_BODY {
        const int64_t to = r * kLinearDepth + at.index;
        if (has_v) store(p.left[0] + to, checked(at.load(row.var)));
        if (!has_s) return;
        const Lanes mu = at.load(row.mean);
        store(p.left[1] + to, mu * mu);
      });
    }
    const Strided mu{as_floats(in.mean), size.depth, 1};
    const Strided v{p.left[0], kLinearDepth, 1}, mu_squared{p.left[1], kLinearDepth, 1};
    const MomentArrays to = offset(out, rows.start * size.columns + columns.start);
    for_each_vector(0, columns.size, [&](auto at) UQ_BODY {
      const int64_t panel = at.index * depth.size;
      const MomentArrays next = offset(to, at.index), own_bias = offset(bias, columns.start);
      products(rows.size, {mu, {p.mean + panel}, depth.size}, {}, p.sums[0], next.mean, size.columns);
      products(rows.size, {v, {p.second + panel}, has_v ? depth.size : 0},
               {mu_squared, {p.var + panel}, has_s ? depth.size : 0}, p.sums[1], next.var, size.columns);
      const Lanes b = load_or(at, own_bias.mean, 0), b_var = checked(load_or(at, own_bias.var, 0));
      for (int64_t r = 0; r < rows.size; ++r) {
        const MomentArrays y = offset(to, r * size.columns);
        at.store(y.mean, load(p.sums[0] + r * kWidth) + (depth.start ? at.load(y.mean) : b));
        at.store(y.var, load(p.sums[1] + r * kWidth) + (depth.start ? at.load(y.var) : b_var));
      }
    });
    if (activation >= 0 && depth.start + depth.size == size.depth) {
      activate_rows(activation, to, size.columns, rows.size, columns.size);
    }
  };
  for_each_block(size, scratch, threads, pack, strip);
}

// The layer is symmetric in its two factors. With G and H the gradients of its mean and its variance, and m
// and s the other factor's moments, the gradients of this factor's are G m + 2 own (H s), and H (m^2 + s).
void linear_backward(MomentArrays grad_out, bool is_transposed, Array own, MomentArrays other,
                     MomentArrays grads, ProductSizes size, Scratch scratch, int threads) {
  const bool has_s = other.var.data;
  const auto pack = [=](const Packed& p, Range columns, Range depth) {
    const MomentArrays from = offset(other, depth.start * size.columns + columns.start);
    pack_panels<kWidth>(from.mean, size.columns, depth.size, columns.size, p.mean);
    if (has_s) pack_panels<kWidth>(from.var, size.columns, depth.size, columns.size, p.var);
    for (int64_t c = 0; c < columns.size; c += kWidth) p.square(c * depth.size, depth.size, has_s);
  };
  const auto strip = [=](const Packed& p, Range rows, Range columns, Range depth) {
    const auto left = [&](Array grad, float* room) -> Strided {
      if (!is_transposed) return {as_floats(grad) + rows.start * size.depth + depth.start, size.depth, 1};
      // Read where it lies, each step along the depth would touch another page.
      const Array from = offset(grad, depth.start * size.rows + rows.start);
      pack_panels<kLinearRows>(from, size.rows, depth.size, rows.size, room);
      return {room, 1, kLinearRows};
    };
    const Strided g = left(grad_out.mean, p.left[0]), h = left(grad_out.var, p.left[1]);
    const int64_t corner = rows.start * size.columns + columns.start;
    for_each_vector(0, columns.size, [&](auto at) UQ_BODY {
      const auto product = [&](Strided x, const float* panels, float* sums, Array next) UQ_BODY {
        products(rows.size, {x, {panels + at.index * depth.size}, depth.size}, {}, sums,
                 offset(next, corner + at.index), size.columns);
      };
      if (grads.mean.data) product(g, p.mean, p.sums[0], grads.mean);
      if (grads.mean.data && has_s) product(h, p.var, p.sums[1], own);
      if (grads.var.data) product(h, p.second, p.sums[2], grads.var);
      for (int64_t r = 0; r < rows.size; ++r) {
        const MomentArrays to = offset(grads, corner + r * size.columns);
        const auto add = [&](Array total, Lanes x)
                             UQ_BODY { at.store(total, depth.start ? at.load(total) + x : x); };
        if (to.var.data) add(to.var, load(p.sums[2] + r * kWidth));
        if (!to.mean.data) continue;
        Lanes x = load(p.sums[0] + r * kWidth);
        if (has_s)
          x = x + 2.0f * at.load(offset(own, corner + r * size.columns)) * load(p.sums[1] + r * kWidth);
        add(to.mean, x);
      }
    });
  };
  for_each_block(size, scratch, threads, pack, strip);
}

void factors_forward(MomentArrays in, bool adds_var, MomentArrays out, int64_t size, int threads) {
  for_each_range(size, kTaskSize, threads, [=](int64_t, int64_t begin, int64_t end) {
    for_each_vector(begin, end, [&](auto at) UQ_BODY {
      const Lanes s = checked(load_or(at, in.var, 0));
      if (out.var.data) at.store(out.var, s);
      if (!out.mean.data) return;
      const Lanes m = at.load(in.mean);
      at.store(out.mean, adds_var ? m * m + s : m * m);
    });
  });
}

void factors_backward(Array mean, bool adds_var, MomentArrays grad_out, MomentArrays grads, int64_t size,
                      int threads) {
  for_each_range(size, kTaskSize, threads, [=](int64_t, int64_t begin, int64_t end) {
    for_each_vector(begin, end, [&](auto at) UQ_BODY {
      const Lanes by_square = load_or(at, grad_out.mean, 0), by_var = load_or(at, grad_out.var, 0);
      if (grads.mean.data) at.store(grads.mean, 2.0f * at.load(mean) * by_square);
      if (grads.var.data) at.store(grads.var, adds_var ? by_var + by_square : by_var);
    });
  });
}

}  // namespace uq::UQ_ISA
