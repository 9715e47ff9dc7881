// The Python module. It sees addresses and sizes only, so one binary serves every version of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <utility>

#include "array_caster.h"
#include "cpu/kernels.h"
#include "math/activations.h"

namespace py = pybind11;

namespace uq {
namespace avx512 {
extern const Kernels kernels;
}
namespace avx2 {
extern const Kernels kernels;
}
namespace neon {
extern const Kernels kernels;
}
namespace baseline {
extern const Kernels kernels;
}
}  // namespace uq

namespace {

// Those that this CPU can run, fastest first.
py::dict instruction_sets() {
  py::dict sets;
  const auto add = [&](const char* name, const uq::Kernels& kernels) {
    sets[name] = py::cast(kernels, py::return_value_policy::reference);
  };
#if defined(__x86_64__)
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    add("avx512", uq::avx512::kernels);
  }
  if (avx2) add("avx2", uq::avx2::kernels);
#elif defined(__aarch64__)
  add("neon", uq::neon::kernels);
#endif
  add("baseline", uq::baseline::kernels);
  return sets;
}

template <class... Arguments>
void bind(py::class_<uq::Kernels>& kernels, const char* name, void (*uq::Kernels::*kernel)(Arguments...)) {
  kernels.def(
      name, [kernel](const uq::Kernels& self, Arguments... arguments) { (self.*kernel)(arguments...); },
      py::call_guard<py::gil_scoped_release>());
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::class_<uq::Kernels> kernels(module, "Kernels");
#define UQ_BIND(kernel) bind(kernels, #kernel, &uq::Kernels::kernel)
  UQ_BIND(activation_forward);
  UQ_BIND(activation_backward);
  UQ_BIND(norm_forward);
  UQ_BIND(norm_backward);
  UQ_BIND(reparam_forward);
  UQ_BIND(reparam_backward);
  UQ_BIND(noise_forward);
  UQ_BIND(activation_jvp);
  UQ_BIND(norm_jvp);
  UQ_BIND(softmax_jvp);
  UQ_BIND(gradient_covariance);
  UQ_BIND(gradient_squares);
  UQ_BIND(weighted_gram);
  UQ_BIND(pooled_activation);
  UQ_BIND(pooled_norm);
  UQ_BIND(pooled_sums);
  UQ_BIND(square_sums);
  UQ_BIND(attention_forward);

#define UQ_NAME(name, Activation) name,
  module.attr("ACTIVATIONS") = std::vector<const char*>{UQ_ACTIVATIONS(UQ_NAME)};
  module.attr("INSTRUCTION_SETS") = instruction_sets();
  module.attr("TASK_SIZE") = uq::kTaskSize;
  module.attr("SPAN") = uq::kSpan;
  module.attr("GRAM_STRIP") = uq::kGramStrip;
  module.attr("ATTENTION_TILE") = std::pair(uq::kAttentionQueries, uq::kAttentionPadding);
  module.attr("TILE_PIECE") = std::pair(uq::kTileSpan, uq::kTileColumns);
  module.attr("TILE_SCRATCH") = std::pair(uq::kTileScratch[0], uq::kTileScratch[1]);
}
