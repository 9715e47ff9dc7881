// What every step of a backward chain is given. backends/interface/chains.py says what each kind computes.
//
// A kind is a struct of its sizes. `workspace` gives the floats that it needs for itself, and `run` takes a
// group of examples through it.
#pragma once

#include "kernels.h"
#include "matrices.h"

namespace uq::UQ_ISA {

// Python writes these as rows of 8-byte fields. What is absent is -1.
struct ChainStep {
  int64_t kind;
  int64_t reads[2], writes[3];  // Where the values start, in floats for each example and output.
  int64_t operands[4];
  int64_t sizes[18];
  double number;
};

// `count` examples at a step. A value is [count, outputs, size].
struct ExampleGroup {
  BackwardChain chain;
  int64_t first, count;
  float* covariance;  // [count, outputs, outputs], of which the steps fill the lower half.
  float *values, *workspace;
  const ChainStep* step;

  UQ_INLINE int64_t outputs() const { return chain.outputs; }
  UQ_INLINE int64_t gradients() const { return count * chain.outputs; }
  UQ_INLINE float* covariance_of(int64_t b) const { return covariance + b * chain.outputs * chain.outputs; }

  UQ_INLINE const float* in(int n = 0) const { return value(step->reads[n]); }
  UQ_INLINE float* out(int n = 0) const { return value(step->writes[n]); }

  // With `size` floats for each example, it starts at the group's first.
  UQ_INLINE float* operand(int n, int64_t size = 0) const {
    const int64_t index = step->operands[n];
    return index < 0 ? nullptr : reinterpret_cast<float* const*>(chain.operands)[index] + first * size;
  }

 private:
  UQ_INLINE float* value(int64_t start) const {
    return start < 0 ? nullptr : values + start * chain.group * chain.outputs;
  }
};

struct WithoutWorkspace {
  int64_t workspace(BackwardChain) const { return 0; }
};

}  // namespace uq::UQ_ISA
