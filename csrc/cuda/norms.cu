// LayerNorm (`centered`) and RMSNorm moments, as in cpu/moments/norms.h. A team takes a row.
#include "rows.h"

namespace uq::cuda {

// The largest team, and the vectors of each array that a thread holds: rows of 8192 and 4096 elements.
constexpr int kTeam = 512, kForwardHeld = 4, kBackwardHeld = 2;
static_assert(kResident == kTeam * kBackwardHeld * Plain::kWidth);

struct NormForward {
  Array inputs[2], out_mean, out_var, weight, bias, weight_var, bias_var, var_scale;
  Norm n;
};

struct NormBackward {
  Array inputs[4], grad_mean, grad_var, weight, weight_var, sums[4], scale_sums, var_scale;
  Norm n;
  int64_t parts;
};

UQ_INLINE float variance(float v) { return nan_unless(v >= 0.0f, v); }

template <int kHeld, class A>
__global__ void __launch_bounds__(kTeam) norm_fwd_kernel(const NormForward a) {
  const int64_t index = int64_t(blockIdx.x) * blockDim.y + threadIdx.y, start = index * a.n.width;
  const Row<A, 2, kHeld> row(a.inputs, start, index < a.n.rows ? a.n.width : 0);
  const Statistics s(row, a.n, load_scale(a.var_scale));
  row.each([&](int, int64_t column, const auto& x) {
    const auto gamma = A::load_or(a.weight, column, 1.0f);
    auto y_mean = A::load_or(a.bias, column, 0.0f), y_var = A::load_or(a.bias_var, column, 0.0f);
    const auto gamma_var = A::load_or(a.weight_var, column, 0.0f);
    UQ_UNROLL for (int i = 0; i < A::kWidth; ++i) {
      const float m_hat = s.m_hat(x[kMean][i]), v_hat = s.v_hat(x[kVar][i]);
      y_mean[i] += gamma[i] * m_hat;
      y_var[i] = variance(y_var[i]) + gamma[i] * gamma[i] * v_hat;
      if (a.weight_var.data) y_var[i] += variance(gamma_var[i]) * (v_hat + m_hat * m_hat);
    }
    A::store(a.out_mean, start + column, y_mean);
    A::store(a.out_var, start + column, y_var);
  });
}

// The normalized moments of an element, and the gradients that reach them.
struct Normalized {
  float m_hat, v_hat, gm, gv, grad_m_hat, grad_v_hat;

