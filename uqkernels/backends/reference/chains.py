"""A backward chain in plain PyTorch. `ChainStep` says what each kind of step computes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels.backends.interface.chains import ONE_ROW, TRANSPOSED, AttentionVjp, Axis, ChainStep
from uqkernels.backends.reference.moments.activations import ACTIVATIONS


def chain_covariance(
    steps: Sequence[ChainStep], tensors: Sequence[Tensor], count: int, examples: int
) -> tuple[Tensor, ...]:
    """The covariance, [B, K, K], and each stored value, [K, B, size]."""
    values: list[Tensor] = []
    stored, covariance = [], tensors[0].new_zeros(examples, count, count)
    for step in steps:
        operands: list[Any] = [None if i < 0 else tensors[i].to(covariance.dtype) for i in step.tensors]
        if step.kind == "load":
            values.append(operands[0].reshape(count, examples, *step.sizes))
        elif step.kind == "store":
            stored.append(values[step.reads[0]].clone())
        else:
            results = _STEPS[step.kind](step, *(values[i] for i in step.reads), *operands)
            if step.kind in _WITH_VARIANCES:
                *results, grads = results
                if (var := operands[-1]) is not None:
                    rows = grads.flatten(2).transpose(0, 1)
                    covariance = covariance + (rows * var.flatten()) @ rows.mT
            values += [x.flatten(2) for x in results if x is not None]
    return covariance, *stored


def _move(step: ChainStep, g: Tensor) -> list[Tensor]:
    _, new_size, start, *window = step.sizes
    places = torch.cartesian_prod(*(torch.arange(n, device=g.device) for n in window[:4]))
    read, written = ((places * places.new_tensor(x)).sum(1) for x in (window[4:8], window[8:]))
    return [g.new_zeros(*g.shape[:2], new_size).index_copy(2, start + written, step.number * g[..., read])]


def _factors(step: ChainStep, x: Tensor) -> Tensor:
    """[B or 1, rows·columns]."""
    rows, columns, layout = step.sizes
    if layout == ONE_ROW:
        return x.reshape(1, columns).repeat(1, rows)
    return (x.reshape(-1, columns, rows).mT if layout == TRANSPOSED else x).reshape(-1, rows * columns)


def _activation(step: ChainStep, g: Tensor, x: Tensor) -> list[Tensor]:
    formulas = ACTIVATIONS[step.kind]
    _, slopes = formulas.point(_factors(step, x), *[step.number] * formulas.has_parameter)
    return [g * slopes]


def _gain(step: ChainStep, g: Tensor, x: Tensor | None, var: Tensor) -> list[Tensor]:
    return [(g if x is None else g * _factors(step, x)).unflatten(2, step.sizes[:2]).sum(2)]


def _norm(step: ChainStep, g: Tensor, x: Tensor, weight: Tensor | None) -> list[Tensor]:
    rows, columns, is_centered = step.sizes
    x, h = x.reshape(-1, rows, columns), g.unflatten(2, (rows, columns))
    h = h if weight is None else h * weight.flatten()
    if is_centered:
        x, h = x - x.mean(-1, keepdim=True), h - h.mean(-1, keepdim=True)
    scale = (x.square().mean(-1, keepdim=True) + step.number).rsqrt()
    n = x * scale
    return [(h - n * (h * n).mean(-1, keepdim=True)) * scale]


def _linear(step: ChainStep, g: Tensor, weight: Any, x: Any, var: Tensor | None) -> list[Tensor | None]:
    tokens, outputs, inputs = step.sizes
    g = g.unflatten(2, (tokens, outputs))
    return [
        None if weight is None else g @ weight.reshape(outputs, inputs),
        None if var is None else g.mT @ x.reshape(-1, tokens, inputs),
    ]


def _convolution(step: ChainStep, g: Tensor, weight: Any, x: Any, var: Tensor | None) -> list[Tensor | None]:
    outputs, inputs, has_channels_last, *axes = step.sizes
    pixels, _, window, stride, padding, dilation = zip(Axis(*axes[:6]), Axis(*axes[6:]), strict=True)
    geometry = window, dilation, padding, stride
    g = g.unflatten(2, (-1, outputs))
    to_input = to_weight = None
    if weight is not None:
        patches = g.flatten(0, 1) @ weight.reshape(outputs, -1, inputs).mT.flatten(1)
        to_input = F.fold(patches.mT, pixels, *geometry).movedim(1, -1).unflatten(0, g.shape[:2])
    if var is not None:
        x = (
            x.reshape(-1, *pixels, inputs).movedim(-1, 1)
            if has_channels_last
            else x.reshape(-1, inputs, *pixels)
        )
        to_weight = (g.mT @ F.unfold(x, *geometry).mT).unflatten(3, (inputs, -1)).mT
    return [to_input, to_weight]


def _attention(step: ChainStep, g: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Any) -> Sequence[Tensor]:
    heads, queries, _, _, width, is_causal = step.sizes
    g = g.unflatten(2, (heads, queries, width))
    return attention_vjp(AttentionVjp(g, q, k, v, bias, bool(is_causal), step.number))


def attention_vjp(a: AttentionVjp) -> tuple[Tensor, ...]:
    """The gradients of q, k and v, each with the queries' heads."""
    g = widened(a.grads)
    q, k, v = (x.to(g.dtype).repeat_interleave(g.shape[2] // max(x.shape[1], 1), 1) for x in (a.q, a.k, a.v))
    scores = q @ k.mT * a.scale
    scores = scores if a.bias is None else scores + a.bias.to(g.dtype)
    if a.is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    is_blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)
    to_weights = g @ v.mT
    to_scores = weights * (to_weights - (weights * to_weights).sum(-1, keepdim=True)) * a.scale
    return tuple(x.to(a.grads.dtype) for x in (to_scores @ k, to_scores.mT @ q, weights.mT @ g))


# Each gives the values that its step makes. Those with variances then give G.
_STEPS: dict[str, Any] = {
    "sum": lambda step, a, b: [a + b],
    "move": _move,
    "transpose": lambda step, g: [g.unflatten(2, step.sizes).mT],
    "scale": lambda step, g, x: [g * _factors(step, x)],
    "mask": lambda step, g, y: [g.masked_fill(_factors(step, y) <= 0, 0)],
    **dict.fromkeys(ACTIVATIONS, _activation),
    "gain": _gain,
    "norm": _norm,
    "linear": _linear,
    "convolution": _convolution,
    "attention": _attention,
}
_WITH_VARIANCES = "gain", "linear", "convolution"
