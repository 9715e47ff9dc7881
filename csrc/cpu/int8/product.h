// The product with a weight: in 8 bits, and in float32 for the rows that must not be rounded.
#pragma once

#include "../microkernel.h"
#include "packing.h"
#include "sizes.h"

namespace uq::UQ_ISA {

// The left strips that one task keeps in the second cache, and the most right strips that it takes past them.
constexpr int64_t kCachedBytes = 1 << 18, kStripsPerTask = 8;

// One task of the exact product keeps the sums of so many rows and columns, and takes so much of the depth at
// a time. It prefetches as far ahead.
constexpr int64_t kExactRows = 32, kExactColumns = 512, kExactDepth = 32;

inline Strips strips_of(PackedWeight weight) {
  return {reinterpret_cast<char*>(weight.address), weight.is_left, weight.depth, weight.width};
}

inline void pack_weight(Matrices matrix, PackedWeight weight, int threads) {
  float* sizes = as_floats(weight.sizes);
  absolute_sums(matrix, sizes, threads);
  const Buffer<float> factors(matrix.depth);
  for (int64_t k = 0; k < matrix.depth; ++k)
    factors.get()[k] = 1 / (sizes[k] < kTinySize ? kTinySize : sizes[k]);
  pack(matrix, {factors.get()}, strips_of(weight), threads);
}

// Lists the rows whose entry of bool [period] is set, or all if there is none. Returns their number.
inline int64_t list_rows(uintptr_t is_chosen, int64_t period, int64_t rows, int64_t* chosen) {
  int64_t count = 0;
  for (int64_t row = 0; row < rows; ++row) {
    if (!is_chosen || reinterpret_cast<const bool*>(is_chosen)[row % period]) chosen[count++] = row;
  }
  return count;
}

// Where a tile lies in a result of so many `columns`, and how much of it is in use.
struct Place {
  const int64_t* rows;
  int64_t column, height, width, columns;
};

UQ_INLINE void store_rows(const float* tile, Place place, Array out) {
  with_dtype(out, [&](Array a) UQ_BODY {
    for (int64_t r = 0; r < place.height; ++r) {
      const Array row = {offset(a, place.rows[r] * place.columns + place.column).data, a.type};
      for_each_vector(0, place.width,
                      [&](auto at) UQ_BODY { at.store(row, load(tile + r * kStrip + at.index)); });
    }
  });
}

// Takes a tile through its epilogue.
UQ_INLINE void finish_tile(float* tile, Place place, Epilogue epilogue) {
  for (int64_t r = 0, draw = place.rows[0] / epilogue.run; r < place.height; ++r) {
    const int64_t row = place.rows[r];
    while (row >= (draw + 1) * epilogue.run) ++draw;
    for_each_vector(0, place.width, [&](auto at) UQ_BODY {
      Lanes x = load(tile + r * kStrip + at.index);
      if (epilogue.flips.data) {
        x = x * at.load(floats(as_floats(epilogue.flips) + draw * place.columns + place.column));
      }
      for (int j = 0; epilogue.shares.data && j < kInt8Rank; ++j) {
        const float* loading = as_floats(epilogue.loadings) + (draw * kInt8Rank + j) * place.columns;
        x = x + as_floats(epilogue.shares)[row * kInt8Rank + j] * at.load(floats(loading + place.column));
      }
      if (epilogue.addend.data) x = x + at.load(offset(epilogue.addend, row * place.columns + place.column));
      store(tile + r * kStrip + at.index, x);
    });
  }
}

// Marks the heavy ones among the `count` rows that are listed, from their `squares`.
inline void find_heavy_rows(TokenRows tokens, const int64_t* rows, const float* squares, int64_t count,
                            bool* is_coarse) {
  const auto owner = [=](int64_t row) {
    return row / tokens.tokens * tokens.examples + row % tokens.tokens / tokens.block % tokens.examples;
  };
  const int64_t owners = count ? (rows[count - 1] / tokens.tokens + 1) * tokens.examples : 0;
  const Buffer<double> totals(owners);
  for (int64_t n = 0; n < owners; ++n) totals.get()[n] = 0;
  for (int64_t r = 0; r < count; ++r) totals.get()[owner(rows[r])] += squares[r];
  for (int64_t r = 0; r < count; ++r)
    is_coarse[rows[r]] |= squares[r] > kHeavyShare * totals.get()[owner(rows[r])];
}

inline void clear_dead_rows(TokenRows tokens, int64_t rows, int64_t columns, Array out, int threads) {
  for_each_range(rows, 64, threads, [=](int64_t, int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      if (reinterpret_cast<const bool*>(tokens.is_live)[row % tokens.tokens]) continue;
      __builtin_memset(offset(out, row * columns).data, 0, columns * element_size(out));
    }
  });
}

