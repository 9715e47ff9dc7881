"""Attention's backward pass for K outputs, in one CPU kernel that finds the attention weights once for all.

It works in float32 whatever the operands' types, and skips the first and last queries that have no gradient.
"""

import torch

from uqkernels.backends.interface.chains import AttentionVjp
from uqkernels.backends.reference import chains as reference
from uqkernels.backends.selection import kernels
from uqkernels.ops.adaptive import AdaptiveOp
from uqkernels.ops.fused import Outputs, runs_natively


def attention_vjp(a: AttentionVjp) -> Outputs:
    """The gradients of q, k and v, each [K, *shape], in the dtype of the given ones."""
    return tuple(
        grad if x.shape[1] == grad.shape[2] else grad.unflatten(2, (x.shape[1], -1)).sum(3)
        for x, grad in zip(a[1:4], _BACKWARD(a), strict=True)
    )


def _backward(a: AttentionVjp) -> Outputs:
    _check(a)
    if not (a.grads.numel() and a.k.numel() and runs_natively("chains", *a[:5])):
        return reference.attention_vjp(a)
    results = _blanks(a)
    kernels("cpu").attention_vjp(a, results)
    return results


def _check(a: AttentionVjp) -> None:
    """The kernel would otherwise read past the end of a tensor."""
    _, examples, heads, queries, width = a.grads.shape
    _, key_heads, keys, features = a.k.shape
    expected = (
        (examples, heads, queries, features),
        (examples, key_heads, keys, features),
        (examples, key_heads, keys, width),
    )
    if tuple(x.shape for x in a[1:4]) != expected or heads % max(key_heads, 1):
        raise ValueError(f"the operands disagree: q, k and v must have the shapes {expected}")


def _blanks(a: AttentionVjp) -> Outputs:
    """Each has the queries' heads, after its tokens in memory, so that merging the heads copies nothing."""
    g, order = a.grads, (0, 1, 3, 2, 4)
    shapes = ((*g.shape[:3], *x.shape[2:]) for x in (a.q, a.k, a.v))
    return tuple([torch.empty_permuted(shape, order, dtype=g.dtype, device=g.device) for shape in shapes])


_BACKWARD = AdaptiveOp("attention_vjp", AttentionVjp, 3, _backward, _blanks)
