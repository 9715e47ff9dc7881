// Prints the relative errors of the 8-bit product and covariance, for a processor on which Python cannot run.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "cpu/int8.h"

namespace uq::UQ_ISA {
extern const Int8Kernels kernels;
}

int main() {
  constexpr int64_t kDepth = 203, kRows = 37, kColumns = 77;
  const uq::Int8Kernels& kernels = uq::UQ_ISA::kernels;
  const auto array = [](std::vector<float>& x) { return uq::Array{x.data(), uq::DType::kFloat32}; };
  const auto address = [](std::vector<char>& x) { return reinterpret_cast<uintptr_t>(x.data()); };
  std::mt19937 generator;
  std::vector<float> a(kRows * kDepth), b(kDepth * kColumns), ones(kRows * kColumns, 1), out(ones), sums(1);
  for (auto* x : {&a, &b}) {
    for (float& each : *x) each = std::normal_distribution<float>()(generator);
  }
  std::vector<char> left(kernels.packed_bytes(true, kDepth, kRows));
  std::vector<char> right(kernels.packed_bytes(false, kDepth, kColumns));
  kernels.pack(true, false, array(a), array(ones), 0, address(left), 1, kDepth, kRows, 0, 1, kDepth, 1, 1);
  kernels.pack(false, false, array(b), array(ones), 0, address(right), 1, kDepth, kColumns, 0, kColumns, 1, 1,
               1);
  kernels.multiply(address(left), address(right), array(out), false, {}, {}, {}, 1, 1, 1, kDepth, kRows, kColumns, 1);
  kernels.covariance(address(left), address(right), array(ones), array(sums), 0, 1, 1, kDepth, kRows,
                     kColumns, 1);
  double errors = 0, squares = 0;
  for (int64_t n = 0; n < kRows * kColumns; ++n) {
    double truth = 0;
    for (int64_t k = 0; k < kDepth; ++k)
      truth += a[n / kColumns * kDepth + k] * b[k * kColumns + n % kColumns];
    errors += (out[n] - truth) * (out[n] - truth), squares += truth * truth;
  }
  std::printf("%g %g\n", std::sqrt(errors / squares), std::abs(sums[0] / squares - 1));
}
