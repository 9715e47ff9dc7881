"""Attention's Jacobian on S tangents, as one kernel. Its reference is products around the softmax's JVP."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from uqkernels._core import checks
from uqkernels._core.graphs import is_in_graph
from uqkernels._core.memory import parts
from uqkernels._core.precision import product_dtype, variance_dtype, without_autocast
from uqkernels._core.sizes import surely
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.tangents import AttentionJvp
from uqkernels.backends.reference.moments.attention import mask_bias, score_scale, with_heads
from uqkernels.ops.fused import Outputs, fused_op
from uqkernels.ops.moments.attention import check_attention
from uqkernels.ops.tangents.jvp import softmax_jvp

# A mask's tangents for a run of queries, [S, ..., queries or 1, keys or 1].
MaskTangents = Callable[[slice], Tensor]


def attention_jvp(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_dot: Tensor | None,
    key_dot: Tensor | None,
    value_dot: Tensor | None,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor]:
    """`F.scaled_dot_product_attention`, and its tangents. The attention weights are found once for all S.

    Each `*_dot` is [S, *shape], or None for zero. A query that may see no key gives zeros. Queries are taken
    a block at a time, so the memory is linear in the length, in the backward pass too.
    """
    operands = {"query": query, "key": key, "value": value}
    for name, x in operands.items():
        checks.floating(name, x)
    check_attention(query, key, value, attn_mask, is_causal, scale, enable_gqa)
    dots = [
        dot if dot is None else checks.tangent(f"{name}_dot", dot, name, x)
        for (name, x), dot in zip(operands.items(), (query_dot, key_dot, value_dot), strict=True)
    ]
    counts = [dot.shape[0] for dot in dots if dot is not None]
    if not counts or any(count != counts[0] for count in counts):
        raise ValueError(f"query_dot, key_dot and value_dot must give one number of tangents, not {counts}")
    return attend(
        [query, key, value], dots, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )


def attend(
    operands: list[Tensor],
    dots: list[Tensor | None],
    mask: Tensor | None,
    mask_dot: MaskTangents | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Tensor, Tensor]:
    """`attention_jvp` of a query, key and value whose tangents are known to fit. The mask may have some."""
    q, k, v = operands
    q_dot, k_dot, v_dot = dots
    a = AttentionJvp(q, k, v, q_dot, k_dot, v_dot, mask, is_causal, scale, enable_gqa)
    # Triton has a program for each tangent, so with none it would leave the value out.
    if mask_dot is not None or any(x is not None and x.shape[0] == 0 for x in dots):
        return _by_products(a, mask_dot)
    y, y_dot = ATTENTION_JVP(*a)
    return y, y_dot


def _batch(a: AttentionJvp) -> tuple[int, ...]:
    return check_attention(a.q, a.k, a.v, a.mask, a.is_causal, a.scale, a.enable_gqa)


def _by_products(a: AttentionJvp, mask_dot: MaskTangents | None = None) -> tuple[Tensor, Tensor]:
    query, operands, dots = a.q, a[:3], a[3:6]
    mask, is_causal, scale, enable_gqa = a[6:]
    batch, dtype = _batch(a), product_dtype(query)
    heads = query.shape[-3] if enable_gqa else None

    def spread(x: Tensor) -> Tensor:
        """[n, *shape] over the whole batch. In a half type, scores would lose what the softmax keeps."""
        x = x.to(variance_dtype(query))[(slice(None), *[None] * (len(batch) + 3 - x.dim()))]
        return x.expand(-1, *batch, -1, -1)

    q, k, v = (spread(with_heads(x[None], heads))[0] for x in operands)
    q_dot, k_dot, v_dot = (dot if dot is None else spread(with_heads(dot, heads)) for dot in dots)
    scale = score_scale(q, scale)
    q, queries, keys = q * scale, q.shape[-2], k.shape[-2]

    # q̇·kᵀ + q·k̇ᵀ is one product, so that the scores' tangents are written once.
    pairs = [(a, b) for a, b in ((q_dot, k * scale), (q, k_dot)) if a is not None and b is not None]
    sides = [torch.cat(torch.broadcast_tensors(*side), -1) for side in zip(*pairs, strict=True)]
    # The values' tangents go side by side, so that the weights are not copied for each.
    columns = None if v_dot is None else v_dot.movedim(0, -2).contiguous()

    def block(rows: slice) -> tuple[Tensor, Tensor]:
        scores, blind = q[..., rows, :] @ k.mT, None
        if is_causal:
            positions = torch.arange(queries, device=q.device)[rows, None]
            scores = scores.masked_fill(positions < torch.arange(keys, device=q.device), -torch.inf)
        elif mask is not None and keys > 0:
            bias, blind = mask_bias(queries_of(mask, rows), q.dtype)
            scores = scores + bias
        scores_dot = sides[0][..., rows, :] @ sides[1].mT if sides else None
        if mask_dot is not None:
            bias_dot = spread(mask_dot(rows)).expand(-1, *scores.shape)
            scores_dot = bias_dot if scores_dot is None else scores_dot.add_(bias_dot)
        y, y_dot = _average(scores, scores_dot, v, columns)
        y, y_dot = (y, y_dot) if blind is None else (y.masked_fill(blind, 0), y_dot.masked_fill(blind, 0))
        return y.to(dtype), y_dot.to(dtype)

    count = next((dot.shape[0] for dot in dots if dot is not None), None)
    count = len(mask_dot(slice(0))) if count is None and mask_dot is not None else count or 1
    # With so few queries, the scores' tangents are as small as the keys', and the products still fast.
    step = 2 * q.shape[-1]
    runs = [slice(None)]
    if isinstance(queries, int) and queries > step and not is_in_graph(q):
        steps = parts(-(-queries // step), step * count * q.shape[:-2].numel() * keys, q.device)
        runs = [slice(run.start * step, run.stop * step) for run in steps]
    with without_autocast(query.device):
        ys, y_dots = zip(*map(block, runs), strict=True)
    return (ys[0], y_dots[0]) if len(ys) == 1 else (torch.cat(ys, -2), torch.cat(y_dots, -2))


def _forward(backend: Backend, a: AttentionJvp) -> Outputs:
    """As in torch, the results are laid out like the queries, so that merging the heads copies nothing."""
    shape = *_batch(a), a.q.shape[-2], a.v.shape[-1]
    count = next((x.shape[0] for x in (a.q_dot, a.k_dot, a.v_dot) if x is not None), 1)

    def blank(*shape: int) -> Tensor:
        order = list(range(len(shape)))
        if a.q.dim() > 2 and surely(a.q.stride(-3) < a.q.stride(-2)):
            order[-3], order[-2] = order[-2], order[-3]
        return torch.empty_permuted(shape, order, dtype=product_dtype(a.q), device=a.q.device)

    y, y_dot = blank(*shape), blank(count, *shape)
    if y.numel() == 0 or a.v.numel() == 0:
        return y.zero_(), y_dot.zero_()
    backend.attention_jvp(a, y, y_dot)
    return y, y_dot


def _backward(backend: Backend, a: AttentionJvp, given: Sequence[Any], needed: list[bool]) -> Outputs:
    grad_y, grad_y_dot = given
    tensors = a[:6]
    if grad_y_dot is None:
        a = a._replace(q_dot=None, k_dot=None, v_dot=None)
    # The kernel gives each example and each head of the queries its own gradients.
    grads = [
        x.new_zeros((*x.shape[: n // 3], *grad_y.shape[:-2], *x.shape[-2:]), dtype=torch.float32)
        if x is not None and needed[n]
        else None
        for n, x in enumerate(tensors)
    ]
    if grad_y.numel() != 0 and a.v.numel() != 0:
        backend.attention_jvp_backward(a, grad_y, grad_y_dot, grads)
    pairs = enumerate(zip(grads, tensors, strict=True))
    return *(grad if grad is None else _summed_to(grad, x, is_tangent=n >= 3) for n, (grad, x) in pairs), None


def _summed_to(grad: Tensor, x: Any, *, is_tangent: bool) -> Tensor:
    """The gradient of x, from those of the examples and the heads that share it."""
    shape = list(x.shape)
    shape[is_tangent:is_tangent] = [1] * (grad.dim() - x.dim())
    if len(shape) > 2 and shape[-3] not in (1, grad.shape[-3]):
        grad = grad.unflatten(-3, (shape[-3], -1)).sum(-3)
    return grad.sum_to_size(shape).view(x.shape).to(x.dtype)


def mapped_first(a: AttentionJvp, dims: Sequence[int | None], size: int) -> AttentionJvp:
    """The operands under `vmap`, with the mapped dimensions `dims` as the first of their batch."""
    rank = max(x.dim() - (dim is not None) for x, dim in zip(a[:3], dims, strict=False))

    def moved(x: Any, dim: int | None, place: int) -> Tensor | None:
        if x is None:
            return None
        x = x.unsqueeze(place) if dim is None else x.movedim(dim, place)
        ones = [1] * (rank + place + 1 - x.dim())
        x = x.reshape(*x.shape[: place + 1], *ones, *x.shape[place + 1 :])
        return x.expand(*x.shape[:place], size, *x.shape[place + 1 :])

    tensors = (moved(a[n], dims[n], place) for n, place in enumerate((0, 0, 0, 1, 1, 1)))
    mask = a.mask if dims[6] is None else moved(a.mask, dims[6], 0)
    return AttentionJvp._make((*tensors, mask, *a[7:]))


def _mapped(info: Any, dims: tuple, backend: str, *arguments: Any) -> tuple[Outputs, tuple]:
    a, dims, size = AttentionJvp(*arguments), dims[1:], info.batch_size
    if any(dims[n] is not None for n in (0, 1, 2, 6)):
        return ATTENTION_JVP.library_op(backend, *mapped_first(a, dims, size)), (0, 1)

    # Only the tangents are mapped, as in `jacfwd`. They become further samples, which share the weights.
    def merged(x: Tensor, dim: int | None) -> Tensor:
        return (x.expand(size, *x.shape) if dim is None else x.movedim(dim, 0)).flatten(0, 1)

    dots = (x if x is None else merged(x, dim) for x, dim in zip(a[3:6], dims[3:6], strict=True))
    y, y_dot = ATTENTION_JVP.library_op(backend, *a[:3], *dots, *a[6:])
    return (y, y_dot.unflatten(0, (size, -1))), (None, 0)


def queries_of(mask: Tensor, rows: slice) -> Tensor:
    """The part of a mask, which may be broadcast, for a run of queries."""
    mask = torch.atleast_2d(mask)
    return mask[..., rows, :] if mask.shape[-2] > 1 else mask


def _average(
    scores: Tensor, scores_dot: Tensor | None, v: Tensor, columns: Tensor | None
) -> tuple[Tensor, Tensor]:
    terms = []
    if scores_dot is None:
        weights = scores.softmax(-1)
    else:
        weights, weights_dot = softmax_jvp(scores, scores_dot)
        terms.append(weights_dot @ v)
    if columns is not None:
        terms.append((weights @ columns.flatten(-2)).unflatten(-1, columns.shape[-2:]).movedim(-2, 0))
    return weights @ v, sum(terms[1:], terms[0])


ATTENTION_JVP = fused_op(
    "attention_jvp",
    "fused_jvp",
    AttentionJvp,
    2,
    _by_products,
    _forward,
    _backward,
    tangents=("q_dot", "k_dot", "v_dot"),
    unfused=("mask",),
    mapped=_mapped,
)
