"""Rules for transposed convolution, padding, resizing and pooling."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import in_float64
from uqkernels.engines.moments import lineage
from uqkernels.engines.moments.gaussian import Gaussian, Operand, var_of
from uqkernels.engines.moments.products import check_independent
from uqkernels.moments import Moments
from uqkernels.ops.moments.activations import relu_moments
from uqkernels.ops.moments.factors import layer_moments
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.trace import mean_of

Size = int | tuple[int, ...] | list[int]

# The mean of padding. It loses every comparison, and unlike -inf it can be subtracted from itself.
_FLOOR = -1e30

# How many neighbours along each dimension an interpolated element reads.
_TAPS = {"linear": 2, "bilinear": 2, "trilinear": 2, "bicubic": 4}


def _transposed(func: Callable) -> Callable:
    def rule(input: Operand, weight: Operand, bias: Any = None, *args: Any, **kwargs: Any) -> Gaussian:
        check_independent(input, weight)
        out = layer_moments(
            mean_of(input),
            var_of(input),
            mean_of(weight),
            mean_of(bias),
            var_of(weight),
            var_of(bias),
            lambda x, w, b: func(x, w, b, *args, **kwargs),
        )
        return Gaussian(*out)

    return rule


def pad(input: Gaussian, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Gaussian:
    if mode != "constant":
        raise Refusal(f"{mode} padding repeats elements, which are then not independent.")
    links = lineage.moved(lambda x: F.pad(x, pad, value=lineage.NONE), [input.lineage], [input.mean.shape])
    return Gaussian(F.pad(input.mean, pad, value=value), F.pad(input.var, pad), links)


def interpolate(input: Gaussian, mode: str = "nearest", **options: Any) -> Gaussian:
    def resize(x: Tensor) -> Tensor:
        return F.interpolate(x, mode=mode, **options)

    mean = resize(input.mean)
    dims = mean.dim() - 2
    if mode.startswith("nearest"):
        links = lineage.moved(
            lambda x: resize(in_float64(x)).long().to(x.device), [input.lineage], [input.mean.shape]
        )
        return Gaussian(mean, resize(input.var), links)
    if mode == "area":
        return adaptive_average(dims, input, mean.shape[2:])
    if mode not in _TAPS or options.get("antialias"):
        raise Refusal("there is no rule for antialiasing.")
    # An output is Σ w·x over `period` neighbours along each dimension, so its variance is Σ w²·v. A comb has
    # a one at every `period`-th position, and so at just one of those neighbours. Resizing the comb gives
    # that neighbour's w, and resizing the comb times the variances gives w·v.
    period = _TAPS[mode]
    var = torch.zeros_like(mean, dtype=input.var.dtype)
    for phases in itertools.product(range(period), repeat=dims):
        comb = input.var.new_zeros(1, 1, *input.var.shape[2:])
        comb[0, 0][tuple(slice(phase, None, period) for phase in phases)] = 1
        var = torch.addcmul(var, resize(comb), resize(comb * input.var))
    return Gaussian(mean, var)


def average(
    dims: int,
    input: Gaussian,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Gaussian:
    def pool(x: Tensor, divisor: int | None = divisor_override) -> Tensor:
        sizes = [_each(dims, n) for n in (kernel_size, stride or kernel_size, padding)]
        if dims > 1:
            return _pooling("avg", dims)(x, *sizes, ceil_mode, count_include_pad, divisor)
        # Only the functions of more dimensions take a divisor.
        sizes = [(first, *n) for first, n in zip((1, 1, 0), sizes, strict=True)]
        return _pooling("avg", 2)(x.unsqueeze(-2), *sizes, ceil_mode, count_include_pad, divisor).squeeze(-2)

    # The divisor differs from window to window at the edges. A mean of ones over their sum is its inverse.
    ones = input.var.new_ones(1, *input.var.shape[-dims:])
    return Gaussian(pool(input.mean), pool(input.var) * (pool(ones) / pool(ones, 1)))


def adaptive_average(dims: int, input: Gaussian, output_size: Any) -> Gaussian:
    mean, var = (_pooling("adaptive_avg", dims)(x, output_size) for x in (input.mean, input.var))

    def window_sizes(dim: int) -> Tensor:
        edges = torch.arange(var.shape[dim] + 1, device=var.device) * input.var.shape[dim]
        sizes = -(-edges[1:] // var.shape[dim]) - edges[:-1] // var.shape[dim]
        return sizes.view(-1, *[1] * (-1 - dim))

    return Gaussian(mean, var / functools.reduce(torch.mul, map(window_sizes, range(-dims, 0))))


def maximum(
    dims: int,
    input: Gaussian,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Gaussian:
    """Clark's pairwise maxima, along one dimension after another."""
    options = [_each(dims, n) for n in (kernel_size, stride or kernel_size, padding, dilation)]
    # Torch checks the options, and knows how many windows there are.
    blank = input.var.new_zeros(1, *input.var.shape[-dims:])
    shape = _pooling("max", dims)(blank, *options, ceil_mode=ceil_mode).shape
    x = Moments(input.mean.to(input.var.dtype).clamp_min(_FLOOR), input.var)
    for dim in range(-dims, 0):
        x = _maximum_along(x, dim, shape[dim], *(n[dim] for n in options))
    return Gaussian(x.mean.to(input.mean.dtype), x.var)


