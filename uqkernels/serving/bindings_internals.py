"""The cheapest way to call an op from Python. Torch's own functions parse arguments faster than ops do."""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

# Beside the pointwise ops, these take the same arguments as the function or the method of their name.
_NAMES = {"mm", "bmm", "addmm", "baddbmm", "addmm_", "baddbmm_", "sum", "amax", "amin", "argmax", "logsumexp"}
_NAMES |= {"cat", "stack", "gather", "index_select", "scatter", "scatter_", "scatter_add_", "embedding"}
_NAMES |= {"native_layer_norm", "_softmax", "_log_softmax", "diag_embed", "constant_pad_nd", "convolution"}
_NAMES |= {"new_empty", "new_zeros", "new_ones", "new_full", "copy_", "zero_", "fill_", "masked_fill_"}
# With `alpha` by position, the function would take these for its old form, add(input, alpha, other).
_WITH_OLD_FORM = {aten.add.Scalar, aten.add_.Scalar, aten.sub.Scalar, aten.sub_.Scalar}
_HOMES = torch._C._VariableFunctions, torch._C._nn, torch._C.TensorBase


def fastest(op: Any, args: tuple, kwargs: dict[str, Any]) -> Callable:
    """A function that does what `op` does, for arguments of the same types as these."""
    is_known = op.namespace == "aten" and (op._opname in _NAMES or torch.Tag.pointwise in op.tags)
    # Generated overloads have no function, and few functions take a number in the place of their tensor.
    if not is_known or torch.Tag.generated in op.tags or not isinstance(args[0], (Tensor, list, tuple)):
        return op._op
    if op in _WITH_OLD_FORM and len(args) > 2:
        return op._op
    for home in _HOMES:
        function = getattr(home, op._opname, None)
        if isinstance(function, (types.BuiltinFunctionType, types.MethodDescriptorType)):
            return function
    return op._op
