// Takes gradients back through a chain of small steps, and into the covariance of a model's outputs.
//
// A worker takes a few examples through all steps, so the gradients between them never leave its cache.
#include "attention.h"
#include "elementwise_steps.h"
#include "product_steps.h"

namespace uq::UQ_ISA {
namespace {

// Calls body(the step's sizes, as the struct of its kind). The order is that of `STEP_KINDS` in Python.
template <class... Kinds, class Body>
UQ_INLINE void with_one_of(const ChainStep& step, Body body) {
  const auto call = [&](auto sizes) UQ_BODY {
    static_assert(sizeof sizes <= sizeof step.sizes);
    __builtin_memcpy(&sizes, step.sizes, sizeof sizes);
    body(sizes);
  };
  int64_t kind = 0;
  ((kind++ == step.kind ? call(Kinds{}) : void()), ...);
}

template <class Body>
UQ_INLINE void with_kind(const ChainStep& step, Body body) {
  with_one_of<LoadStep, StoreStep, SumStep, MoveStep, TransposeStep, ScaleStep, MaskStep, GainStep, NormStep,
              LinearStep, ConvolutionStep, AttentionStep, ActivationStep>(step, body);
}

}  // namespace

int64_t chain_scratch(BackwardChain chain) {
  int64_t most = 0;
  for (int64_t n = 0; n < chain.count; ++n) {
    with_kind(reinterpret_cast<const ChainStep*>(chain.steps)[n], [&](auto step) {
      const int64_t needed = step.workspace(chain);
      most = needed > most ? needed : most;
    });
  }
  return whole_panels(chain.kept * chain.group * chain.outputs + most);
}

void chain_covariance(BackwardChain chain, Array covariance, Scratch scratch, int workers, int threads) {
  const int64_t pairs = chain.outputs * chain.outputs, slots = chain.group * chain.outputs;
  // Each worker takes consecutive examples, as in torch's own loops, whose results are likely in its cache.
  const int64_t share = ceil_div(chain.examples, workers);
  for_each_range(chain.examples, share, threads, [=](int64_t worker, int64_t begin, int64_t end) {
    float* values = as_floats(scratch.floats) + worker * scratch.per_worker;
    for (int64_t first = begin; first < end; first += chain.group) {
      ExampleGroup at{chain,
                      first,
                      smaller(chain.group, end - first),
                      as_floats(covariance) + first * pairs,
                      values,
                      values + chain.kept * slots,
                      nullptr};
      clear(at.covariance, at.count * pairs);
      for (int64_t n = 0; n < chain.count; ++n) {
        at.step = reinterpret_cast<const ChainStep*>(chain.steps) + n;
        with_kind(*at.step, [&](auto step) { step.run(at); });
      }
      for (float* own = at.covariance; own < at.covariance + at.count * pairs; own += pairs) {
        for (int64_t k = 0; k < chain.outputs; ++k) {
          for (int64_t l = 0; l < k; ++l) own[l * chain.outputs + k] = own[k * chain.outputs + l];
        }
      }
    }
  });
}

}  // namespace uq::UQ_ISA
