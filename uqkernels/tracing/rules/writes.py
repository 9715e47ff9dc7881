"""Functions that write in place, each with the function that returns what its target would then hold."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.trees import find
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.rules.tables import spellings


def assigned(target: Tensor, index: Any, value: Any) -> Tensor:
    """`target` after `target[index] = value`. Every engine can follow it, as it only moves elements."""
    if any(x.is_floating_point() for x in find(Tensor, [index])):
        raise Refusal("an index, a size or a condition cannot be uncertain.")
    if not isinstance(value, Tensor):
        value = torch.as_tensor(value, dtype=target.dtype, device=target.device)
    slots = torch.full(target.shape, -1, device=target.device)
    slots[index] = torch.arange(value.numel(), device=target.device).view(value.shape)
    if value.numel() == 0:
        return target
    return torch.where(slots >= 0, value.to(target.device, target.dtype).reshape(-1)[slots], target)


def written(base: Tensor, window: Callable[[Tensor], Tensor], value: Tensor) -> Tensor:
    """`base` after `window(base).copy_(value)`."""
    positions = window(torch.arange(base.numel(), device=base.device).view(base.shape))
    return assigned(base.reshape(-1), positions, value).view(base.shape)


def _copied(input: Tensor, other: Any, non_blocking: bool = False) -> Tensor:
    return assigned(input, ..., other)


_METHODS = (
    "add sub mul div true_divide neg pow square sqrt rsqrt reciprocal exp expm1 log log1p abs sin cos erf "
    "relu tanh sigmoid clamp clip clamp_min clamp_max nan_to_num lerp addcmul addcdiv addmm baddbmm cumsum "
    "tril triu masked_fill masked_scatter index_add index_copy index_fill index_put scatter scatter_add "
    "scatter_reduce"
)

# For each function that assigns: one with the same arguments that returns the new value of the target.
ASSIGNMENTS: dict[Callable, Callable] = {
    Tensor.__setitem__: assigned,
    Tensor.copy_: _copied,
    Tensor.fill_: lambda input, value: _copied(input, value),
    Tensor.zero_: lambda input: _copied(input, 0),
}

IN_PLACE: dict[Callable, Callable] = {
    **{func: getattr(Tensor, name) for name in _METHODS.split() for func in spellings(f"{name}_")},
    **{getattr(F, f"{name}_"): getattr(F, name) for name in ("leaky_relu", "hardtanh", "elu")},
    **ASSIGNMENTS,
    Tensor.__iadd__: Tensor.add,
    Tensor.__isub__: Tensor.sub,
    Tensor.__imul__: Tensor.mul,
    Tensor.__itruediv__: Tensor.div,
    Tensor.__ipow__: Tensor.pow,
}
