// out = x matrix, for so few rows of x that reading the matrix takes as long as the arithmetic.
//
// The matrix is read once, where it lies, a block at a time. Before a block is multiplied, as much of the
// matrix further on is prefetched, so that memory and arithmetic are busy together. With many rows, `out` no
// longer fits the cache, and a library's product is faster.
#include "../microkernel.h"
#include "../panels.h"
#include "kernels.h"

namespace uq::UQ_ISA {
namespace {

// A block is [kBlockDepth, kWidth]. Its 64 cache lines are about as many as a core can wait for at once.
constexpr int64_t kBlockDepth = 32;
// A task's columns of `out` stay in the second cache.
constexpr int64_t kTaskColumns = 2048;
constexpr int64_t kCacheLine = 16;

// A task's columns of the matrix, as they lie in memory: `lines` runs of `length` floats.
struct Runs {
  const float* data;
  int64_t stride, lines, length;
};

// Prefetches the runs in the order of memory, from `line` on.
struct Prefetcher {
  Runs runs;
  int64_t line, position = 0;

  UQ_INLINE void advance(int64_t elements) {
    for (; elements > 0 && line < runs.lines; elements -= kCacheLine) {
      __builtin_prefetch(runs.data + line * runs.stride + position, 0, 2);
      position += kCacheLine;
      if (position >= runs.length) position = 0, ++line;
    }
  }
};

// x[rows, depth] panel[depth, columns] goes to `out`, or is added to it.
__attribute__((noinline)) void multiply_block(Product product, int64_t rows, int64_t columns, float* out,
                                              int64_t stride, bool adds) {
  multiply(rows, product, Product{}, [=](int64_t row, Lanes sums) UQ_BODY {
    const Array to = floats(out + row * stride);
    const auto finish = [&](auto at) UQ_BODY { at.store(to, adds ? sums + at.load(to) : sums); };
    __builtin_expect(columns == kWidth, 1) ? finish(Whole{0}) : finish(Partial{0, columns});
  });
}

}  // namespace

void skinny_product(Array x, Array matrix, Array out, int64_t rows, int64_t depth, int64_t width,
                    int64_t stride, bool is_transposed, int threads) {
  const int64_t tasks = threads * ceil_div(width, threads * kTaskColumns);
  const int64_t step = ceil_div(width, tasks * kWidth) * kWidth;
  for_each_range(width, step, threads, [=](int64_t, int64_t begin, int64_t end) {
    const Runs runs = is_transposed ? Runs{as_floats(matrix) + begin * stride, stride, end - begin, depth}
                                    : Runs{as_floats(matrix) + begin, stride, depth, end - begin};
    const int64_t block_lines = is_transposed ? kWidth : kBlockDepth;
    const int64_t block_length = is_transposed ? kBlockDepth : kWidth;
    Prefetcher prefetcher{runs, block_lines};
    alignas(64) float panel[kBlockDepth * kWidth] = {};

    for (int64_t line = 0; line < runs.lines; line += block_lines) {
      for (int64_t position = 0; position < runs.length; position += block_length) {
        const int64_t k = is_transposed ? position : line, column = begin + (is_transposed ? line : position);
        const int64_t steps = smaller(kBlockDepth, depth - k), columns = smaller(kWidth, end - column);
        const float* block = runs.data + line * stride + position;
        if (is_transposed) {
          pack_transposed(block, stride, columns, steps, panel);
        } else {
          pack_panels<kWidth>(floats(block), stride, steps, columns, panel);
        }
        prefetcher.advance(kBlockDepth * kWidth);
        const Product product{{as_floats(x) + k, depth, 1}, {panel}, steps};
        multiply_block(product, rows, columns, as_floats(out) + column, width, k > 0);
      }
    }
  });
}

}  // namespace uq::UQ_ISA
