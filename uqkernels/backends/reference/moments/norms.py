"""LayerNorm and RMSNorm moments, over the last dimension."""

import torch
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels.backends.interface.moments import Norm
from uqkernels.backends.reference.moments.common import variance


def norm_moments(a: Norm) -> tuple[Tensor, Tensor]:
    mu, v = widened(a.mean), variance(a.var, a.var_scale)
    v_bar = v.mean(-1, keepdim=True)
    if a.centered:
        # Subtract the mean twice, as its rounding error grows with an offset, and can exceed the spread.
        mu = mu - mu.detach().mean(-1, keepdim=True)
        mu = mu - mu.mean(-1, keepdim=True)
        share = 1 / max(mu.shape[-1], 1)
        v, v_bar = v * (1 - 2 * share) + v_bar * share, v_bar * (1 - share)
    rho2 = 1 / (mu.square().mean(-1, keepdim=True) + v_bar + a.eps)
    m_hat, v_hat = mu * rho2.sqrt(), v * rho2

    out_mean, out_var = m_hat, v_hat
    if a.weight is not None:
        out_mean, out_var = m_hat * a.weight, v_hat * widened(a.weight).square()
    if a.bias is not None:
        out_mean = out_mean + a.bias
    if a.weight_var is not None:
        out_var = torch.addcmul(out_var, variance(a.weight_var), torch.addcmul(v_hat, m_hat, m_hat))
    if a.bias_var is not None:
        out_var = out_var + variance(a.bias_var)
    return out_mean.to(a.mean.dtype), out_var.to(a.var.dtype)
