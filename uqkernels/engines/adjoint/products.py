"""Rules for sums and products. A weight gets the factors of its gradient, and never the gradient itself."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels._core.sizes import numel
from uqkernels.engines.adjoint.amplification import mark_exact
from uqkernels.engines.adjoint.gradients import Gradient, Lookup, Outer, Patches, PerExampleGrad, strided
from uqkernels.engines.adjoint.graph import Recorded, record, saved
from uqkernels.engines.adjoint.zeros import live_rows, trimmed
from uqkernels.ops import rounded
from uqkernels.ops.product import Weight
from uqkernels.tracing.rules.tables import by_spelling
from uqkernels.tracing.trace import mean_of

# Rounding errors average out over an example's tokens, unless one holds most of its gradient, as the last one
# does in a language model. So a token with this share of the squared gradient is not rounded.
_HEAVY_SHARE = 1 / 2


def linear(input: Any, weight: Any, bias: Any = None) -> Recorded:
    if mean_of(weight).dim() != 2:
        return NotImplemented
    return _times_matrix(F.linear(mean_of(input), mean_of(weight), mean_of(bias)), input, weight, bias, False)


def matmul(input: Any, other: Any) -> Recorded:
    if mean_of(other).dim() != 2:
        return NotImplemented
    return _times_matrix(mean_of(input) @ mean_of(other), input, other, None, True)


def _times_matrix(mean: Tensor, input: Any, weight: Any, bias: Any, transposed: bool) -> Recorded:
    """`mean` is input @ W.T + bias, where `weight` is W, or W.T if `transposed`."""
    if isinstance(weight, Recorded) and weight.transposes is not None:
        weight, transposed = weight.transposes, not transposed
    wanted = [isinstance(x, Recorded) for x in (input, weight, bias)]
    matrix = saved(mean_of(weight))
    inputs = saved(mean_of(input) if wanted[1] else None)
    shape, leading, bias_shape = mean_of(input).shape, mean.dim() - 1, bias.mean.shape if wanted[2] else ()

    def pull(g: PerExampleGrad) -> list[Gradient | None]:
        if (block := g.rows_per_block(leading)) is None:
            return [None] * sum(wanted)
        count, rows = g.count, numel(shape[:-1])
        grads = g.grad.reshape(count, rows, -1)
        # A lone token tells nothing about the tokens before it, so the hint passes on.
        is_live = live_rows(grads) if g.is_sparse and rows > g.examples else None
        is_sparse = is_live is not None or (g.is_sparse and rows == g.examples)

        pulled: list[Gradient | None] = []
        earlier = rounded.products_in_bytes()
        if wanted[0]:
            back = Weight(matrix(), is_transposed=not transposed)
            # A lone token holds all of its example's gradient.
            with rounded.allowed(None) if rows == g.examples else nullcontext():
                grad = back.times(grads, is_live)
            if rounded.products_in_bytes() > earlier:
                _redo_heavy_tokens(g, block, back, grad)
            pulled.append(replace(g.with_rows(grad.view(count, *shape), leading), is_sparse=is_sparse))
        if wanted[1]:
            tokens = g.by_example(inputs().reshape(rows, shape[-1]), 0, block)
            outer = Outer(g.by_example(grads, 1, block), tokens, transposed)
            pulled.append(outer if is_live is None else trimmed(outer, g.by_example(is_live, 0, block)))
        if wanted[2]:
            pulled.append(g.summed_to(bias_shape))
        if earlier == 0 and rounded.is_allowed():
            mark_exact(pulled[1:] if wanted[0] else pulled)
        return pulled

    return Recorded(mean, [x for x in (input, weight, bias) if isinstance(x, Recorded)], pull)


def _redo_heavy_tokens(g: PerExampleGrad, block: int, weight: Weight, out: Tensor) -> None:
    """In `out`, the rounded product of `g`, [K, rows, width]. The rows' example changes every `block`."""
    grads = g.grad.reshape(*out.shape[:2], -1)
    sizes = torch.linalg.vector_norm(grads, dim=2).view(grads.shape[0], -1, g.examples, block)
    least = _HEAVY_SHARE**0.5 * torch.linalg.vector_norm(sizes, dim=(1, 3), keepdim=True)
    heavy = (sizes > least).flatten(1).nonzero(as_tuple=True)
    if len(heavy[0]):
        with rounded.allowed(None):
            out[heavy] = weight.times(grads[heavy])


