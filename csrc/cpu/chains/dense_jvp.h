// The tangents of a chain of small linear layers and activations: h' <- (h' W^T + x W'^T + b') slope.
//
// A strip of kWidth rows lies along the lanes. Its inputs and slopes are transposed once, and each tangent
// then goes through every layer in the first cache. Weights are read where they lie, so any width is whole.
#pragma once

#include "../microkernel.h"
#include "../panels.h"
#include "kernels.h"

namespace uq::UQ_ISA {

// Its sizes, and where each operand starts in `data`, or -1 if it is absent.
struct DenseLayer {
  int64_t inputs, outputs;
  int64_t weight, weight_dot, bias_dot;  // [outputs, inputs], [samples, outputs, inputs], [samples, outputs]
  int64_t x, slope;                      // [rows, inputs], with weight_dot; [rows, outputs]
};

void dense_jvp(DenseChain chain, Array x_dot, Array y_dot, int64_t samples, int64_t rows, Array scratch,
               int threads) {
  const auto* layers = reinterpret_cast<const DenseLayer*>(chain.table);
  const int64_t strips = ceil_div(rows, kWidth), room = chain.widest * kWidth;
  for_each_range(strips, ceil_div(strips, threads), threads, [=](int64_t worker, int64_t begin, int64_t end) {
    const auto at = [&](int64_t start, int64_t index) {
      return start < 0 ? nullptr : as_floats(chain.data) + start + index;
    };
    // Two panels for the tangent, and then each layer's x and slope.
    float* panels = as_floats(scratch) + worker * 2 * (chain.count + 1) * room;
    const int64_t inputs = layers[0].inputs, outputs = layers[chain.count - 1].outputs;
    for (int64_t first = begin * kWidth; first < smaller(end * kWidth, rows); first += kWidth) {
      const int64_t height = smaller(kWidth, rows - first);
      const auto pack = [&](const float* from, int64_t width, int64_t panel) {
        if (from) pack_transposed(from + first * width, width, height, width, panels + panel * room);
      };
      for (int64_t n = 0; n < chain.count; ++n) {
        pack(at(layers[n].x, 0), layers[n].inputs, 2 * n + 2);
        pack(at(layers[n].slope, 0), layers[n].outputs, 2 * n + 3);
      }
      for (int64_t s = 0; s < samples; ++s) {
        pack(as_floats(offset(x_dot, s * rows * inputs)), inputs, 0);
        for (int64_t n = 0; n < chain.count; ++n) {
          const DenseLayer l = layers[n];
          const float *weight_dot = at(l.weight_dot, s * l.outputs * l.inputs),
                      *x = panels + (2 * n + 2) * room;
          const float *bias_dot = at(l.bias_dot, s * l.outputs), *slope = l.slope < 0 ? nullptr : x + room;
          float* out = panels + (n + 1) % 2 * room;
          multiply(l.outputs,
                   {{at(l.weight, 0), l.inputs, 1}, {panels + n % 2 * room}, n || x_dot.data ? l.inputs : 0},
                   {{weight_dot, l.inputs, 1}, {x}, weight_dot ? l.inputs : 0},
                   [&](int64_t i, Lanes h) UQ_BODY {
                     if (bias_dot) h = h + bias_dot[i];
                     store(out + i * kWidth, slope ? h * load(slope + i * kWidth) : h);
                   });
        }
        unpack_transposed(panels + chain.count % 2 * room, height, outputs,
                          as_floats(y_dot) + (s * rows + first) * outputs, outputs);
      }
    }
  });
}

}  // namespace uq::UQ_ISA
