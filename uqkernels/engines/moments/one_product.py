"""Layers in one product, for variances of rank one. docs/reference/precision.md has the formula.

The sums of W² are taken afresh in each call. That is one pass over W, as a check of kept sums would be.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels._core.precision import variance_dtype, without_autocast
from uqkernels.backends.reference.moments.linear import Convolve
from uqkernels.engines.moments.factored import Factored, Waiting
from uqkernels.engines.moments.gaussian import Gaussian, Operand, var_of
from uqkernels.ops.moments.pooled import OuterVariance, pooled_sums, square_sums
from uqkernels.ops.product import Weight
from uqkernels.ops.variances import RankOne, Variance
from uqkernels.tracing.trace import mean_of

# With fewer inputs to an output, errors would not average out. With fewer outputs, pooling saves no time.
MIN_INPUTS, MIN_OUTPUTS = 64, 32
# A convolution's variance is formed at once, so it takes this many weights to gain time.
MIN_CONVOLUTION = 2**14


def last_matrix(model: nn.Module) -> Tensor | None:
    """The model's last weight of two or more dimensions, by the order of its modules."""
    own = (x for module in model.modules() for x in module.parameters(recurse=False))
    return next((x for x in reversed(list(own)) if x.dim() > 1), None)


class OneProduct:
    """The shortcut, for one pass. It leaves out the output layer, whose errors no later layer averages.

    That must be decided before the layer runs, so it is the one with the variance `head`, which is that of
    the `last_matrix`. If another layer turns out to give the output, `exact` computes it again.
    """

    def __init__(self, head: Variance | None) -> None:
        self._head = head
        self._latest: tuple[Gaussian, Callable[[], Gaussian]] | None = None

    def layer(
        self,
        input: Gaussian,
        weight: Weight,
        bias: Operand | None,
        convolve: Convolve | None,
        exactly: Callable[[], Gaussian],
    ) -> Gaussian:
        self._latest = None
        if not self._applies(input, weight, bias, convolve):
            return exactly()
        out = _convolution(input, weight, bias, convolve) if convolve else _linear(input, weight, bias)
        self._latest = out, exactly
        return out

    def exact(self, output: Gaussian) -> Gaussian:
        return self._latest[1]() if self._latest and self._latest[0] is output else output

    def _applies(
        self, input: Gaussian, weight: Weight, bias: Operand | None, convolve: Convolve | None
    ) -> bool:
        """By the layer's shape alone, so that an example's result does not depend on its batch."""
        if not isinstance(weight.var, RankOne) or weight.var is self._head:
            return False
        outputs, channels, *kernel = weight.mean.shape[:: -1 if weight.is_transposed else 1]
        taps = math.prod(kernel)
        if outputs < MIN_OUTPUTS or channels * taps < MIN_INPUTS:
            return False
        if kernel and (channels < 2 * taps or weight.mean.numel() < MIN_CONVOLUTION):
            return False
        # The kernels trust their operands. Whatever does not fit goes to torch, and so do groups.
        x, w = input.like, weight.mean
        channel_dim = -1 - len(kernel)
        return (
            x.dim() >= -channel_dim
            and x.shape[channel_dim] == channels
            and bool(kernel) == bool(convolve)
            and (x.device, variance_dtype(x)) == (w.device, variance_dtype(w))
            and (bias is None or mean_of(bias).shape == (outputs,))
        )


def _factors(weight: Weight, bias: Operand | None) -> tuple[Tensor, Tensor, Tensor]:
    """W, and the `shares` and `gains` of ops/moments/pooled.py."""
    mean, var = weight.oriented()
    assert isinstance(var, RankOne)
    by_row, by_column = square_sums(mean.flatten(1))
    total = by_row.sum().clamp_min(torch.finfo(by_row.dtype).tiny)
    offset = var_of(bias)
    gains = torch.stack([var.rows, by_row, torch.zeros_like(by_row) if offset is None else offset])
    return mean, torch.stack([var.columns, by_column / total]).to(by_row.dtype), gains.to(by_row.dtype)


def _linear(input: Gaussian, weight: Weight, bias: Operand | None) -> Gaussian:
    matrix, shares, gains = _factors(weight, bias)
    sums = input.pooled(shares) if isinstance(input, Waiting) else pooled_sums(input.mean, input.var, shares)
    mean = F.linear(input.mean, matrix, mean_of(bias))
    var = OuterVariance(None, sums, gains)
    # A variance that was formed later, inside the model's own `no_grad`, would have no gradient.
    return Gaussian(mean, var.formed()) if torch.is_grad_enabled() else Factored(mean, var)


def _convolution(input: Gaussian, weight: Weight, bias: Operand | None, convolve: Convolve) -> Gaussian:
    """Channels are pooled for each tap, and then the taps: a convolution to one channel is hardly faster."""
    filters, shares, gains = _factors(weight, bias)
    mean = convolve(input.mean, filters, mean_of(bias))
    kernel = filters.shape[2:]
    taps = math.prod(kernel)
    positions = input.mean.shape[-len(kernel) :]
    by_tap = shares.view(2, -1, taps).mT
    with without_autocast(mean.device):
        mu, v = (x.reshape(-1, by_tap.shape[2], math.prod(positions)) for x in (input.mean, input.var))
        of_variance, of_squares = by_tap.expand(v.shape[0], -1, -1, -1).unbind(1)
        pooled = torch.cat([of_variance.bmm(torch.addcmul(v, mu, mu)), of_squares.bmm(v)], 1)
        picks = torch.eye(2 * taps, dtype=v.dtype, device=v.device).view(2 * taps, 2, *kernel)
        # Winograd and FFT convolutions subtract, so a sum of non-negative terms can round below zero.
        sums = convolve(pooled.unflatten(2, positions), picks.transpose(0, 1), None).flatten(2).clamp_min(0)
        var = torch.baddbmm(gains[2, :, None], gains[:2].T.expand(v.shape[0], -1, -1), sums)
    return Gaussian(mean, var.view(mean.shape))