def _convolution(func: Callable, dims: int) -> Callable:
    def each(x: Any) -> tuple[int, ...]:
        return (x,) * dims if isinstance(x, int) else tuple(x) * (dims // len(x))

    def rule(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Recorded:
        x, w = mean_of(input), mean_of(weight)
        if padding == "same":
            spans = [step * (size - 1) for step, size in zip(each(dilation), w.shape[2:], strict=True)]
            if any(span % 2 for span in spans) or set(each(stride)) != {1}:
                return NotImplemented
            padding = [span // 2 for span in spans]
        if x.dim() != dims + 2:
            return NotImplemented
        geometry = each(stride), each(0 if padding == "valid" else padding), each(dilation), groups
        mean = func(x, w, mean_of(bias), *geometry)
        shape, kernel_shape, images, kernel = x.shape, w.shape, saved(x), saved(w)

        def to_input(g: PerExampleGrad) -> Gradient | None:
            if g.rows_per_block(1) is None:
                return None
            grad = _transpose(g.grad.flatten(0, 1), kernel().to(g.grad.dtype), shape[1:], *geometry)
            return replace(g.with_rows(grad.unflatten(0, g.grad.shape[:2]), 1), is_sparse=False)

        def to_weight(g: PerExampleGrad) -> Gradient | None:
            if (block := g.rows_per_block(1)) is None:
                return None
            return Patches(
                g.by_example(g.grad, 1, block), g.by_example(images(), 0, block), kernel_shape, *geometry
            )

        def to_bias(g: PerExampleGrad) -> Gradient | None:
            summed = g.summed_to((kernel_shape[0], *[1] * dims))
            return summed and summed.reshaped(kernel_shape[:1])

        return record(mean, (input, to_input), (weight, to_weight), (bias, to_bias))

    return rule


def _transpose(
    grads: Tensor,
    weights: Tensor,
    image: torch.Size,
    stride: tuple,
    padding: tuple,
    dilation: tuple,
    groups: int,
) -> Tensor:
    """The gradients of a convolution's inputs, each of which has the shape `image`."""
    window, is_strided = weights.shape[2:], set(stride) != {1}
    if is_strided and window.numel() == 1 and not any(padding):
        # Most pixels were not read. Torch takes twice as long to find that their gradients are zero.
        read = torch.Size((image[0], *grads.shape[2:]))
        some = _transpose(grads, weights, read, (1,) * len(stride), padding, dilation, groups)
        grad = some.new_zeros(grads.shape[0], *image)
        strided(grad, stride).copy_(some)
        return grad
    rest = [step * (size - 1) - pad for step, size, pad in zip(dilation, window, padding, strict=True)]
    if groups == 1 and not is_strided and min(rest) >= 0:
        # Without strides, a convolution's transpose is the convolution with its mirrored kernel.
        found = rounded.convolution(grads, weights.transpose(0, 1), 1, rest, dilation, is_mirrored=True)
        if found is not None:
            return found
    # Only its shape is read. `torch.nn.grad` passes an expanded one, which is then filled.
    blank = grads.new_empty(grads.shape[0], *image)
    settings = stride, padding, dilation, False, [0] * len(stride), groups, [True, False, False]
    return torch.ops.aten.convolution_backward(grads, blank, weights, None, *settings)[0]


def embedding(input: Any, weight: Recorded, max_norm: float | None = None, **options: Any) -> Recorded:
    """Autograd gives the row at `padding_idx` no gradient. Its noise does reach the output, so it counts."""
    if max_norm is not None:
        return NotImplemented
    ids, rows = saved(input), len(weight.mean)

    def pull(g: PerExampleGrad) -> Gradient | None:
        if (block := g.rows_per_block(ids().dim())) is None:
            return None
        grads = g.grad.reshape(g.count, -1, g.shape[-1])
        return Lookup(g.by_example(grads, 1, block), g.by_example(ids().flatten().long(), 0, block), rows)

    return record(F.embedding(input, weight.mean, **options), (weight, pull))


def _scaled(operand: Any, factor: Any) -> tuple[Any, Callable[[PerExampleGrad], Gradient | None]]:
    """The pull of an operand that was broadcast and multiplied by `factor`, where None is 1."""
    shape, read = getattr(mean_of(operand), "shape", ()), saved(factor)
    return operand, lambda g: (g if read() is None else g.with_grad(g.grad * read())).summed_to(shape)


def add(input: Any, other: Any, *, alpha: float = 1) -> Recorded:
    mean = torch.add(mean_of(input), mean_of(other), alpha=alpha)
    return record(mean, _scaled(input, None), _scaled(other, None if alpha == 1 else alpha))


def sub(input: Any, other: Any, *, alpha: float = 1) -> Recorded:
    return add(input, other, alpha=-alpha)


def mul(input: Any, other: Any) -> Recorded:
    a, b = mean_of(input), mean_of(other)
    return record(torch.mul(a, b), _scaled(input, b), _scaled(other, a))


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Recorded:
    """With running statistics, it is one product and one sum for each channel."""
    if training or not (isinstance(running_mean, Tensor) and isinstance(running_var, Tensor)):
        return NotImplemented
    x, w = mean_of(input), mean_of(weight)
    mean = F.batch_norm(x, running_mean, running_var, w, mean_of(bias), False, momentum, eps)
    channels, images = (x.shape[1], *[1] * (x.dim() - 2)), saved(x if isinstance(weight, Recorded) else None)
    centre, scale = running_mean.view(channels).clone(), (widened(running_var) + eps).rsqrt().view(channels)

    def to_channels(g: PerExampleGrad) -> Gradient | None:
        summed = g.summed_to(channels)
        return summed and summed.reshaped(channels[:1])

    def to_weight(g: PerExampleGrad) -> Gradient | None:
        return to_channels(g.with_grad(g.grad * (images() - centre).to(scale).mul_(scale)))

    slope = (scale if w is None else scale * w.view(channels)).to(mean.dtype)
    return record(mean, _scaled(input, slope), (weight, to_weight), (bias, to_channels))


RULES: dict[Callable, Callable] = by_spelling(
    {
        "linear": linear,
        "matmul __matmul__": matmul,
        "mm": lambda input, mat2: matmul(input, mat2),
        "add": add,
        "sub subtract": sub,
        "mul multiply": mul,
    }
) | {
    F.embedding: embedding,
    F.batch_norm: batch_norm,
    F.conv1d: _convolution(F.conv1d, 1),
    F.conv2d: _convolution(F.conv2d, 2),
    F.conv3d: _convolution(F.conv3d, 3),
}
