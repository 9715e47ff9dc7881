// Products in 8 bits. Compiled once per dot instruction, with UQ_ISA set to its name.
//
// Two strips make a tile of kStrip x kStrip floats, whose epilogue runs in the first cache. Each byte of
// them serves kStrip multiplications, so the operands need only stay in the second.
#include "kernels.h"

#include "packing.h"

namespace uq::UQ_ISA {
namespace {

// The left strips that one task keeps in the second cache, and the most right strips that it takes past them.
constexpr int64_t kCachedBytes = 1 << 18, kStripsPerTask = 8;

// The strips of packed matrices.
struct Strips {
  char* data;
  int64_t count, bytes;

  explicit Strips(PackedMatrices packed)
      : data(reinterpret_cast<char*>(packed.address)),
        count(ceil_div(packed.width, kStrip)),
        bytes(packed.is_left ? strip_bytes<true>(packed.depth) : strip_bytes<false>(packed.depth)) {}
  char* at(int64_t matrix, int64_t column) const { return data + (matrix * count + column / kStrip) * bytes; }
};

int64_t packed_bytes(bool is_left, int64_t depth, int64_t width) {
  const Strips strips({0, is_left, 1, depth, width});
  return strips.count * strips.bytes;
}

// Sums the absolute values across the width, or with kSquares the squares times their `weights`.
template <bool kSquares>
void sum_across(Matrices source, Array weights, int64_t examples, Array sizes, int threads) {
  const int64_t depth = source.depth, width = source.width;
  const int64_t depth_stride = source.depth_stride, width_stride = source.width_stride;
  const int64_t step = width_stride == 1 ? 32 : kChunk / 2, runs = ceil_div(depth, step);
  for_each_range(source.batch * runs, 1, threads, [=](int64_t job, int64_t, int64_t) {
    const int64_t first = job % runs * step, count = smaller(step, depth - first);
    const Array from = offset(source.values, job / runs * source.batch_stride + first * depth_stride);
    const Array own = floats(offset(weights, job / runs % examples * width).data);
    Floats totals[kChunk / 2 / kNativeWidth] = {};
    const auto scan = [&](Array a) UQ_BODY {
      for (int64_t k = 0; width_stride == 1 && k < count; ++k) {
        Lanes total = 0.0f;
        for (int64_t c = 0; c < width; c += kWidth) {
          UQ_UNROLLED(int v = 0; v < kVectors; ++v) {
            const int64_t at = c + v * kNativeWidth;
            if (at >= width) break;
            const Floats x = load_up_to(a, k * depth_stride + at, width - at);
            total.v[v] += kSquares ? x * load_up_to(own, at, width - at) * x : size_of(x);
          }
        }
        totals[k / kNativeWidth][k % kNativeWidth] = sum(total);
      }
      for (int64_t c = 0; width_stride != 1 && c < width; ++c) {
        for (int64_t k = 0; k < count; k += kNativeWidth) {
          const Floats x = load_up_to(a, c * width_stride + k, count - k);
          totals[k / kNativeWidth] += kSquares ? x * as_floats(own)[c] * x : size_of(x);
        }
      }
    };
    all_float32(from) ? scan({from.data, DType::kFloat32}) : scan(from);
    __builtin_memcpy(offset(sizes, job / runs * depth + first).data, totals, count * sizeof(float));
  });
}

void absolute_sums(Matrices source, Array sizes, int threads) {
  sum_across<false>(source, {}, 1, sizes, threads);
}

template <bool kIsLeft>
void pack_side(Matrices source, Balance balance, Strips strips, int threads) {
  const int64_t blocks = ceil_div(source.depth, kBlock), each = blocks * strips.count;
  const bool is_by_rows = source.width_stride == 1;
  for_each_range(source.batch * each, 2048 / kBlock, threads, [=](int64_t, int64_t begin, int64_t end) {
    for (int64_t job = begin; job < end; ++job) {
      // Consecutive jobs read consecutive memory.
      const int64_t b = job / each, n = job % each, example = b % balance.examples;
      const int64_t k = (is_by_rows ? n / strips.count : n % blocks) * kBlock;
      const int64_t column = (is_by_rows ? n % strips.count : n / blocks) * kStrip;
      const auto [start, stop] = tokens_of(balance.spans, example, source.depth);
      if (start + k >= stop) continue;
      const int64_t corner =
          b * source.batch_stride + (start + k) * source.depth_stride + column * source.width_stride;
      const float* factors = as_floats(balance.factors) + example * source.depth + start + k;
      pack_block<kIsLeft>(offset(source.values, corner), factors, source.depth_stride, source.width_stride,
                          smaller(kBlock, stop - start - k), smaller(kStrip, source.width - column),
                          strips.at(b, column) + strip_bytes<kIsLeft>(k));
    }
  });
  for_each_range(source.batch * strips.count, 64, threads, [=](int64_t, int64_t begin, int64_t end) {
    for (int64_t job = begin; job < end; ++job) {
      const int64_t b = job / strips.count;
      const auto [start, stop] = tokens_of(balance.spans, b % balance.examples, source.depth);
      summarize_strip<kIsLeft>(strips.at(b, job % strips.count * kStrip), stop - start);
    }
  });
}

void pack(Matrices source, Balance balance, PackedMatrices packed, int threads) {
  (packed.is_left ? pack_side<true> : pack_side<false>)(source, balance, Strips(packed), threads);
}

// Where a tile lies in a result of [batch, rows, columns], and how much of it is in use.
struct Place {
  int64_t row, column, height, width;
  int64_t corner, columns;  // its first element as a flat index, and the result's stride
};

// Takes a tile through its epilogue and into `out`. With an addend, the tile keeps the sum.
UQ_INLINE void store_tile(float* tile, Place place, Epilogue epilogue, Array out) {
  const bool is_plain = all_float32(out, epilogue.addend);
  for (int64_t r = 0, draw = place.row / epilogue.run; r < place.height; ++r) {
    const int64_t row = place.row + r, start = place.corner + r * place.columns;
    if (row == (draw + 1) * epilogue.run) ++draw;
    for_each_vector(is_plain, 0, place.width, [&](auto at) UQ_BODY {
      Lanes x = load(tile + r * kStrip + at.index);
      if (epilogue.flips.data) {
        x = x * at.load(floats(as_floats(epilogue.flips) + draw * place.columns + place.column));
      }
      for (int j = 0; epilogue.shares.data && j < kInt8Rank; ++j) {
        const float* loading = as_floats(epilogue.loadings) + (draw * kInt8Rank + j) * place.columns;
        x = x + as_floats(epilogue.shares)[row * kInt8Rank + j] * at.load(floats(loading + place.column));
      }
      if (epilogue.addend.data) {
        x = x + at.load(offset(epilogue.addend, start));
        store(tile + r * kStrip + at.index, x);
      }
      at.store(offset(out, start), x);
    });
  }
}

int64_t multiply(PackedMatrices packed_left, PackedMatrices packed_right, Epilogue epilogue, RowCheck check,
                 Array out, int threads) {
  const Strips left(packed_left), right(packed_right);
  const int64_t depth = packed_left.depth, rows = packed_left.width, columns = packed_right.width;
  const int64_t batch = packed_left.batch > packed_right.batch ? packed_left.batch : packed_right.batch;
  const int64_t height = kStrip * ceil_div(kCachedBytes, left.bytes);
  const int64_t length = kStrip * smaller(kStripsPerTask, ceil_div(right.count, 4 * threads));
  const int64_t down = ceil_div(rows, height), across = ceil_div(columns, length);
  for_each_range(batch * down * across, 1, threads, [=](int64_t job, int64_t, int64_t) {
    const int64_t b = job / (down * across), part = job % across;
    const int64_t top = job / across % down * height, first = part * length;
    alignas(64) float tile[kStrip * kStrip];
    for (int64_t row = top; row < smaller(top + height, rows); row += kStrip) {
      const char* left_strip = left.at(b % packed_left.batch, row);
      const int64_t count = smaller(kStrip, rows - row);
      Votes votes = {};
      for (int64_t column = first; column < smaller(first + length, columns); column += kStrip) {
        const char* right_strip = right.at(b % packed_right.batch, column);
        const int64_t corner = (b * rows + row) * columns + column;
        for (int64_t r = 0; r < count; ++r) {
          for (int c = 0; c < kStrip; c += 16) {
            __builtin_prefetch(offset(out, corner + r * columns + c).data, 1, 2);
          }
        }
        multiply_strips(left_strip, right_strip, depth, count, tile);
        if (!check.is_variance) test_signed(tile, count, head_of(left_strip), head_of(right_strip), votes);
        const Place place = {row, column, count, smaller(kStrip, columns - column), corner, columns};
        store_tile(tile, place, epilogue, out);
        if (check.is_variance) test_variances(tile, count, left_strip, right_strip, depth, votes);
      }
      int32_t* totals = reinterpret_cast<int32_t*>(check.votes) + ((part * batch + b) * rows + row) * 2;
      for (int64_t r = 0; r < count; ++r) {
        totals[2 * r] = total_of(votes.within[r]);
        totals[2 * r + 1] = total_of(votes.between[r]);
      }
    }
  });
  return find_coarse_rows(check, across, batch * rows);
}

// The sum of S G^2 over one tile, lane by lane. While it has S at hand, it adds to the noise's `weights`.
UQ_INLINE Floats reduce_first_tile(const float* tile, const StripHead& inputs, Array weight_var,
                                   int64_t stride, int64_t height, int64_t width, RowWeights& weights) {
  Floats norms[kAcross], steps[kAcross], sums[kAcross] = {};
  UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
    norms[v] = read<Floats>(inputs.norms, 0, v) * read<Floats>(inputs.norms, 0, v);
    steps[v] = read<Floats>(inputs.steps, 0, v) * read<Floats>(inputs.steps, 0, v);
  }
  for (int64_t r = 0; r < height; ++r) {
    Floats of_norms = weights.of_norms[r], of_steps = weights.of_steps[r];
    UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
      if (v * kNativeWidth >= width) break;
      const Floats s = load_up_to(weight_var, r * stride + v * kNativeWidth, width - v * kNativeWidth);
      sums[v] += s * read<Floats>(tile, r * kStrip, v) * read<Floats>(tile, r * kStrip, v);
      of_norms += s * norms[v];
      of_steps += s * steps[v];
    }
    weights.of_norms[r] = of_norms;
    weights.of_steps[r] = of_steps;
  }
  UQ_UNROLLED(int v = 1; v < kAcross; ++v) sums[0] += sums[v];
  return sums[0];
}

