"""Rules for sums and products. A weight gets the factors of its gradient, and never the gradient itself."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.graphs import is_in_graph
from uqkernels._core.precision import widened
from uqkernels._core.sizes import numel, surely
from uqkernels.engines.adjoint.amplification import RoundedSweep
from uqkernels.engines.adjoint.chains import links
from uqkernels.engines.adjoint.gradients import Gradient, Lookup, Outer, Patches, PerExampleGrad, strided
from uqkernels.engines.adjoint.graph import Pull, Recorded, record, saved
from uqkernels.ops.backward import backward_convolution, backward_product
from uqkernels.ops.rounded import is_wide
from uqkernels.ops.zero_rows import live_rows, trimmed
from uqkernels.tracing.rules.tables import by_spelling
from uqkernels.tracing.trace import mean_of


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
    wants_input, wants_weight, wants_bias = wanted
    matrix = saved(mean_of(weight))
    inputs = saved(mean_of(input) if wants_weight else None)
    shape, leading = mean_of(input).shape, mean.dim() - 1
    bias_shape = bias.mean.shape if wants_bias else ()

    def pull(g: PerExampleGrad, rounded: RoundedSweep | None = None) -> list[Gradient | None]:
        block = g.rows_per_block(leading)
        if block is None:
            return [None] * sum(wanted)
        count, rows = g.count, numel(shape[:-1])
        grads = g.grad.reshape(count, rows, -1)
        has_tokens = not surely(rows == g.examples)
        # In a graph, a narrow weight gets torch's plain product, and the next layer looks for the zeros.
        looks = g.is_sparse and has_tokens and not (is_in_graph(grads) and not is_wide(matrix().shape))
        is_live = live_rows(grads) if looks else None

        own: list[Gradient | None] = []
        if wants_weight:
            own_grads = g.by_example(grads, 1, block)
            tokens = g.by_example(inputs().reshape(rows, shape[-1]), 0, block)
            spans = None
            if is_live is not None:
                own_grads, tokens, spans = trimmed(own_grads, tokens, g.by_example(is_live, 0, block))
            own.append(Outer(own_grads, tokens, transposed, spans))
        if wants_bias:
            own.append(g.summed_to(bias_shape))
        if not wants_input:
            return own

        # A lone token holds all of its example's gradient, so it has no others to average its errors with.
        rounding = rounded.rounding if rounded and has_tokens else None
        back = matrix().T if transposed else matrix()
        grad, is_rounded = backward_product(grads, back, is_live, (g.examples, block), rounding)
        if rounded and is_wide(back.shape):
            rounded.passed(is_rounded, own)
        to_input = g.with_rows(grad.view(count, *shape), leading)
        if looks and is_live is None:
            to_input = replace(to_input, is_sparse=False)
        return [to_input, *own]

    return _product(mean, (input, weight, bias), pull).linked(
        links.DenseLink(inputs, matrix, wanted, transposed)
    )


def _product(mean: Tensor, operands: Sequence[Any], pull: Pull) -> Recorded:
    result = Recorded(mean, [x for x in operands if isinstance(x, Recorded)], pull)
    result.node.may_round = True
    return result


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
        geometry: tuple = each(stride), each(0 if padding == "valid" else padding), each(dilation), groups
        mean = func(x, w, mean_of(bias), *geometry)
        shape, kernel_shape, images, kernel = x.shape, w.shape, saved(x), saved(w)

        wanted = [isinstance(operand, Recorded) for operand in (input, weight, bias)]

        def pull(g: PerExampleGrad, rounded: RoundedSweep | None = None) -> list[Gradient | None]:
            block = g.rows_per_block(1)
            pulled: list[Gradient | None] = [None] * 3
            if wanted[0] and block is not None:
                grad = _transpose(
                    g.grad.flatten(0, 1), kernel().to(g.grad.dtype), shape[1:], geometry, rounded
                )
                pulled[0] = replace(g.with_rows(grad.unflatten(0, g.grad.shape[:2]), 1), is_sparse=False)
            if wanted[1] and block is not None:
                factors = g.by_example(g.grad, 1, block), g.by_example(images(), 0, block)
                pulled[1] = Patches(*factors, kernel_shape, *geometry)
            if wanted[2] and (summed := g.summed_to((kernel_shape[0], *[1] * dims))):
                pulled[2] = summed.reshaped(kernel_shape[:1])
            return list(itertools.compress(pulled, wanted))

        link = (
            links.ConvolutionLink(images, kernel, wanted, geometry[:3]) if dims < 3 and groups == 1 else None
        )
        return _product(mean, (input, weight, bias), pull).linked(link)

    return rule


def _transpose(
    grads: Tensor, weights: Tensor, image: Sequence[int], geometry: tuple, rounded: RoundedSweep | None
) -> Tensor:
    """The gradients of a convolution's inputs, each of which has the shape `image`."""
    stride, padding, dilation, groups = geometry
    is_strided = set(stride) != {1}
    if is_strided and numel(weights.shape[2:]) == 1 and not any(padding):
        # Most pixels were not read. Torch takes twice as long to find that their gradients are zero.
        without_strides = (1,) * len(stride), padding, dilation, groups
        of_read = _transpose(grads, weights, (image[0], *grads.shape[2:]), without_strides, rounded)
        grad = of_read.new_zeros(grads.shape[0], *image)
        strided(grad, stride).copy_(of_read)
        return grad
    if rounded and groups == 1 and not is_strided:
        found = backward_convolution(grads, weights, padding, dilation, rounded.rounding)
        if found is not None:
            grad, is_rounded = found
            rounded.passed(is_rounded)
            return grad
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


