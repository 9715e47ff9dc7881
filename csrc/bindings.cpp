// The Python module. It sees addresses and sizes only, so one binary serves every version of torch.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <utility>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "array_caster.h"
#include "cpu/int8/kernels.h"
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
namespace int8_vnni {
extern const Int8Kernels kernels;
}
namespace int8_avx512 {
extern const Int8Kernels kernels;
}
namespace int8_avx_vnni {
extern const Int8Kernels kernels;
}
namespace int8_avx2 {
extern const Int8Kernels kernels;
}
namespace int8_sdot {
extern const Int8Kernels kernels;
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

// The 8-bit products that go with each of those, where this CPU has a fast sum of products of bytes.
py::dict int8_kernels([[maybe_unused]] const py::dict& sets) {
  py::dict found;
  [[maybe_unused]] const auto add = [&](const char* name, const uq::Int8Kernels& kernels) {
    if (sets.contains(name)) found[name] = py::cast(kernels, py::return_value_policy::reference);
  };
#if defined(__x86_64__)
  add("avx512", __builtin_cpu_supports("avx512vnni") ? uq::int8_vnni::kernels : uq::int8_avx512::kernels);
  add("avx2", uq::int8_avx2::kernels);
  // No instruction set takes these where there is VNNI, but the tests can.
  if (sets.contains("avx512") && __builtin_cpu_supports("avx512vnni")) {
    found["avx512 without vnni"] = py::cast(uq::int8_avx512::kernels, py::return_value_policy::reference);
  }
#if defined(UQ_AVX_VNNI)
  unsigned features = 0, others[3];
  const bool has_leaf = __get_cpuid_count(7, 1, &features, others, others + 1, others + 2);
  if (sets.contains("avx2") && has_leaf && (features >> 4 & 1)) {
    add("avx2", uq::int8_avx_vnni::kernels);
    found["avx2 without vnni"] = py::cast(uq::int8_avx2::kernels, py::return_value_policy::reference);
  }
#endif
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) add("neon", uq::int8_sdot::kernels);
#endif
  return found;
}

template <class Table, class Result, class... Arguments>
void bind(py::class_<Table>& kernels, const char* name, Result (*Table::*kernel)(Arguments...)) {
  kernels.def(
      name, [kernel](const Table& self, Arguments... arguments) { return (self.*kernel)(arguments...); },
      py::call_guard<py::gil_scoped_release>());
}

// One number as it is, and several as a tuple.
int64_t sizes(int64_t size) { return size; }
template <class... Sizes>
py::tuple sizes(int64_t first, Sizes... others) {
  return py::make_tuple(first, others...);
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  py::class_<uq::Kernels> kernels(module, "Kernels");
#define UQ_BIND(kernel) bind(kernels, #kernel, &uq::Kernels::kernel);
  UQ_KERNELS(UQ_BIND)

  py::class_<uq::Int8Kernels> int8(module, "Int8Kernels");
  int8.def_readonly("sum_bits", &uq::Int8Kernels::sum_bits);
  bind(int8, "packed_bytes", &uq::Int8Kernels::packed_bytes);
  bind(int8, "square_sums", &uq::Int8Kernels::square_sums);
  bind(int8, "pack_weight", &uq::Int8Kernels::pack_weight);
  bind(int8, "multiply_exactly", &uq::Int8Kernels::multiply_exactly);
  bind(int8, "pack_variances", &uq::Int8Kernels::pack_variances);
  bind(int8, "sum_pieces", &uq::Int8Kernels::sum_pieces);
  bind(int8, "multiply", &uq::Int8Kernels::multiply);
  bind(int8, "covariance", &uq::Int8Kernels::covariance);
  module.attr("INT8") = int8_kernels(instruction_sets());
  module.attr("INT8_STRIP") = uq::kStrip;
  module.attr("INT8_PIECE") = uq::kInt8Piece;
  module.attr("INT8_PIECE_CHECKS") = uq::kPieceChecks;
  module.attr("INT8_OUTPUTS") = uq::kInt8Outputs;

#define UQ_NAME(name, Activation) name,
  module.attr("ACTIVATIONS") = std::vector<const char*>{UQ_ACTIVATIONS(UQ_NAME)};
  module.attr("INSTRUCTION_SETS") = instruction_sets();
  module.attr("TASK_SIZE") = uq::kTaskSize;
  module.attr("WIDEST_PANEL") = uq::kWidestPanel;
  using namespace uq;
#define UQ_EXPORT(name, ...) module.attr(name) = sizes(__VA_ARGS__);
  UQ_SIZES(UQ_EXPORT)
}
