// Products in 8 bits. Compiled once per dot instruction, with UQ_ISA set to its name.
//
// Two strips make a tile of kStrip x kStrip floats, which meets its epilogue in the first cache. A block of
// each is 8 kB for 131,072 multiplications, so the operands need only stay in the second.
#include "int8.h"

#include "int8_packing.h"

namespace uq::UQ_ISA {
namespace {

// The left strips that one task keeps in the second cache, and the most right strips that it takes past them.
constexpr int64_t kCachedBytes = 1 << 18, kStripsPerTask = 8;

// Matrices of strips.
struct Packed {
  char* data;
  int64_t strips, bytes;

  Packed(uintptr_t address, bool is_left, int64_t depth, int64_t width)
      : data(reinterpret_cast<char*>(address)),
        strips(ceil_div(width, kStrip)),
        bytes(is_left ? strip_bytes<true>(depth) : strip_bytes<false>(depth)) {}
  char* strip(int64_t matrix, int64_t column) const {
    return data + (matrix * strips + column / kStrip) * bytes;
  }
};

int64_t packed_bytes(bool is_left, int64_t depth, int64_t width) {
  const Packed packed(0, is_left, depth, width);
  return packed.strips * packed.bytes;
}

void absolute_sums(Array source, Array sizes, int64_t batch, int64_t depth, int64_t width,
                   int64_t batch_stride, int64_t depth_stride, int64_t width_stride, int threads) {
  const int64_t step = width_stride == 1 ? 32 : kChunk / 2, runs = ceil_div(depth, step);
  for_each_range(batch * runs, 1, threads, [=](int64_t job, int64_t, int64_t) {
    const int64_t first = job % runs * step, count = smaller(step, depth - first);
    const Array from = offset(source, job / runs * batch_stride + first * depth_stride);
    Floats totals[kChunk / 2 / kNativeWidth] = {};
    const auto scan = [&](Array a) UQ_BODY {
      for (int64_t k = 0; width_stride == 1 && k < count; ++k) {
        Lanes total = 0.0f;
        for (int64_t c = 0; c < width; c += kWidth) {
          UQ_UNROLLED(int v = 0; v < kVectors; ++v) {
            const int64_t at = c + v * kNativeWidth;
            if (at < width) total.v[v] += size_of(load_up_to(a, k * depth_stride + at, width - at));
          }
        }
        totals[k / kNativeWidth][k % kNativeWidth] = sum(total);
      }
      for (int64_t c = 0; width_stride != 1 && c < width; ++c) {
        for (int64_t k = 0; k < count; k += kNativeWidth) {
          totals[k / kNativeWidth] += size_of(load_up_to(a, c * width_stride + k, count - k));
        }
      }
    };
    all_float32(from) ? scan({from.data, DType::kFloat32}) : scan(from);
    __builtin_memcpy(offset(sizes, job / runs * depth + first).data, totals, count * sizeof(float));
  });
}

void pack(bool is_left, bool dithers, Array source, Array factors, uintptr_t spans, uintptr_t address,
          int64_t batch, int64_t depth, int64_t width, int64_t batch_stride, int64_t depth_stride,
          int64_t width_stride, int64_t examples, int threads) {
  const Packed packed(address, is_left, depth, width);
  const int64_t blocks = ceil_div(depth, kBlock), each = blocks * packed.strips;
  for_each_range(batch * each, 16, threads, [=](int64_t, int64_t begin, int64_t end) {
    for (int64_t job = begin; job < end; ++job) {
      // Consecutive jobs read consecutive memory.
      const int64_t b = job / each, n = job % each;
      const int64_t k = (width_stride == 1 ? n / packed.strips : n % blocks) * kBlock;
      const int64_t column = (width_stride == 1 ? n % packed.strips : n / blocks) * kStrip;
      const auto [start, stop] = tokens_of(spans, b % examples, depth);
      if (start + k >= stop) continue;
      (is_left
           ? pack_block<true>
           : pack_block<false>)(offset(source,
                                       b * batch_stride + (start + k) * depth_stride + column * width_stride),
                                static_cast<float*>(offset(factors, b % examples * depth + start + k).data),
                                depth_stride, width_stride, smaller(kBlock, stop - start - k),
                                smaller(kStrip, width - column), dithers,
                                packed.strip(b, column) +
                                    (is_left ? strip_bytes<true>(k) : strip_bytes<false>(k)));
    }
  });
}

void multiply(uintptr_t left_address, uintptr_t right_address, Array out, bool adds, Array flips,
              Array shares, Array loadings, int64_t run, int64_t lefts, int64_t rights, int64_t depth,
              int64_t rows, int64_t columns, int threads) {
  const Packed left(left_address, true, depth, rows), right(right_address, false, depth, columns);
  const int64_t height = kStrip * ceil_div(kCachedBytes, left.bytes);
  const int64_t length = kStrip * smaller(kStripsPerTask, ceil_div(right.strips, 4 * threads));
  const int64_t down = ceil_div(rows, height), across = ceil_div(columns, length);
  const int64_t jobs = (lefts > rights ? lefts : rights) * down * across;
  for_each_range(jobs, 1, threads, [=](int64_t job, int64_t, int64_t) {
    const int64_t b = job / (down * across), top = job / across % down * height,
                  first = job % across * length;
    alignas(64) float tile[kStrip * kStrip];
    for (int64_t row = top; row < smaller(top + height, rows); row += kStrip) {
      for (int64_t column = first; column < smaller(first + length, columns); column += kStrip) {
        const int64_t count = smaller(kStrip, rows - row), width = smaller(kStrip, columns - column);
        const Array corner = offset(out, (b * rows + row) * columns + column);
        for (int64_t r = 0; r < count; ++r) {
          for (int c = 0; c < kStrip; c += 16) __builtin_prefetch(offset(corner, r * columns + c).data, 1, 2);
        }
        multiply_strips(left.strip(b % lefts, row), right.strip(b % rights, column), depth, count, tile);
        for (int64_t r = 0, draw = row / run; r < count; ++r) {
          const Array to = offset(corner, r * columns);
          if (row + r == (draw + 1) * run) ++draw;
          for_each_vector(all_float32(out), 0, width, [&](auto at) UQ_BODY {
            Lanes x = load(tile + r * kStrip + at.index);
            if (flips.data) x = x * at.load(floats(as_floats(flips) + draw * columns + column));
            for (int j = 0; shares.data && j < kInt8Rank; ++j) {
              const float* loading = as_floats(loadings) + (draw * kInt8Rank + j) * columns + column;
              x = x + as_floats(shares)[(row + r) * kInt8Rank + j] * at.load(floats(loading));
            }
            at.store(to, adds ? x + at.load(to) : x);
          });
        }
      }
    }
  });
}

// totals[k, l] += sum of S G_k G_l over one tile, lane by lane, for l <= k.
UQ_INLINE void reduce_tiles(const float* tiles, int64_t outputs, Array weight_var, int64_t stride,
                            int64_t height, int64_t width, Floats* totals) {
  for (int64_t k = 0; k < outputs; ++k) {
    for (int64_t l = 0; l <= k; ++l) {
      const float *left = tiles + k * kStrip * kStrip, *right = tiles + l * kStrip * kStrip;
      Floats sums[kAcross] = {};
      for (int64_t r = 0; r < height; ++r) {
        UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
          if (v * kNativeWidth >= width) break;
          const Floats s = load_up_to(weight_var, r * stride + v * kNativeWidth, width - v * kNativeWidth);
          sums[v] += s * read<Floats>(left, r * kStrip, v) * read<Floats>(right, r * kStrip, v);
        }
      }
      UQ_UNROLLED(int v = 0; v < kAcross; ++v) totals[k * outputs + l] += sums[v];
    }
  }
}

void covariance(uintptr_t grads, uintptr_t inputs, Array weight_var, Array sums, uintptr_t spans,
                int64_t outputs, int64_t batch, int64_t tokens, int64_t rows, int64_t columns, int threads) {
  const Packed left(grads, true, tokens, rows), right(inputs, false, tokens, columns);
  const int64_t across = ceil_div(columns, kInt8Piece), pieces = across * ceil_div(rows, kInt8Piece);
  // The example varies fastest, so that a piece of S stays in cache for the whole batch.
  for_each_range(pieces * batch, 1, threads, [=](int64_t job, int64_t, int64_t) {
    const int64_t piece = job / batch, b = job % batch;
    const int64_t top = piece / across * kInt8Piece, first = piece % across * kInt8Piece;
    const auto [start, stop] = tokens_of(spans, b, tokens);
    alignas(64) float tiles[kInt8Outputs * kStrip * kStrip];
    Floats totals[kInt8Outputs * kInt8Outputs];
    for (int64_t n = 0; n < outputs * outputs; ++n) totals[n] = Floats{};
    for (int64_t row = top; start < stop && row < smaller(top + kInt8Piece, rows); row += kStrip) {
      for (int64_t column = first; column < smaller(first + kInt8Piece, columns); column += kStrip) {
        const int64_t height = smaller(kStrip, rows - row), width = smaller(kStrip, columns - column);
        const Array s = offset(weight_var, row * columns + column);
        for (int64_t r = 0; r < height; ++r) {
          for (int c = 0; c < kStrip; c += 16) __builtin_prefetch(offset(s, r * columns + c).data, 0, 2);
        }
        for (int64_t k = 0; k < outputs; ++k) {
          multiply_strips(left.strip(k * batch + b, row), right.strip(b, column), stop - start, height,
                          tiles + k * kStrip * kStrip);
        }
        all_float32(s) && width == kStrip
            ? reduce_tiles(tiles, outputs, {s.data, DType::kFloat32}, columns, height, kStrip, totals)
            : reduce_tiles(tiles, outputs, s, columns, height, width, totals);
      }
    }
    float* own = static_cast<float*>(sums.data) + (b * pieces + piece) * outputs * outputs;
    for (int64_t k = 0; k < outputs; ++k) {
      for (int64_t l = 0; l <= k; ++l) {
        Lanes total = 0.0f;
        total.v[0] = totals[k * outputs + l];
        own[k * outputs + l] = own[l * outputs + k] = sum(total);
      }
    }
  });
}

}  // namespace

extern const Int8Kernels kernels = {8 * kStep, packed_bytes, absolute_sums, pack, multiply, covariance};

}  // namespace uq::UQ_ISA
