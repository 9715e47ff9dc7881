"""The state of autograd that torch keeps private. Tests pin what each function reads."""

from collections.abc import Callable

import torch
from torch.autograd import forward_ad

from uqkernels._core.torch_internals import transform_active


def in_forward_mode() -> bool:
    """Inside `torch.func.jvp` or a `dual_level`, whatever other transforms lie around or within."""
    return forward_ad._current_level >= 0 and transform_active()


def in_function_forward() -> bool:
    """Inside the `forward` of an `autograd.Function`. Unlike `no_grad`, that also turns forward mode off."""
    return not torch._C._is_fwd_grad_enabled()


def saved_tensor_hooks() -> tuple[Callable, Callable] | None:
    """The innermost pair that packs and unpacks what autograd saves, as that of a checkpoint does."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)
