"""A layer's moments by torch's own products, whose factors μ², v, W² + S and S come from one op."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from uqkernels._core.precision import HALF_DTYPES, product_dtype
from uqkernels._core.torch_internals import constant_when_compiled
from uqkernels.backends.buffers import laid_out
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.moments import VarianceFactors
from uqkernels.backends.reference.moments import linear as reference
from uqkernels.backends.selection import active_backend
from uqkernels.moments import Moments
from uqkernels.ops.fused import Outputs, fused_op


def layer_moments(
    mean: Tensor,
    var: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    weight_var: Tensor | None,
    bias_var: Tensor | None,
    convolve: reference.Convolve | None = None,
) -> Moments:
    """The arithmetic of a linear layer or a convolution, without argument checks."""
    tensors = mean, var, weight, bias, weight_var, bias_var
    if (
        any(x is not None and x.dtype == torch.float64 for x in tensors)
        or active_backend(mean) == "reference"
    ):
        return reference.layer_moments(*tensors, convolve)
    # bfloat16 has float32's range, and a sum of positive terms is as exact as they are.
    is_rounded = product_dtype(mean) in HALF_DTYPES and has_bfloat16_products(mean.device)
    dtype = torch.bfloat16 if is_rounded else torch.float32
    return reference.layer_moments(*tensors, convolve, _factors, dtype)


@constant_when_compiled
def has_bfloat16_products(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Elsewhere that is slower than float32."""
    return _has_bfloat16_products(device)


@functools.cache
def _has_bfloat16_products(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= (9 if torch.version.hip else 8)
    # A torch that cannot tell keeps float32.
    features: dict[str, bool] = getattr(torch.cpu, "get_capabilities", dict)()
    has_instructions = any(features.get(name) for name in ("avx512_bf16", "amx_bf16"))
    return has_instructions and torch.backends.mkldnn.is_available()


def _factors(a: VarianceFactors) -> Outputs:
    return _OP(*a)


def _sides(a: VarianceFactors) -> list[tuple[Tensor, Tensor | None, bool, bool]]:
    """For the input and the weight: the moments, whether the square is needed, and whether it adds `var`."""
    return [
        (a.mean, a.var, a.weight_var is not None, False),
        (a.weight, a.weight_var, a.var is not None, True),
    ]


def _forward(backend: Backend, a: VarianceFactors) -> Outputs:
    factors: list[Tensor | None] = []
    for mean, var, has_square, adds_var in _sides(a):
        # The factors keep the mean's layout, such as channels-last.
        square = torch.empty_like(mean, dtype=a.dtype) if has_square else None
        checked = None if var is None else torch.empty_like(mean, dtype=a.dtype)
        like = square if checked is None else checked
        assert like is not None
        var = var if var is None else laid_out(var, like)
        backend.factors_forward(laid_out(mean, like), var, adds_var, (square, checked))
        factors += square, checked
    return tuple(a.mean.new_empty(0, dtype=a.dtype) if x is None else x for x in factors)


def _backward(backend: Backend, a: VarianceFactors, given: Sequence[Tensor], needed: list[bool]) -> Outputs:
    grads: list[Tensor | None] = []
    for place, (mean, var, has_square, adds_var) in zip((0, 2), _sides(a), strict=True):
        grad_mean = torch.empty_like(mean) if needed[place] else None
        grad_var = torch.empty_like(mean, dtype=var.dtype) if var is not None and needed[place + 1] else None
        grads += grad_mean, grad_var
        like = grad_mean if grad_var is None else grad_var
        if like is not None:
            by_square = laid_out(given[place], like) if has_square else None
            by_var = None if grad_var is None else laid_out(given[place + 1], like)
            backend.factors_backward(
                laid_out(mean, like), adds_var, (by_square, by_var), (grad_mean, grad_var)
            )
    return tuple(grads)


_OP = fused_op(
    "variance_factors", "factors", VarianceFactors, 4, reference.variance_factors, _forward, _backward
)
