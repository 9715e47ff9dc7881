// A product and its S tangents, for so few tokens that reading the matrix takes as long as the arithmetic:
//
//     y = x matrix      y' = x' matrix + (x right^T) left
//
// x and x' are the rows of one product. The matrix is read once, where it lies, a block at a time. Before a
// block is multiplied, as much of the matrix further on is prefetched, so that memory and arithmetic are busy
// together. With many tokens, the results no longer fit the cache, and a library's product is faster.
#include "../microkernel.h"
#include "../panels.h"
#include "kernels.h"

namespace uq::UQ_ISA {
namespace {

// A block is [kBlockDepth, kWidth]. Its 64 cache lines are about as many as a core can wait for at once.
constexpr int64_t kBlockDepth = 32;
// A task's columns of the results stay in the second cache.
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

struct SkinnyJvp {
  SkinnyWeight weight;
  int64_t samples, tokens;
  float *y, *y_dot;
  float* inputs;  // x, and then x'
  float* shares;  // x right^T, [samples, tokens, rank]

  UQ_INLINE int64_t rows() const { return (samples + 1) * tokens; }

  UQ_INLINE Array result(int64_t row, int64_t column = 0) const {
    return floats((row < tokens ? y + row * weight.width : y_dot + (row - tokens) * weight.width) + column);
  }

  void find_shares(int64_t sample) const {
    for (int64_t r = 0; r < weight.rank; ++r) {
      const Array right = floats(as_floats(weight.right) + (sample * weight.rank + r) * weight.depth);
      for (int64_t t = 0; t < tokens; ++t) {
        const Array x = floats(inputs + t * weight.depth);
        Lanes total = 0.0f;
        for_each_vector(0, weight.depth,
                        [&](auto at) UQ_BODY { total = total + at.load(x) * at.load(right); });
        shares[(sample * tokens + t) * weight.rank + r] = sum(total);
      }
    }
  }

  // Starts some columns of the results: y at zero, and y' at shares left.
  void start(int64_t begin, int64_t end) const {
    for (int64_t t = 0; t < tokens; ++t) {
      __builtin_memset(result(t, begin).data, 0, (end - begin) * sizeof(float));
    }
    for (int64_t row = 0; row < samples * tokens; ++row) {
      const Array left = offset(weight.left, row / tokens * weight.rank * weight.width);
      for_each_vector(begin, end, [&](auto at) UQ_BODY {
        Lanes total = 0.0f;
        for (int64_t r = 0; r < weight.rank; ++r) {
          total = total + shares[row * weight.rank + r] * at.load(floats(as_floats(left) + r * weight.width));
        }
        at.store(result(tokens + row), total);
      });
    }
  }

  // Adds the product with a `panel` of the matrix, which holds [steps, columns] from [k, column] on.
  __attribute__((noinline)) void add_block(const float* panel, int64_t k, int64_t steps, int64_t column,
                                           int64_t columns) const {
    const Product product{{inputs + k, weight.depth, 1}, {panel}, steps};
    multiply(rows(), product, Product{}, [*this, column, columns](int64_t row, Lanes sums) UQ_BODY {
      const Array to = result(row, column);
      const auto add = [&](auto at) UQ_BODY { at.store(to, at.load(to) + sums); };
      __builtin_expect(columns == kWidth, 1) ? add(Whole{0}) : add(Partial{0, columns});
    });
  }

  // Adds the product with some columns of the matrix, whose blocks it takes in the order of memory.
  void add_product(int64_t begin, int64_t end) const {
    const bool is_transposed = weight.is_transposed;
    const float* matrix = as_floats(weight.matrix);
    const Runs runs = is_transposed
                          ? Runs{matrix + begin * weight.stride, weight.stride, end - begin, weight.depth}
                          : Runs{matrix + begin, weight.stride, weight.depth, end - begin};
    const int64_t block_lines = is_transposed ? kWidth : kBlockDepth;
    const int64_t block_length = is_transposed ? kBlockDepth : kWidth;
    Prefetcher prefetcher{runs, block_lines};
    alignas(64) float panel[kBlockDepth * kWidth] = {};

    for (int64_t line = 0; line < runs.lines; line += block_lines) {
      for (int64_t position = 0; position < runs.length; position += block_length) {
        const int64_t k = is_transposed ? position : line, column = begin + (is_transposed ? line : position);
        const int64_t steps = smaller(kBlockDepth, weight.depth - k), columns = smaller(kWidth, end - column);
        const float* block = runs.data + line * runs.stride + position;
        if (is_transposed) {
          pack_transposed(block, runs.stride, columns, steps, panel);
        } else {
          pack_panels<kWidth>(floats(block), runs.stride, steps, columns, panel);
        }
        prefetcher.advance(kBlockDepth * kWidth);
        add_block(panel, k, steps, column, columns);
      }
    }
  }
};

}  // namespace

void skinny_jvp(DualArrays input, DualArrays output, SkinnyWeight weight, int64_t samples, int64_t tokens,
                Array scratch, int threads) {
  const int64_t size = tokens * weight.depth;
  float* inputs = as_floats(scratch);
  __builtin_memcpy(inputs, input.value.data, size * sizeof(float));
  __builtin_memcpy(inputs + size, input.tangents.data, samples * size * sizeof(float));
  float *y = as_floats(output.value), *y_dot = as_floats(output.tangents);
  const SkinnyJvp jvp{weight, samples, tokens, y, y_dot, inputs, inputs + (samples + 1) * size};

  if (weight.rank) {
    for_each_range(samples, 1, threads, [=](int64_t sample, int64_t, int64_t) { jvp.find_shares(sample); });
  }
  const int64_t tasks = threads * ceil_div(weight.width, threads * kTaskColumns);
  const int64_t step = ceil_div(weight.width, tasks * kWidth) * kWidth;
  for_each_range(weight.width, step, threads, [=](int64_t, int64_t begin, int64_t end) {
    jvp.start(begin, end);
    jvp.add_product(begin, end);
  });
}

}  // namespace uq::UQ_ISA