inline int64_t multiply_packed(Matrices source, PackedWeight weight, TokenRows tokens, Epilogue epilogue,
                               RowCheck check, Array out, int threads) {
  const int64_t batch = source.batch, depth = weight.depth;
  const int64_t all_rows = batch * (weight.is_left ? weight.width : source.width);
  const int64_t columns = weight.is_left ? source.width : weight.width;
  const Buffer<int64_t> listed(all_rows);
  const int64_t* const live = listed.get();
  const int64_t rows = list_rows(tokens.is_live, tokens.tokens, all_rows, listed.get()) / batch;
  if (tokens.is_live) {
    clear_dead_rows(tokens, all_rows, columns, out, threads);
    source.width = rows;
  }

  const Buffer<char> bytes(batch * packed_bytes(!weight.is_left, depth, source.width));
  const Buffer<float> squares(tokens.examples ? rows : 0);
  const Strips packed(bytes.get(), !weight.is_left, depth, source.width);
  Packing how = {as_floats(weight.sizes)};
  if (tokens.is_live) how.chosen = live;
  if (tokens.examples) how.squares = squares.get();
  pack(source, how, packed, threads);

  const Strips left = weight.is_left ? strips_of(weight) : packed;
  const Strips right = weight.is_left ? packed : strips_of(weight);
  const int64_t height = kStrip * ceil_div(kCachedBytes, left.bytes);
  const int64_t length = kStrip * smaller(kStripsPerTask, ceil_div(right.count, 4 * threads));
  const int64_t down = ceil_div(rows, height), across = ceil_div(columns, length);
  const Buffer<int32_t> all_votes(across * batch * rows * 2);
  int32_t* const vote_totals = all_votes.get();
  const bool has_epilogue = epilogue.addend.data || epilogue.flips.data || epilogue.shares.data;
  for_each_range(batch * down * across, 1, threads, [=](int64_t job, int64_t, int64_t) {
    const int64_t b = job / (down * across), part = job % across;
    const int64_t top = job / across % down * height, first = part * length;
    alignas(64) float tile[kStrip * kStrip];
    for (int64_t row = top; row < smaller(top + height, rows); row += kStrip) {
      const char* left_strip = left.at(weight.is_left ? 0 : b, row);
      const int64_t count = smaller(kStrip, rows - row);
      Votes votes = {};
      for (int64_t column = first; column < smaller(first + length, columns); column += kStrip) {
        const char* right_strip = right.at(weight.is_left ? b : 0, column);
        const Place place = {live + b * rows + row, column, count, smaller(kStrip, columns - column),
                             columns};
        const Ahead result = {offset(out, place.rows[0] * columns + column).data, columns * element_size(out),
                              kStrip * element_size(out)};
        multiply_strips(left_strip, right_strip, depth, count, tile, result);
        if (!check.is_variance) test_signed(tile, count, head_of(left_strip), head_of(right_strip), votes);
        if (has_epilogue) finish_tile(tile, place, epilogue);
        store_rows(tile, place, out);
        if (check.is_variance) test_variances(tile, count, left_strip, right_strip, depth, votes);
      }
      int32_t* totals = vote_totals + ((part * batch + b) * rows + row) * 2;
      for (int64_t r = 0; r < count; ++r) {
        totals[2 * r] = total_of(votes.within[r]);
        totals[2 * r + 1] = total_of(votes.between[r]);
      }
    }
  });

  auto* is_coarse = reinterpret_cast<bool*>(check.is_coarse);
  __builtin_memset(is_coarse, 0, all_rows);
  const auto mark = [=](int64_t row) { is_coarse[live[row]] = true; };
  find_coarse_rows(vote_totals, across, batch * rows, check.compares_rows, mark);
  if (tokens.examples) find_heavy_rows(tokens, live, squares.get(), rows, is_coarse);
  int64_t coarse_rows = 0;
  for (int64_t row = 0; row < all_rows; ++row) coarse_rows += is_coarse[row];
  return coarse_rows;
}

