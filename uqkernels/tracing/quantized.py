"""Quantized linear layers: torch's dynamic ones, torchao's, and those of bitsandbytes.

Each appears as `F.linear` with a quantized weight, as torchao's do by themselves. The mean is the layer's own
output. Uncertainty passes as through the dequantized matrix, which an engine makes for one product at a time.
Classes are listed by name, so that their packages need not be imported.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels._core import torch_internals
from uqkernels._core.precision import without_autocast
from uqkernels.tracing.errors import describe
from uqkernels.tracing.names import canonical_modules, class_name

_BITSANDBYTES = "bitsandbytes.nn.modules."
_TORCH_DYNAMIC = "torch.ao.nn.quantized.dynamic.modules.linear.Linear"
_TORCHAO_TENSOR = "torchao.utils.TorchAOBaseTensor"


class QuantizedWeight(Tensor):
    """Stands for the weight of a quantized `layer`. It has no storage: `F.linear` runs the layer itself."""

    layer: Any

    def __new__(cls, layer: Any, device: torch.device) -> "QuantizedWeight":
        with torch_internals.unobserved():
            like = torch.empty((), dtype=torch.float32, device=device)
            like = like.expand(layer.out_features, layer.in_features)
            self = torch_internals.without_storage(cls, like)
        self.layer = layer
        return self

    def _linear(self, input: Tensor, bias: Tensor | None) -> Tensor:
        parameters = torch_internals.own_parameters(self.layer)
        if bias is None:
            return type(self.layer).forward(self.layer, input)
        # The layer belongs to a replica, whose own bias may be uncertain.
        own, parameters["bias"] = parameters["bias"], bias.detach()
        try:
            return type(self.layer).forward(self.layer, input)
        finally:
            parameters["bias"] = own

    @classmethod
    def __torch_function__(cls, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            input, weight, bias = args
            return weight._linear(input, bias)
        with torch_internals.unobserved():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise TypeError(f"{func} cannot read the weight of a quantized layer")


def forward(self: nn.Module, x: Tensor) -> Tensor:
    """What a replica runs in place of a quantized layer's `forward`."""
    return F.linear(x, QuantizedWeight(self, x.device), torch_internals.own_parameters(self).get("bias"))


def is_quantized(x: Any) -> bool:
    """Whether it is a quantized weight. One can report a floating-point dtype, as torchao's do."""
    cls: type = type(x)
    return _is_quantized_type(cls)


def has_quantized(arguments: Iterable[Any]) -> bool:
    return any(map(_is_quantized_type, map(type, arguments)))


def may_vary(parameter: Tensor) -> bool:
    """Whether a posterior can cover it."""
    return parameter.is_floating_point() and not is_quantized(parameter)


def is_quantized_layer(module: nn.Module) -> bool:
    own = torch_internals.own_parameters(module).values()
    return _dequantizer(module) is not None or any(map(is_quantized, own))


def refuse_quantized(model: nn.Module, name: str) -> None:
    """Raises if `name` is a tensor of a quantized layer. Torch's own layers hold theirs in no parameter."""
    modules = dict(model.named_modules()) | dict(canonical_modules(model))
    path = str(name).rpartition(".")[0]
    if path in modules and is_quantized_layer(modules[path]):
        raise TypeError(
            f"{name!r} belongs to a quantized layer, {describe(path, modules[path])}, so it cannot be "
            "uncertain. Leave that layer out of the posterior, or out of the quantization."
        )


def dequantized(weight: Any) -> Tensor:
    """The matrix, [out, in], by which `F.linear` with this quantized weight multiplies."""
    with torch.no_grad(), without_autocast(weight.device):
        if isinstance(weight, QuantizedWeight):
            return _dequantizer(weight.layer)(weight.layer)
        if _TORCHAO_TENSOR in _names(type(weight)) and type(weight).dequantize is not Tensor.dequantize:
            # SmoothQuant and AWQ scale the input first.
            scale = getattr(weight, "act_pre_scale", None)
            return weight.dequantize() if scale is None else weight.dequantize() * scale
        # Any other format gives its matrix as its product with the identity.
        return F.linear(torch.eye(weight.shape[1], dtype=weight.dtype, device=weight.device), weight).T


def in_float32(x: Tensor) -> Tensor:
    """`x.float()`. After that cast, torchao's float8 weights would still dequantize to their old dtype."""
    return dequantized(x).float() if type(x).__name__ == "Float8Tensor" else x.float()


def _of_torch(layer: Any) -> Tensor:
    return layer.weight().dequantize()


def _of_8_bits(layer: Any) -> Tensor:
    """Each row is scaled so that its largest element is 127."""
    return layer.state.CB * (layer.state.SCB[:, None] / 127)


def _of_4_bits(layer: Any) -> Tensor:
    from bitsandbytes.functional import dequantize_4bit

    state, packed = layer.weight.quant_state, layer.weight.data
    if not getattr(state, "packing_format_for_cpu", False):
        return dequantize_4bit(packed.view(-1, 1), state)
    # On a CPU with bfloat16 instructions, the layer repacks its weight, and `dequantize_4bit` cannot read it.
    # A tile of 32 rows and 2 columns takes 32 bytes: its first half in their low bits, the rest in the high.
    rows, columns = state.shape
    tiles = packed.reshape(-1, 32)
    codes = torch.cat([tiles & 15, tiles >> 4], 1).view(rows // 32, columns // 2, 32, 2).transpose(1, 2)
    blocks = state.code[codes.reshape(rows, -1, state.blocksize).int()]
    return blocks.mul_(state.absmax.T[..., None]).view(rows, columns)


# By the full name of a layer's class: the function that gives its matrix.
LAYERS: dict[str, Callable[[Any], Tensor]] = {
    _TORCH_DYNAMIC: _of_torch,
    f"{_BITSANDBYTES}Linear8bitLt": _of_8_bits,
    f"{_BITSANDBYTES}Linear4bit": _of_4_bits,
}
_WEIGHTS = frozenset(
    {class_name(QuantizedWeight), _TORCHAO_TENSOR, f"{_BITSANDBYTES}Params4bit", f"{_BITSANDBYTES}Int8Params"}
)


def _names(cls: type) -> list[str]:
    return [class_name(base) for base in cls.__mro__]


@functools.lru_cache(1024)
def _is_quantized_type(cls: type) -> bool:
    # NF4Tensor is the one format of torchao that does not derive from its base class.
    return cls.__name__ == "NF4Tensor" or not _WEIGHTS.isdisjoint(_names(cls))


def _dequantizer(layer: nn.Module) -> Any:
    return next((LAYERS[name] for name in _names(type(layer)) if name in LAYERS), None)
