// The covariance sum S G_k G_l, where G_k = sum over tokens of g x^T is a product in 8 bits.
#pragma once

#include "packing.h"
#include "sizes.h"
#include "variances.h"

namespace uq::UQ_ISA {

// Packed variances are prefetched so many tiles ahead.
constexpr int64_t kTilesAhead = 3;

// The sum of S G^2 over one tile, lane by lane. While it has S at hand, it adds to the noise's `weights`.
UQ_INLINE Floats reduce_first_tile(const float* tile, const StripHead& inputs, const VarianceTile& var,
                                   int64_t height, RowWeights& weights) {
  Floats norms[kAcross], steps[kAcross], sums[kAcross] = {};
  UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
    norms[v] = read<Floats>(inputs.norms, 0, v) * read<Floats>(inputs.norms, 0, v);
    steps[v] = read<Floats>(inputs.steps, 0, v) * read<Floats>(inputs.steps, 0, v);
  }
  for (int64_t r = 0; r < height; ++r) {
    Floats of_norms = weights.of_norms[r], of_steps = weights.of_steps[r];
    UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
      const Floats s = var.at(r, v);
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
UQ_INLINE void reduce_other_tiles(const float* tiles, int64_t outputs, const VarianceTile& var,
                                  int64_t height, Floats* totals) {
  for (int64_t k = 1; k < outputs; ++k) {
    for (int64_t l = 0; l <= k; ++l) {
      const float *left = tiles + k * kStrip * kStrip, *right = tiles + l * kStrip * kStrip;
      Floats sums[kAcross] = {};
      for (int64_t r = 0; r < height; ++r) {
        UQ_UNROLLED(int v = 0; v < kAcross; ++v) {
          const Floats s = var.at(r, v);
          sums[v] += s * read<Floats>(left, r * kStrip, v) * read<Floats>(right, r * kStrip, v);
        }
      }
      UQ_UNROLLED(int v = 0; v < kAcross; ++v) totals[k * outputs + l] += sums[v];
    }
  }
}

// One example's piece of the weight, and its sums so far.
struct Piece {
  const Variances& variances;
  int64_t example, top, first, outputs;
  Floats totals[kInt8Outputs * kInt8Outputs];
  WeightedNoise noise[kInt8Outputs];

  Piece(const Variances& given, int64_t b, int64_t number, int64_t count)
      : variances(given), example(b), outputs(count) {
    const int64_t across = ceil_div(given.matrix.width, kInt8Piece);
    top = number / across * kInt8Piece, first = number % across * kInt8Piece;
    for (int64_t n = 0; n < outputs * outputs; ++n) totals[n] = Floats{};
    for (int64_t k = 0; k < outputs; ++k) noise[k] = WeightedNoise{};
  }

  int64_t bottom() const { return smaller(top + kInt8Piece, variances.matrix.depth); }
  int64_t last() const { return smaller(first + kInt8Piece, variances.matrix.width); }

  // Variances that were not packed are rounded now, into `spare`.
  UQ_INLINE const VarianceTile* tile_at(int64_t row, int64_t column, VarianceTile& spare) const {
    if (!variances.tiles) {
      round_tile(variances.matrix, row, column, spare);
      return &spare;
    }
    return reinterpret_cast<const VarianceTile*>(variances.tiles) +
           tile_number(variances.matrix, row, column);
  }

  void add_tokens(Strips left, Strips right, int64_t batch, int64_t tokens) {
    alignas(64) float tiles[kInt8Outputs * kStrip * kStrip];
    VarianceTile spare;
    for (int64_t row = top; row < bottom(); row += kStrip) {
      const int64_t height = smaller(kStrip, bottom() - row);
      RowWeights weights = {};
      for (int64_t column = first; column < last(); column += kStrip) {
        const VarianceTile* var = tile_at(row, column, spare);
        for (int64_t k = 0; k < outputs; ++k) {
          const Ahead next = {var + kTilesAhead, sizeof var->pairs[0], k == 0 && variances.tiles ? 64 : 0};
          multiply_strips(left.at(k * batch + example, row), right.at(example, column), tokens, height,
                          tiles + k * kStrip * kStrip, next);
        }
        totals[0] += reduce_first_tile(tiles, head_of(right.at(example, column)), *var, height, weights);
        reduce_other_tiles(tiles, outputs, *var, height, totals);
      }
      for (int64_t k = 0; k < outputs; ++k) {
        noise[k].add_strip(head_of(left.at(k * batch + example, row)), weights, height);
      }
    }
  }

  // G_k G_l is then g_k g_l x^2, which takes one multiplication for each variance, and so no rounding.
  void add_one_token(const Matrices& grads, const Matrices& inputs) {
    VarianceTile spare;
    Gathered values;
    Floats squares[kInt8Piece / kStrip][kAcross];
    for (int64_t column = first; column < last(); column += kStrip) {
      gather(Window(inputs, example, 0, column, 1), values);
      UQ_UNROLLED(int v = 0; v < kAcross; ++v)
      squares[(column - first) / kStrip][v] = values[0][v] * values[0][v];
    }
    for (int64_t row = top; row < bottom(); row += kStrip) {
      const int64_t height = smaller(kStrip, bottom() - row);
      Floats sums[kStrip] = {};
      for (int64_t column = first; column < last(); column += kStrip) {
        const VarianceTile* var = tile_at(row, column, spare);
        for (int64_t r = 0; r < height; ++r) {
          __builtin_prefetch(reinterpret_cast<const char*>(var + kTilesAhead) + r * sizeof var->pairs[0], 0,
                             2);
          UQ_UNROLLED(int v = 0; v < kAcross; ++v)
          sums[r] += var->at(r, v) * squares[(column - first) / kStrip][v];
        }
      }
      float g[kInt8Outputs][kStrip];
      for (int64_t k = 0; k < outputs; ++k) {
        gather(Window(grads, k * inputs.batch + example, 0, row, 1), values);
        __builtin_memcpy(g[k], values[0], sizeof g[k]);
        for (int64_t l = 0; l <= k; ++l) {
          Floats total = {};
          for (int64_t r = 0; r < height; ++r) total += sums[r] * g[k][r] * g[l][r];
          totals[k * outputs + l] += total;
        }
      }
    }
  }

  void write_to(float* values) const {
    const int64_t stride = outputs + kPieceChecks;
    for (int64_t k = 0; k < outputs; ++k) {
      for (int64_t l = 0; l <= k; ++l) {
        values[k * stride + l] = values[l * stride + k] = sum(among_zeros(totals[k * outputs + l]));
      }
      values[k * stride + outputs] = kNoiseVariance * sum(among_zeros(noise[k].sum));
      values[k * stride + outputs + 1] = kNoiseVariance * largest(among_zeros(noise[k].top));
    }
  }
};

inline int64_t sum_pieces(Pieces pieces, Array out) {
  const int64_t outputs = pieces.outputs, stride = outputs + kPieceChecks;
  int64_t marked = 0;
  for (int64_t b = 0; b < pieces.batch; ++b) {
    for (int64_t k = 0; k < outputs; ++k) {
      const auto row_of = [=](int64_t piece) {
        return as_floats(pieces.values) + ((b * pieces.count + piece) * outputs + k) * stride;
      };
      float* totals = as_floats(out) + (b * outputs + k) * outputs;
      for (int64_t l = 0; l < outputs; ++l) {
        double total = 0;
        for (int64_t piece = 0; piece < pieces.count; ++piece) total += row_of(piece)[l];
        totals[l] = total;
      }
      for (int64_t piece = 0; piece < pieces.count; ++piece) {
        float *row = row_of(piece), *checks = row + outputs;
        const bool is_coarse = checks[0] > kShareOfNoise / 2 * (row[k] + totals[k] / pieces.count) ||
                               checks[1] > kShareOfOneElement * totals[k];
        checks[2] = is_coarse;
        marked += is_coarse;
      }
    }
  }
  return marked;
}

// Packs both operands, with each token's gradient and input brought to one size. The gross sums are taken on
// the way, while the operands are in registers.
inline void pack_tokens(Matrices grads, Matrices inputs, uintptr_t spans, GrossSums gross, Strips left,
                        Strips right, int threads) {
  const int64_t tokens = inputs.batch * inputs.depth, outputs = grads.batch / inputs.batch;
  const Buffer<float> buffer((outputs + 2) * tokens);
  float *by_token = buffer.get(), *of_inputs = by_token + tokens, *of_grads = of_inputs + tokens;
  absolute_sums(grads, of_grads, threads);
  if (gross.sums.data) {
    sum_across<true>(inputs, of_inputs, as_floats(gross.columns), 1, by_token, threads);
  } else {
    absolute_sums(inputs, of_inputs, threads);
  }
  const float least = __builtin_sqrtf(kTinySize);
  for (int64_t t = 0; t < tokens; ++t) {
    float top = of_grads[t];
    for (int64_t k = 1; k < outputs; ++k)
      top = of_grads[k * tokens + t] > top ? of_grads[k * tokens + t] : top;
    const float g = __builtin_sqrtf(top), x = __builtin_sqrtf(of_inputs[t]);
    of_grads[t] = x / (g < least ? least : g);
    of_inputs[t] = g / (x < least ? least : x);
  }
  float* const sums = as_floats(gross.sums);
  pack(grads, {of_grads, inputs.batch, spans, nullptr, sums, sums ? by_token : nullptr}, left, threads);
  pack(inputs, {of_inputs, inputs.batch, spans}, right, threads);
  for (int64_t b = 0; sums && b < grads.batch; ++b) {
    for (int64_t o = 0; o < grads.width; ++o) sums[b * grads.width + o] *= as_floats(gross.rows)[o];
  }
}

inline int64_t covariance(Matrices grads, Matrices inputs, Variances variances, uintptr_t spans,
                          GrossSums gross, Pieces pieces, Array out, int threads) {
  const int64_t batch = inputs.batch, depth = inputs.depth, outputs = pieces.outputs;
  const bool is_packed = depth > 1 || gross.sums.data;
  const Buffer<char> left_bytes(is_packed ? grads.batch * packed_bytes(true, depth, grads.width) : 0);
  const Buffer<char> right_bytes(is_packed ? batch * packed_bytes(false, depth, inputs.width) : 0);
  const Strips left(left_bytes.get(), true, depth, grads.width),
      right(right_bytes.get(), false, depth, inputs.width);
  if (is_packed) pack_tokens(grads, inputs, spans, gross, left, right, threads);
  // The example varies fastest, so that a piece of S stays in cache for the whole batch.
  for_each_range(pieces.count * batch, 1, threads, [=](int64_t job, int64_t, int64_t) {
    const int64_t number = job / batch, b = job % batch;
    const auto [start, stop] = tokens_of(spans, b, depth);
    Piece piece(variances, b, number, outputs);
    if (start < stop)
      depth == 1 ? piece.add_one_token(grads, inputs) : piece.add_tokens(left, right, batch, stop - start);
    piece.write_to(as_floats(pieces.values) +
                   (b * pieces.count + number) * outputs * (outputs + kPieceChecks));
  });
  return sum_pieces(pieces, out);
}

}  // namespace uq::UQ_ISA
