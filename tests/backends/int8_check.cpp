// Prints the relative errors of the 8-bit product and covariance, for a processor on which Python cannot run.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "cpu/int8/kernels.h"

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
  const uq::Matrices left = {array(a), 1, kDepth, kRows, 0, 1, kDepth};
  const uq::Matrices right = {array(b), 1, kDepth, kColumns, 0, kColumns, 1};
  std::vector<char> bytes(kernels.packed_bytes(false, kDepth, kColumns)), is_coarse(kRows);
  std::vector<float> sizes(kDepth), exact(out), piece(1 + uq::kPieceChecks);
  const uq::PackedWeight weight = {address(bytes), false, kDepth, kColumns, array(sizes)};
  kernels.pack_weight(right, weight, 1);

  const uq::RowCheck check = {false, true, address(is_coarse)};
  // No row of a product of Gaussian matrices is too coarse.
  if (kernels.multiply(left, weight, {}, {{}, {}, {}, {}, 1}, check, array(out), 1)) return 1;
  kernels.multiply_exactly(left, right, 0, 1, array(exact), 1);
  const uq::Variances variances = {{array(ones), 1, kRows, kColumns, 0, kColumns, 1}, 0};
  kernels.covariance(left, right, variances, 0, {}, {array(piece), 1, 1, 1}, array(sums), 1);
  double errors = 0, squares = 0;
  for (int64_t n = 0; n < kRows * kColumns; ++n) {
    double truth = 0;
    for (int64_t k = 0; k < kDepth; ++k)
      truth += a[n / kColumns * kDepth + k] * b[k * kColumns + n % kColumns];
    if (std::abs(exact[n] - truth) > 1e-3) return 1;
    errors += (out[n] - truth) * (out[n] - truth), squares += truth * truth;
  }
  std::printf("%g %g\n", std::sqrt(errors / squares), std::abs(sums[0] / squares - 1));
}
