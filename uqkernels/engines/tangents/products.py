"""Rules for sums and products: ẏ = ȧb + aḃ, with all S tangents in each product."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import without_autocast
from uqkernels._core.sizes import numel
from uqkernels.engines.tangents import chains, deferred
from uqkernels.engines.tangents.dual import Dual, aligned, broadcast, count_of, tangent_of
from uqkernels.engines.tangents.signed import Signed
from uqkernels.ops.fused import needs_grad
from uqkernels.ops.matmul import linear as fast_linear
from uqkernels.ops.product import Weight
from uqkernels.ops.rounded import Rounding
from uqkernels.ops.tangents.signs import RANK, LowRank
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.rules.tables import by_spelling
from uqkernels.tracing.trace import mean_of


def linear(rounding: Rounding | None, input: Any, weight: Any, bias: Any = None) -> Dual:
    if mean_of(weight).dim() != 2 or (bias is not None and mean_of(bias).shape != mean_of(weight).shape[:1]):
        return NotImplemented
    mean = fast_linear(mean_of(input), mean_of(weight), mean_of(bias))
    if not isinstance(input, Dual) and not isinstance(weight, Dual):
        return Dual(mean, bias.tangent)
    if (
        not _tangents_need_grad(input, weight, bias)
        and (chained := chains.linear(mean, input, weight, bias)) is not None
    ):
        return chained

    def rule(x: Any, w: Any, b: Any) -> Dual:
        return Dual(mean, times_matrix(mean, x, w, rounding, transposed=False), tangent_of(b))

    return deferred.product(mean, mean_of(input).shape[-1], rule, input, weight, bias)


def _tangents_need_grad(*operands: Any) -> bool:
    """A chain has no backward pass, so its own tangents never do."""
    if not torch.is_grad_enabled():
        return False
    return needs_grad(
        [x.tangent for x in operands if isinstance(x, Dual) and not isinstance(x, chains.Chained)]
    )


def matmul(rounding: Rounding | None, input: Any, other: Any) -> Dual:
    if mean_of(other).dim() != 2:
        return _bilinear(torch.matmul, input, other)
    mean = mean_of(input) @ mean_of(other)

    def rule(x: Any, w: Any) -> Dual:
        return Dual(mean, times_matrix(mean, x, w, rounding, transposed=True))

    return deferred.product(mean, mean_of(other).shape[0], rule, input, other)


def times_matrix(
    mean: Tensor, input: Any, weight: Any, rounding: Rounding | None, *, transposed: bool
) -> Tensor:
    """The tangents of `mean` = input @ W.T, in one new buffer. `weight` is W, or W.T if `transposed`."""
    count = count_of(input, weight)
    rows, width = numel(mean.shape[:-1]), mean_of(input).shape[-1]
    x = mean_of(input)
    x_dot = input.tangent.reshape(count, rows, width).to(mean.dtype) if isinstance(input, Dual) else None
    matrix = Weight(mean_of(weight), rounding=rounding, is_transposed=transposed)
    if isinstance(weight, Signed):
        noise = weight.noise().transpose() if transposed else weight.noise()
        with without_autocast(mean.device):
            out = noise.tangents(x.reshape(rows, width), x_dot, matrix)
        return out.to(mean.dtype).view(count, *mean.shape)

    if x_dot is None:
        out = mean.new_empty(count, rows, mean.shape[-1])
    else:
        out = matrix.times(x_dot.flatten(0, 1)).view(count, rows, mean.shape[-1])
    if isinstance(weight, Dual):
        x = x.reshape(rows, width).to(mean.dtype)
        beta = 0 if x_dot is None else 1  # With 0, the buffer's contents are not read.
        for samples, w_dot in weight.pieces():
            w_dot = (w_dot if transposed else w_dot.mT).to(mean.dtype)
            out[samples].baddbmm_(x.expand(len(w_dot), -1, -1), w_dot, beta=beta)
    return out.view(count, *mean.shape)


def _bilinear(func: Callable, a: Any, b: Any, mean: Tensor | None = None) -> Dual:
    """A product that is linear in each of two operands, which `vmap` turns into one larger product each."""
    mean = func(mean_of(a), mean_of(b)) if mean is None else mean
    # Autocast does not reach inside vmap, hence the casts.
    if isinstance(a, Dual):
        out = torch.vmap(func, (0, None))(a.tangent.to(mean.dtype), mean_of(b).to(mean.dtype))
    else:
        out = mean.new_zeros(b.count, *mean.shape)
    if isinstance(b, Dual):
        for samples, b_dot in b.pieces():
            out[samples].add_(torch.vmap(func, (None, 0))(mean_of(a).to(mean.dtype), b_dot.to(mean.dtype)))
    return Dual(mean, out)


def _with_low_rank(convolve: Callable, input: Any, weight: Tensor, noise: LowRank, mean: Tensor) -> Dual:
    """The right factors of all draws are the filters of one convolution. The left ones mix its channels."""
    filters = noise.right.reshape(-1, *weight.shape[1:]).to(mean.dtype)
    channels = convolve(mean_of(input).to(mean.dtype), filters).flatten(2)
    by_draw = channels.unflatten(1, (-1, RANK)).transpose(0, 1)
    out = (noise.left.mT[:, None].to(mean.dtype) @ by_draw).view(-1, *mean.shape)
    if isinstance(input, Dual):
        out += _bilinear(convolve, input, weight, mean).tangent
    return Dual(mean, out)


def _convolution(func: Callable, dims: int) -> Callable:
    def rule(input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any) -> Dual:
        mean = func(mean_of(input), mean_of(weight), mean_of(bias), *args, **kwargs)
        bias_dot = bias.tangent[(..., *[None] * dims)] if isinstance(bias, Dual) else None
        if bias_dot is not None and not isinstance(input, Dual) and not isinstance(weight, Dual):
            return Dual(mean, bias_dot)

        def convolve(x: Tensor, w: Tensor) -> Tensor:
            return func(x, w, None, *args, **kwargs)

        is_batched = mean.dim() == dims + 2
        has_one_group = is_batched and mean_of(input).shape[1] == mean_of(weight).shape[1]
        noise = weight.noise() if has_one_group and isinstance(weight, Signed) else None
        if isinstance(noise, LowRank):
            out = _with_low_rank(convolve, input, weight.mean, noise, mean)
        else:
            out = _bilinear(convolve, input, weight, mean)
        if bias_dot is not None:
            out.tangent.add_(aligned(bias_dot, mean))
        return out

    return rule


def embedding(input: Any, weight: Dual, max_norm: float | None = None, **options: Any) -> Dual:
    if max_norm is not None:
        raise Refusal("max_norm rewrites the uncertain weight during the forward pass.")
    return Dual(F.embedding(input, weight.mean, **options), weight.rows(input))


def add(input: Any, other: Any, *, alpha: float = 1) -> Dual:
    mean = torch.add(mean_of(input), mean_of(other), alpha=alpha)
    if not isinstance(other, Dual):
        return Dual(mean, input.tangent)
    if not isinstance(input, Dual):
        return Dual(mean, other.tangent if alpha == 1 else other.tangent * alpha)
    return Dual(mean, torch.add(aligned(input.tangent, mean), aligned(other.tangent, mean), alpha=alpha))


def sub(input: Any, other: Any, *, alpha: float = 1) -> Dual:
    return add(input, other, alpha=-alpha)


def mul(input: Any, other: Any) -> Dual:
    mean = torch.mul(mean_of(input), mean_of(other))
    a, b = (input, other) if isinstance(input, Dual) else (other, input)
    out = broadcast(a.tangent, mean) * mean_of(b)
    if isinstance(b, Dual):
        out.addcmul_(aligned(b.tangent, mean), a.mean)
    return Dual(mean, out)


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Dual:
    if isinstance(other, Dual) or rounding_mode is not None:
        return NotImplemented
    mean = input.mean / other
    return Dual(mean, broadcast(input.tangent, mean) / other)


RULES = by_spelling(
    {
        "add": add,
        "sub subtract": sub,
        "mul multiply": mul,
        "div divide true_divide": div,
    }
)
RULES |= {func: _convolution(func, dims) for dims, func in enumerate((F.conv1d, F.conv2d, F.conv3d), 1)}
RULES[F.embedding] = embedding
_ROUNDED = by_spelling(
    {
        "linear": linear,
        "matmul __matmul__": matmul,
        "mm bmm": lambda rounding, input, mat2: matmul(rounding, input, mat2),
    }
)


def matrix_rules(rounding: Rounding | None) -> dict[Callable, Callable]:
    """The rules whose products may be rounded."""
    return {func: functools.partial(rule, rounding) for func, rule in _ROUNDED.items()}