// With few rows, the time goes to reading the matrix. So it is read once, where it lies and in its own dtype,
// and each piece is multiplied while the next one is on its way.
inline void multiply_exactly(Matrices x, Matrices matrix, uintptr_t is_chosen, int64_t period, Array out,
                             int threads) {
  const Buffer<int64_t> chosen(x.width);
  const int64_t count = list_rows(is_chosen, period, x.width, chosen.get());
  // The padding keeps the rows from colliding in the cache.
  const int64_t depth = matrix.depth, columns = matrix.width, stride = ceil_div(depth, 64) * 64 + 16;
  const Buffer<float> widened(smaller(count, kExactRows) * stride);
  float* const left = widened.get();
  const int64_t tasks = threads * ceil_div(columns, threads * kExactColumns);
  const int64_t length = kStrip * ceil_div(columns, tasks * kStrip);
  for (int64_t top = 0; top < count; top += kExactRows) {
    const int64_t* rows = chosen.get() + top;
    const int64_t height = smaller(kExactRows, count - top);
    for (int64_t r = 0; r < height; ++r) {
      for (int64_t k = 0; k < depth; k += kNativeWidth) {
        write(left, r * stride + k, 0, load_up_to(x.values, rows[r] * x.width_stride + k, depth - k));
      }
    }
    for_each_range(columns, length, threads, [=](int64_t, int64_t first, int64_t last) {
      alignas(64) float tiles[kExactColumns * kExactRows];
      const int64_t strips = ceil_div(last - first, kStrip), steps = ceil_div(depth, kExactDepth);
      const bool is_by_rows = matrix.width_stride == 1;
      __builtin_memset(tiles, 0, strips * height * kStrip * sizeof(float));
      for (int64_t n = 0; n < strips * steps; ++n) {
        // In the order of the matrix's memory.
        const int64_t s = is_by_rows ? n % strips : n / steps,
                      k = (is_by_rows ? n / strips : n % steps) * kExactDepth;
        Window window(matrix, 0, k, first + s * kStrip, smaller(kExactDepth, depth - k));
        if (is_by_rows) window.ahead = kExactDepth * matrix.depth_stride;
        Gathered panel;
        gather(window, panel);
        for (int c = 0; c < kStrip; c += kWidth) {
          float* sums = tiles + s * height * kStrip + c;
          const Panel right = {reinterpret_cast<const float*>(panel) + c, kStrip};
          multiply(height, {{left + k, stride, 1}, right, window.depth}, {},
                   [=](int64_t r, Lanes part)
                       UQ_BODY { store(sums + r * kStrip, load(sums + r * kStrip) + part); });
        }
      }
      for (int64_t s = 0; s < strips; ++s) {
        const int64_t column = first + s * kStrip;
        store_rows(tiles + s * height * kStrip,
                   {rows, column, height, smaller(kStrip, last - column), columns}, out);
      }
    });
  }
}

}  // namespace uq::UQ_ISA
