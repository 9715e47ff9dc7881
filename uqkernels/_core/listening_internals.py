"""The private torch calls by which ops on real tensors are recorded and replayed. A test pins each."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn.modules import module
from torch.utils._python_dispatch import TorchDispatchMode

_GLOBAL_HOOKS = module._global_forward_hooks, module._global_forward_pre_hooks


class Listener(TorchDispatchMode):
    """A dispatch mode under which tensors have their real values. `hear` runs each op."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first op would import the compiler and Triton.

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self.hear(func, args, kwargs or {})

    def hear(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


def is_only_listened_to() -> bool:
    """Whether a `Listener` is the one dispatch mode."""
    count = torch._C._len_torch_dispatch_stack()
    return count == 1 and isinstance(torch._C._get_dispatch_stack_at(0), Listener)


def is_op(x: Any) -> bool:
    """Whether it is one of `torch.ops`, with or without its overload."""
    return isinstance(x, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def written_by(op: Any, args: tuple, kwargs: dict[str, Any]) -> list[Any]:
    """Those arguments that the op writes to."""
    schema = op._schema.arguments
    given = dict(zip((x.name for x in schema), args, strict=False)) | kwargs
    return [given.get(x.name) for x in schema if x.alias_info is not None and x.alias_info.is_write]


def bare_ops() -> AbstractContextManager[None]:
    """A context in which ops skip autograd, and its tracking of views and writes."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def settings() -> tuple:
    """Those of torch's that decide which ops a function calls, or how their results are laid out."""
    flags = torch._C
    return (
        flags.is_grad_enabled(),
        flags.is_inference_mode_enabled(),
        flags.is_autocast_enabled("cpu") and flags.get_autocast_dtype("cpu"),
        flags.get_default_dtype(),
        torch.get_num_threads(),
        flags._get_mkldnn_enabled(),
        flags._get_nnpack_enabled(),
        flags._get_flash_sdp_enabled(),
        flags._get_math_sdp_enabled(),
        flags._get_deterministic_algorithms(),
        *_GLOBAL_HOOKS[0],
        *_GLOBAL_HOOKS[1],
    )
