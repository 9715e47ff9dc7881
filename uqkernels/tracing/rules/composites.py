"""Torch functions written in terms of simpler ones, so that no engine needs a rule for them."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.rules.recurrent import RECURRENT
from uqkernels.tracing.rules.tables import by_spelling, spellings
from uqkernels.tracing.traced import Traced, deferred


def refuse_dropout(p: float) -> None:
    if p > 0:
        raise Refusal(
            "dropout is active, so the result would be one random draw. "
            'Call model.eval() first, or use method="mc".'
        )


def dropout(
    input: Tensor, p: float, training: bool = True, inplace: bool = False, train: bool = True
) -> Tensor:
    refuse_dropout(p if training and train else 0)
    return input


def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    return torch.where(mask, value, input).to(input.dtype)


def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = mat1 @ mat2 if alpha == 1 else alpha * (mat1 @ mat2)
    return product if beta == 0 else torch.add(product, input, alpha=beta)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training or running_mean is None or running_var is None:
        raise Refusal("batch statistics couple the examples. Use running statistics, with model.eval().")
    channels = (-1,) + (1,) * (input.dim() - 2)
    scale = (running_var + eps).rsqrt()
    out = (input - running_mean.view(channels)) * (scale if weight is None else scale * weight).view(channels)
    return (out if bias is None else out + bias.view(channels)).to(input.dtype)


def _sparse_product(input: Tensor, other: Tensor) -> Tensor:
    """A sparse matrix, such as a graph's, on either side."""
    if isinstance(input, Traced):
        return _sparse_product(other.t(), input.reshape(-1, len(other)).T).T.reshape(*input.shape[:-1], -1)
    if input.dim() != 2:
        return input.to_dense() @ other
    columns = other[:, None] if other.dim() == 1 else other.movedim(-2, 0)
    product = torch.sparse.mm(input, columns.flatten(1)).unflatten(1, columns.shape[1:])
    return product[:, 0] if other.dim() == 1 else product.movedim(0, -2)


def _sparse_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Makes the sparse operand dense, as the factors of a weight's gradient must be."""
    input, weight = (x if isinstance(x, Traced) else x.to_dense() for x in (input, weight))
    return F.linear(input, weight, bias)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """g·v/‖v‖, with a norm for each index along `dim`, or with -1 a single one."""
    squares = v.square()
    others = [d for d in range(v.dim()) if dim == -1 or d != dim % v.dim()]
    return v * (g * (squares.sum(others, keepdim=True) if others else squares).rsqrt())


def norm_then_affine(
    func: Callable,
    input: Tensor,
    over: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`F.layer_norm`, `F.rms_norm` or `F.group_norm`, with its weight and its bias as separate steps."""
    out = normalized = func(input, over, **options)
    for step, x in ((torch.mul, weight), (torch.add, bias)):
        if x is not None:
            out = step(out, x.view(-1, *[1] * (input.dim() - 2)) if func is F.group_norm else x)
    return out.to(normalized.dtype)


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Any,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    *,
    training: bool,
    key_padding_mask: Tensor | None,
    need_weights: bool,
    attn_mask: Tensor | None,
    use_separate_proj_weight: bool,
    q_proj_weight: Any,
    k_proj_weight: Any,
    v_proj_weight: Any,
    static_k: Tensor | None,
    static_v: Tensor | None,
    average_attn_weights: bool,
    is_causal: bool,
    may_drop: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The whole of `nn.MultiheadAttention`, which arrives as one call on [T, E] or [T, N, E] tensors."""
    dropout_p = dropout_p if training else 0.0
    if not may_drop:
        refuse_dropout(dropout_p)
    if static_k is not None or static_v is not None:
        raise Refusal("there is no rule for static_k or static_v.")
    if is_causal and attn_mask is None:
        raise ValueError("is_causal is a hint about attn_mask, which is missing")

    if query is key and key is value and not use_separate_proj_weight:
        projected = F.linear(query, in_proj_weight, in_proj_bias).chunk(3, -1)
    else:
        separate = (q_proj_weight, k_proj_weight, v_proj_weight)
        matrices = separate if use_separate_proj_weight else in_proj_weight.chunk(3)
        biases = (None,) * 3 if in_proj_bias is None else in_proj_bias.chunk(3)
        projected = tuple(map(F.linear, (query, key, value), matrices, biases))
    # Keys and values that every query may see, after those of the sequence.
    extra = [] if bias_k is None or bias_v is None else [(bias_k.flatten(), bias_v.flatten())]
    if add_zero_attn:
        zeros = projected[1].new_zeros(embed_dim_to_check)
        extra.append((zeros, zeros))
    for pair in extra:
        longer = (torch.cat([x, y.expand(1, *x.shape[1:])]) for x, y in zip(projected[1:], pair, strict=True))
        projected = projected[0], *longer
    q, k, v = (x.unflatten(-1, (num_heads, -1)).movedim(0, -2) for x in projected)

    mask = None
    if attn_mask is not None:
        mask = _additive(attn_mask, q.dtype)
        mask = mask.unflatten(0, q.shape[:-2]) if mask.dim() == 3 else mask
    if key_padding_mask is not None:
        padding = _additive(key_padding_mask, q.dtype)[..., None, None, :]
        mask = padding if mask is None else mask + padding
    if extra and mask is not None:
        mask = F.pad(mask, (0, len(extra)))

    weights: Tensor | None = None
    if need_weights and dropout_p > 0:  # The layer returns the weights that dropout has left.
        weights = F.dropout(_attention_weights(q, k, mask, False), dropout_p)
        out = F.linear((weights @ v).movedim(-2, 0).flatten(-2), out_proj_weight, out_proj_bias)
        return out, weights.mean(-3) if average_attn_weights else weights
    if need_weights and any(isinstance(x, Traced) for x in (q, k, mask)):
        # The layer returns its attention weights by default. They are large and rarely read, so they wait.
        shape = *q.shape[: -3 if average_attn_weights else -2], q.shape[-2], k.shape[-2]
        like = q.new_empty(()).expand(shape)
        weights = deferred(like, _attention_weights, q, k, mask, average_attn_weights)
    elif need_weights:
        weights = _attention_weights(q, k, mask, average_attn_weights)
    heads = F.scaled_dot_product_attention(q, k, v, mask, dropout_p)
    return F.linear(heads.movedim(-2, 0).flatten(-2), out_proj_weight, out_proj_bias), weights


def _attention_weights(q: Tensor, k: Tensor, mask: Tensor | None, is_averaged: bool) -> Tensor:
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    weights = (scores if mask is None else scores + mask).softmax(-1)
    return weights.mean(-3) if is_averaged else weights


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """In `nn.MultiheadAttention`, True hides a key."""
    return (torch.where(mask, -torch.inf, 0.0) if mask.dtype == torch.bool else mask).to(dtype)


# These draw noise in training mode, so they are checked on certain tensors too.
RANDOM = frozenset(spellings("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"))

COMPOSITES: dict[Callable, Callable] = {
    **dict.fromkeys(RANDOM, dropout),
    **dict.fromkeys(spellings("masked_fill"), masked_fill),
    **dict.fromkeys(spellings("addmm"), addmm),
    F.batch_norm: batch_norm,
    F.multi_head_attention_forward: multi_head_attention,
}

# These rewrites use one value twice, so they serve only the engines that keep correlations.
CORRELATED = RECURRENT | {torch_internals.WEIGHT_NORM: weight_norm}

# For calls with a certain operand that is sparse.
SPARSE = by_spelling({"matmul __matmul__ mm spmm": _sparse_product, "linear": _sparse_linear})
