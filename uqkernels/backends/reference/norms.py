"""LayerNorm and RMSNorm moments, over the last dimension."""

import torch
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels.backends.reference.common import variance


def norm_moments(
    mean: Tensor,
    var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    weight_var: Tensor | None,
    bias_var: Tensor | None,
    var_scale: Tensor | None,
    eps: float,
    centered: bool,
) -> tuple[Tensor, Tensor]:
    mu, v = widened(mean), variance(var, var_scale)
    v_bar = v.mean(-1, keepdim=True)
    if centered:
        # Twice: the first mean is rounded at the size of a common offset, which can be far above the spread.
        mu = mu - mu.detach().mean(-1, keepdim=True)
        mu = mu - mu.mean(-1, keepdim=True)
        share = 1 / max(mu.shape[-1], 1)
        v, v_bar = v * (1 - 2 * share) + v_bar * share, v_bar * (1 - share)
    rho2 = 1 / (mu.square().mean(-1, keepdim=True) + v_bar + eps)
    m_hat, v_hat = mu * rho2.sqrt(), v * rho2

    out_mean, out_var = m_hat, v_hat
    if weight is not None:
        out_mean, out_var = m_hat * weight, v_hat * widened(weight).square()
    if bias is not None:
        out_mean = out_mean + bias
    if weight_var is not None:
        out_var = torch.addcmul(out_var, variance(weight_var), torch.addcmul(v_hat, m_hat, m_hat))
    if bias_var is not None:
        out_var = out_var + variance(bias_var)
    return out_mean.to(mean.dtype), out_var.to(var.dtype)
