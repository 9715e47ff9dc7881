"""`F.scaled_dot_product_attention` with a forward mode.

In forward mode a call becomes a library op, which `torch.func` hands to each of its transforms in turn, from
the innermost out. `vmap` adds a leading dimension. The level that has tangents calls `attention_jvp` on them.
If none has any, the call ends in torch's own attention.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

from uqkernels._core import checks, torch_internals
from uqkernels._core.precision import product_dtype
from uqkernels.backends.interface.tangents import AttentionJvp
from uqkernels.backends.reference.jvp import written_out_attention
from uqkernels.backends.selection import requested
from uqkernels.ops.fused import define, needs_grad
from uqkernels.ops.moments.attention import check_attention
from uqkernels.ops.tangents.attention_jvp import ATTENTION_JVP, mapped_first
from uqkernels.ops.tangents.autograd_internals import in_forward_mode


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`F.scaled_dot_product_attention`, fused under `torch.func.jvp` and forward-mode AD.

    There the value and its tangent come from one kernel, both have a fused backward, and the memory is linear
    in the length. Dropout, or a mask that has a tangent or needs a gradient, takes quadratic memory.
    Outside forward mode, this is torch's own function.

    The kernels also run under `vmap`, `jacfwd` and `torch.compile`. A JVP of a JVP, `torch.func.grad` inside
    or around one, and a second backward pass run in plain PyTorch, with quadratic memory.
    """
    if not in_forward_mode():
        return _TORCH_ATTENTION(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    for name, x in (("query", query), ("key", key), ("value", value)):
        checks.floating(name, x)
    check_attention(query, key, value, attn_mask, is_causal, scale, enable_gqa)
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p}")
    q, k, v = (x.to(product_dtype(query)) for x in (query, key, value))
    if dropout_p > 0:
        return written_out_attention(
            q, k, v, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    return _OP(requested(), q, k, v, attn_mask, is_causal, scale, enable_gqa)[0]


def _by_torch(backend: str, *arguments: Any) -> list[Tensor]:
    return _by(_TORCH_ATTENTION, arguments)


def _by(attention: Callable[..., Tensor], arguments: tuple) -> list[Tensor]:
    *tensors, is_causal, scale, enable_gqa = arguments
    return [attention(*tensors, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)]


def _at_autograd(backend: str, *arguments: Any) -> list[Tensor]:
    """One level of differentiation: a transform of `torch.func`, or at last torch's ordinary autograd."""
    *tensors, is_causal, scale, enable_gqa = arguments
    # Torch has one level of duals. It is named, as a compiled graph enters it without telling `forward_ad`.
    unpacked = ((x, None) if x is None else forward_ad.unpack_dual(x, level=0) for x in tensors)
    (q, q_dot), (k, k_dot), (v, v_dot), (mask, mask_dot) = unpacked
    dots = [x if x is None else x[None] for x in (q_dot, k_dot, v_dot)]
    if mask_dot is None and any(x is not None for x in dots):
        y, y_dot = ATTENTION_JVP.library_op(backend, q, k, v, *dots, mask, is_causal, scale, enable_gqa)
        return [forward_ad.make_dual(y, y_dot.squeeze(0), level=0)]
    if mask_dot is None and torch_internals.transform_level() is None:
        return _by_torch(backend, *arguments)
    if mask_dot is not None or needs_grad(tensors):
        # With a gradient inside a JVP, as for a Hessian, the backward pass needs a forward mode too.
        return _by(written_out_attention, arguments)
    with torch_internals.below_autograd():
        return list(_OP(backend, *arguments))


def _mapped(info: Any, dims: tuple, backend: str, *arguments: Any) -> tuple[Any, list[int]]:
    a = AttentionJvp._make((*arguments[:3], None, None, None, *arguments[3:]))
    a = mapped_first(a, (*dims[1:4], None, None, None, dims[4]), info.batch_size)
    return _OP(backend, *a[:3], *a[6:]), [0]


# Bound now, as a program may replace torch's function with this module's.
_TORCH_ATTENTION = F.scaled_dot_product_attention
_FIELDS = (
    "Tensor q",
    "Tensor k",
    "Tensor v",
    "Tensor? mask",
    "bool is_causal",
    "float? scale",
    "bool enable_gqa",
)
_ROUTES = {"CompositeExplicitAutograd": _by_torch, "Autograd": _at_autograd}
_OP = define("scaled_dot_product_attention", _FIELDS, ["Tensor"], _ROUTES, _by_torch)
torch.library.register_vmap("uqkernels::scaled_dot_product_attention", _mapped)
