// Sums over each example's gradients of a weight, and the checksum that shows whether a weight has changed.
#pragma once

#include "../operands.h"

namespace uq {

// The floats of scratch that one worker of a `gradient_*` kernel needs, as {fixed, per output}.
constexpr int64_t kTileTokens = 128, kTileRows = 48, kTileColumns = 256, kTileSpan = 8 * kTileRows;
constexpr int64_t kTileScratch[] = {kTileTokens * (kTileColumns + 64), kTileRows * kTileColumns};

// `checksum` writes one int64 for each run of so many bytes.
constexpr int64_t kChecksumBytes = 1 << 17;

// Each example's gradients of a weight [rows, columns], as their factors.
struct GradientFactors {
  Array grads;      // [outputs, batch, tokens, rows]
  Array inputs;     // [batch, tokens, columns]
  uintptr_t spans;  // 0, or the address of int64 [batch, 2]: where each example's tokens start and stop
  int64_t outputs, batch, tokens, rows, columns;
  UQ_FIELDS(grads, inputs, spans, outputs, batch, tokens, rows, columns)
};

namespace signatures {

// `sums` is [batch, pieces, outputs, outputs] and zeroed, with a piece per kTileSpan x kTileColumns of the
// weight.
void gradient_covariance(GradientFactors factors, Array weight_var, Array sums, Array scratch, int threads);
// `sums` is [shares, rows, columns] and zeroed. Each matrix of it takes a share of the examples.
void gradient_squares(GradientFactors factors, Array sums, int64_t shares, Array scratch, int threads);
// All float32: x [batch, tokens, width], weights [width], and gram [batch, tokens, tokens], which is
// written within the `spans` of GradientFactors.
void weighted_gram(Array x, Array weights, Array gram, Array scratch, uintptr_t spans, int64_t batch,
                   int64_t tokens, int64_t width, int threads);
void checksum(uintptr_t address, uintptr_t sums, int64_t bytes, int threads);

}  // namespace signatures
}  // namespace uq

// clang-format off
#define UQ_ADJOINT_KERNELS(X) \
  X(gradient_covariance) \
  X(gradient_squares) \
  X(weighted_gram) \
  X(checksum)
#define UQ_ADJOINT_SIZES(X) \
  X("CHECKSUM_BYTES", kChecksumBytes) \
  X("TILE_PIECE", kTileSpan, kTileColumns) \
  X("TILE_SCRATCH", kTileScratch[0], kTileScratch[1])
// clang-format on