def adaptive_maximum(dims: int, input: Gaussian, output_size: Any, return_indices: bool = False) -> Gaussian:
    sizes = input.mean.shape[-dims:]
    windows = [divmod(size, n or size) for size, n in zip(sizes, _each(dims, output_size), strict=True)]
    if any(rest for _, rest in windows):
        raise Refusal("its rule needs an output size that divides the input's.")
    return maximum(dims, input, [size for size, _ in windows])


def _each(dims: int, size: Any) -> tuple[Any, ...]:
    """A size for each dimension."""
    sizes = tuple(size) if isinstance(size, Sequence) else (size,)
    return sizes * dims if len(sizes) == 1 else sizes


def _pooling(kind: str, dims: int, space: Any = F) -> Callable:
    return getattr(space, f"{kind}_pool{dims}d")


def _maximum_along(
    x: Moments, dim: int, count: int, size: int, stride: int, padding: int, step: int
) -> Moments:
    """The maximum in each of `count` windows of `size` elements that are `step` apart."""
    span = step * (size - 1) + 1
    edges = [0, 0] * (-1 - dim) + [padding, (count - 1) * stride + span - padding - x.mean.shape[dim]]
    means, variances = (
        F.pad(t, edges, value=fill).unfold(dim, span, stride)[..., ::step].unbind(-1)
        for t, fill in zip(x, (_FLOOR, 0.0), strict=True)
    )
    return functools.reduce(_maximum, map(Moments, means, variances))


def _maximum(a: Moments, b: Moments) -> Moments:
    """The exact moments of the larger of two independent Gaussians (Clark, 1961).

    With h the one of higher mean and l the other, max = h + relu(l − h). By Stein's lemma the two terms have
    covariance −v_h·P(l > h), so var = Var relu(l − h) + v_h·(1 − 2P), in which nothing cancels.
    """
    first = a.mean >= b.mean
    high, low = torch.where(first, a.mean, b.mean), torch.where(first, b.mean, a.mean)
    total = a.var + b.var
    excess = relu_moments(low - high, total)
    scale = math.sqrt(2) * total.clamp_min(torch.finfo(total.dtype).tiny).sqrt()
    lead = torch.erf(torch.minimum(high - low, 6 * scale) / scale)
    return Moments(high + excess.mean, torch.addcmul(excess.var, torch.where(first, a.var, b.var), lead))


_POOLS: dict[str, Callable] = {
    "avg": average,
    "adaptive_avg": adaptive_average,
    "max": maximum,
    "adaptive_max": adaptive_maximum,
}

RULES: dict[Callable, Callable] = {
    **{func: _transposed(func) for func in (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)},
    **{_pooling(kind, n): functools.partial(rule, n) for kind, rule in _POOLS.items() for n in (1, 2, 3)},
    **{_pooling("max", n, torch): functools.partial(maximum, n) for n in (1, 2, 3)},
    F.pad: pad,
    F.interpolate: interpolate,
}