def _weighted(mean: Tensor, *terms: tuple[Any, Any]) -> Recorded:
    """The value of a sum or a product, from each operand and its factor."""
    factors = [saved(factor) for operand, factor in terms if isinstance(operand, Recorded)]
    return record(mean, *itertools.starmap(_scaled, terms)).linked(links.WeightedLink(factors))


def add(input: Any, other: Any, *, alpha: float = 1) -> Recorded:
    mean = torch.add(mean_of(input), mean_of(other), alpha=alpha)
    return _weighted(mean, (input, None), (other, None if alpha == 1 else alpha))


def sub(input: Any, other: Any, *, alpha: float = 1) -> Recorded:
    return add(input, other, alpha=-alpha)


def mul(input: Any, other: Any) -> Recorded:
    a, b = mean_of(input), mean_of(other)
    return _weighted(torch.mul(a, b), (input, b), (other, a))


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
    if not (x.is_cpu or is_in_graph(x) or isinstance(weight, Recorded) or isinstance(bias, Recorded)):
        # The slope would take five launches. With running statistics, torch's backward reads no input.
        reads = [saved(each) for each in (w, running_mean, running_var)]

        def to_input(g: PerExampleGrad) -> PerExampleGrad:
            grad, unsaved = g.grad.flatten(0, 1), running_mean.new_empty(0)
            operands = grad, grad, *(read() for read in reads), unsaved, unsaved
            grad = torch.ops.aten.native_batch_norm_backward(*operands, False, eps, [True, False, False])[0]
            return g.with_grad(grad.unflatten(0, g.grad.shape[:2]))

        return record(mean, (input, to_input))
    centre = running_mean.view(channels).clone() if isinstance(weight, Recorded) else None
    scale = (widened(running_var) + eps).rsqrt().view(channels)

    def normalized() -> Tensor:
        return (images() - centre).to(scale).mul_(scale)

    def to_channels(g: PerExampleGrad) -> Gradient | None:
        summed = g.summed_to(channels)
        return summed and summed.reshaped(channels[:1])

    def to_weight(g: PerExampleGrad) -> Gradient | None:
        return to_channels(g.with_grad(g.grad * normalized()))

    slope = (scale if w is None else scale * w.view(channels)).to(mean.dtype)
    link = links.BatchNormLink(slope, normalized, [isinstance(x, Recorded) for x in (input, weight, bias)])
    return record(mean, _scaled(input, slope), (weight, to_weight), (bias, to_channels)).linked(link)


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