// totals[k, l] += sum of S G_k G_l over one tile, lane by lane, for l <= k and k > 0.
UQ_INLINE void reduce_other_tiles(const float* tiles, int64_t outputs, Array weight_var, int64_t stride,
                                  int64_t height, int64_t width, Floats* totals) {
  for (int64_t k = 1; k < outputs; ++k) {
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

void covariance(PackedMatrices grads, PackedMatrices inputs, Array weight_var, uintptr_t spans,
                CovarianceSums results, int threads) {
  const Strips left(grads), right(inputs);
  const int64_t batch = inputs.batch, outputs = grads.batch / batch;
  const int64_t rows = grads.width, columns = inputs.width;
  const int64_t across = ceil_div(columns, kInt8Piece), pieces = across * ceil_div(rows, kInt8Piece);
  // The example varies fastest, so that a piece of S stays in cache for the whole batch.
  for_each_range(pieces * batch, 1, threads, [=](int64_t job, int64_t, int64_t) {
    const int64_t piece = job / batch, b = job % batch;
    const int64_t top = piece / across * kInt8Piece, first = piece % across * kInt8Piece;
    const auto [start, stop] = tokens_of(spans, b, inputs.depth);
    alignas(64) float tiles[kInt8Outputs * kStrip * kStrip];
    Floats totals[kInt8Outputs * kInt8Outputs];
    WeightedNoise noise[kInt8Outputs] = {};
    for (int64_t n = 0; n < outputs * outputs; ++n) totals[n] = Floats{};
    for (int64_t row = top; start < stop && row < smaller(top + kInt8Piece, rows); row += kStrip) {
      const int64_t height = smaller(kStrip, rows - row);
      RowWeights weights = {};
      for (int64_t column = first; column < smaller(first + kInt8Piece, columns); column += kStrip) {
        const int64_t width = smaller(kStrip, columns - column);
        const Array s = offset(weight_var, row * columns + column);
        for (int64_t r = 0; r < height; ++r) {
          for (int c = 0; c < kStrip; c += 16) __builtin_prefetch(offset(s, r * columns + c).data, 0, 2);
        }
        for (int64_t k = 0; k < outputs; ++k) {
          multiply_strips(left.at(k * batch + b, row), right.at(b, column), stop - start, height,
                          tiles + k * kStrip * kStrip);
        }
        const auto reduce = [&](Array var, int64_t used) UQ_BODY {
          const StripHead& head = head_of(right.at(b, column));
          totals[0] += reduce_first_tile(tiles, head, var, columns, height, used, weights);
          reduce_other_tiles(tiles, outputs, var, columns, height, used, totals);
        };
        all_float32(s) && width == kStrip ? reduce({s.data, DType::kFloat32}, kStrip) : reduce(s, width);
      }
      for (int64_t k = 0; k < outputs; ++k) {
        noise[k].add_strip(head_of(left.at(k * batch + b, row)), weights, height);
      }
    }
    float* own_sums = as_floats(results.sums) + (b * pieces + piece) * outputs * outputs;
    float* own_noise = as_floats(results.noise) + (b * pieces + piece) * outputs * 2;
    for (int64_t k = 0; k < outputs; ++k) {
      for (int64_t l = 0; l <= k; ++l) {
        own_sums[k * outputs + l] = own_sums[l * outputs + k] = sum(among_zeros(totals[k * outputs + l]));
      }
      own_noise[2 * k] = kNoiseVariance * sum(among_zeros(noise[k].sum));
      own_noise[2 * k + 1] = kNoiseVariance * largest(among_zeros(noise[k].top));
    }
  });
}

}  // namespace

extern const Int8Kernels kernels = {8 * kStep, packed_bytes, absolute_sums, sum_across<true>,
                                    pack,      multiply,     covariance};

}  // namespace uq::UQ_ISA