  template <class Vectors>
  UQ_INLINE Normalized(const Statistics& s, const Vectors& x, int i, float gamma, float gamma_var)
      : m_hat(s.m_hat(x[kMean][i])), v_hat(s.v_hat(x[kVar][i])), gm(x[kGradMean][i]), gv(x[kGradVar][i]) {
    const float spread = gv * variance(gamma_var);
    grad_m_hat = gm * gamma + 2.0f * spread * m_hat, grad_v_hat = gv * gamma * gamma + spread;
  }
};

template <int kHeld, class A>
__global__ void __launch_bounds__(kTeam, 1) norm_bwd_kernel(const NormBackward a) {
  using Inputs = Row<A, 4, kHeld>;
  const int64_t first = int64_t(blockIdx.x) * blockDim.y, part = first + threadIdx.y;
  const int64_t width = part < a.parts ? a.n.width : 0;
  const float scale = load_scale(a.var_scale);
  // The parameters' gradients over this team's rows. If rows are held, they stay in registers to the end.
  typename A::Floats sums[kHeld ? kHeld : 1][4] = {};
  float scale_sum[1] = {};
  const auto flush = [&](int k, int64_t column) {
    UQ_UNROLL for (int p = 0; p < 4; ++p) A::add_to(a.sums[p], part * width + column, sums[k][p]);
  };

  // Every team of a block takes as many turns, since they share its barriers.
  for (int64_t top = first; top < a.n.rows; top += a.parts) {
    const int64_t index = top + threadIdx.y, start = index * width;
    const Inputs row(a.inputs, start, index < a.n.rows ? width : 0);
    const Statistics s(row, a.n, scale);

    float totals[3] = {};
    row.each([&](int k, int64_t column, const auto& x) {
      const auto gamma = A::load_or(a.weight, column, 1.0f),
                 gamma_var = A::load_or(a.weight_var, column, 0.0f);
      UQ_UNROLL for (int i = 0; i < A::kWidth; ++i) {
        const Normalized e(s, x, i, gamma[i], gamma_var[i]);
        totals[0] += e.grad_m_hat, totals[1] += e.grad_v_hat;
        totals[2] += e.grad_m_hat * e.m_hat + 2.0f * e.grad_v_hat * e.v_hat;
        const float shares[] = {e.gm * e.m_hat + 2.0f * e.gv * gamma[i] * e.v_hat, e.gm,
                                e.gv * (e.v_hat + e.m_hat * e.m_hat), e.gv};
        UQ_UNROLL for (int p = 0; p < 4; ++p) sums[k][p][i] = (kHeld ? sums[k][p][i] : 0) + shares[p];
      }
      if (!kHeld) flush(k, column);
    });
    team_sum(totals);

    const float common_m = a.n.centered ? totals[0] * a.n.per_column : 0.0f;
    const float through_rho = totals[2] * a.n.per_column;
    const float common_v = a.n.k.k3 * totals[1] * a.n.per_column - 0.5f * a.n.k.k1 * through_rho;
    row.each([&](int, int64_t column, const auto& x) {
      const auto gamma = A::load_or(a.weight, column, 1.0f),
                 gamma_var = A::load_or(a.weight_var, column, 0.0f);
      typename A::Floats grad_mean, grad_var;
      UQ_UNROLL for (int i = 0; i < A::kWidth; ++i) {
        const Normalized e(s, x, i, gamma[i], gamma_var[i]);
        const float grad_v = (e.grad_v_hat * a.n.k.k2 + common_v) * (s.rho * s.rho);
        grad_mean[i] = (e.grad_m_hat - common_m - e.m_hat * through_rho) * s.rho;
        grad_var[i] = grad_v * scale;
        scale_sum[0] += grad_v * x[kVar][i];
      }
      A::store(a.grad_mean, start + column, grad_mean);
      A::store(a.grad_var, start + column, grad_var);
    });
  }

  if constexpr (kHeld > 0) {
    UQ_UNROLL for (int k = 0; k < kHeld; ++k) {
      if (Inputs::column(k) < width) flush(k, Inputs::column(k));
    }
  }
  if (!a.scale_sums.data) return;
  team_sum(scale_sum);
  if (threadIdx.x == 0 && part < a.parts) floats(a.scale_sums)[part] = scale_sum[0];
}

static Norm describe(int64_t rows, int64_t width, float eps, bool centered) {
  return {rows, width, Shares(width, centered), 1.0f / width, eps, centered};
}

void norm_forward(Queue queue, Array mean, Array var, Array out_mean, Array out_var, Array weight, Array bias,
                  Array weight_var, Array bias_var, Array var_scale, float eps, bool centered, int64_t rows,
                  int64_t width) {
  const Norm n = describe(rows, width, eps, centered);
  const NormForward arguments{{mean, var}, out_mean, out_var,   weight, bias,
                              weight_var,  bias_var, var_scale, n};
  with_access({mean, var, out_mean, out_var, weight, bias, weight_var, bias_var}, {width}, [&](auto access) {
    using A = decltype(access);
    const int64_t team = ceil_div(width, kForwardHeld * A::kWidth);
    const dim3 block = teams(team, kTeam);
    launch(team <= kTeam ? norm_fwd_kernel<kForwardHeld, A> : norm_fwd_kernel<0, A>, queue,
           ceil_div(rows, block.y), block, arguments);
  });
}

void norm_backward(Queue queue, Array grad_out_mean, Array grad_out_var, Array mean, Array var,
                   Array grad_mean, Array grad_var, Array weight, Array weight_var, Array weight_sums,
                   Array bias_sums, Array weight_var_sums, Array bias_var_sums, Array scale_sums,
                   Array var_scale, float eps, bool centered, int64_t rows, int64_t width, int64_t parts) {
  const NormBackward arguments{{mean, var, grad_out_mean, grad_out_var},
                               grad_mean,
                               grad_var,
                               weight,
                               weight_var,
                               {weight_sums, bias_sums, weight_var_sums, bias_var_sums},
                               scale_sums,
                               var_scale,
                               describe(rows, width, eps, centered),
                               parts};
  const auto run = [&](auto access) {
    using A = decltype(access);
    const int64_t team = ceil_div(width, kBackwardHeld * A::kWidth);
    const dim3 block = teams(team, kTeam);
    launch(team <= kTeam ? norm_bwd_kernel<kBackwardHeld, A> : norm_bwd_kernel<0, A>, queue,
           ceil_div(parts, block.y), block, arguments);
  };
  with_access({grad_out_mean, grad_out_var, mean, var, grad_mean, grad_var, weight, weight_var}, {width},
              run);
}

}  // namespace uq::cuda
