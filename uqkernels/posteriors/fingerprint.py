"""Enough of a model to tell whether it is the one that was fitted, calibrated or saved for.

A fingerprint is JSON. It reads every element, and still matches after a move or a cast.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core import migrations, torch_internals
from uqkernels._core.precision import HALF_DTYPES, float64_device
from uqkernels.hf.adapters import adapters_of
from uqkernels.tracing.names import canonical_modules, find_parameters
from uqkernels.tracing.quantized import is_quantized_layer

Fingerprint = Mapping[str, Any]

_PROBES = 8
# This many elements are widened to float64 at a time on a CPU, and 64 times as many on a GPU.
_PIECE = 1 << 17
# Either side may have been cast to bfloat16 or float16, whose smallest step is 6e-8.
_HALF_RTOL, _HALF_ATOL, _FULL_RTOL = 2.0**-7, 1e-7, 1e-6
# These change how a module computes, or are checked elsewhere.
_NOT_SWITCHES = frozenset({"training", "inplace", "gradient_checkpointing"})


def weights_fingerprint(model: nn.Module) -> dict[str, Any]:
    """For each parameter and persistent buffer: its `_summary`."""
    return {name: _summary(x) for name, x in named_tensors(model)}


def layers_fingerprint(model: nn.Module) -> dict[str, Any]:
    """Each module's switches. For one that is adapted or has no children, also its class and its settings."""
    found = {}
    for path, module in canonical_modules(model, remove_duplicate=False):
        if adapters_of(module) or not torch_internals.own_children(module):
            found[path] = {"class": type(module).__name__, **_settings(module), **_switches(module)}
        elif switches := _switches(module):
            found[path] = switches
    return found


def _switches(module: nn.Module) -> dict[str, str]:
    """Its public attributes that are True or False. Those of a quantized layer only choose kernels."""
    if is_quantized_layer(module):
        return {}
    public = {name: x for name, x in vars(module).items() if name[0] != "_" and name not in _NOT_SWITCHES}
    return {name: str(x) for name, x in public.items() if type(x) is bool}


def has_layers(saved: Fingerprint, model: nn.Module) -> bool:
    """Another version of a library may have other settings, so only those that both sides have count."""
    found = layers_fingerprint(model)
    found_layers, saved_layers = ([path for path in side if "class" in side[path]] for side in (found, saved))
    if set(found_layers) != set(saved_layers):
        return False
    entries = ((path, name, x) for path, settings in saved.items() for name, x in settings.items())
    return all(found.get(path, {}).get(name, x) == x for path, name, x in entries)


def difference(saved: Fingerprint, model: nn.Module) -> str | None:
    """The first way in which the model's tensors are not those whose fingerprint was saved."""
    found = dict(named_tensors(model))
    for name in saved:
        if name not in found:
            return f"{name!r} is missing from this one"
    extra = [name for name in found if name not in saved]
    if any(x.get("is_partial") for x in saved.values()):
        extra = migrations.in_partial_fingerprint(model, {name: found[name] for name in extra})
    if extra:
        return f"{extra[0]!r} is only in this one"
    return shared_difference(saved, found)


def shared_difference(saved: Fingerprint, tensors: Mapping[str, Tensor]) -> str | None:
    """The first difference among the tensors that both sides have."""
    changes = (
        _change(name, before, _summary(tensors[name])) for name, before in saved.items() if name in tensors
    )
    return next(filter(None, changes), None)


def check_fitted_weights(fitted: Fingerprint, model: nn.Module) -> None:
    """Tensors that only one side has are passed over, as a model may be wrapped or cut after its fit."""
    if not fitted:
        return
    found = find_parameters(model, fitted) | dict(named_tensors(model))
    for name in [name for name in fitted if name in found]:
        x = found[name]
        read = migrations.read_by_partial_fit(x) if fitted[name].get("is_partial") else x
        now = _summary(read) | {"shape": list(x.shape)}
        if reason := _change(name, fitted[name], now):
            raise ValueError(
                f"the posterior was fitted at other weights than this model's: {reason}. Pass "
                "check_weights=False if that is intended"
            )


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """The dense tensors in which a module holds its own parameters and persistent buffers."""
    own = torch_internals.own_parameters(module)
    if torch_internals.own_buffers(module):
        own = own | torch_internals.own_persistent_buffers(module)
    for name, x in own.items():
        if x is not None:
            yield from _dense_parts(name, x)


def _dense_parts(name: str, x: Tensor) -> Iterator[tuple[str, Tensor]]:
    # A subclass that wraps other tensors, as torchao's weights do.
    if type(x) not in (Tensor, nn.Parameter) and hasattr(x, "__tensor_flatten__"):
        for n, part in enumerate(x.__tensor_flatten__()[0]):
            yield from _dense_parts(f"{name}.{part}" if n else name, getattr(x, part))
    elif x.layout != torch.strided:
        yield name, (x.coalesce() if x.is_sparse else x).values()
    elif not nn.parameter.is_lazy(x) and (x.is_floating_point() or x.dim()):  # A lone integer is a counter.
        yield name, x


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """All that a fingerprint reads, as ordinary tensors."""
    for path, module in canonical_modules(model):
        own = dict(own_tensors(module))
        if type(module).__module__.startswith("torch.ao"):  # Its quantized layers unpack these by a method.
            for name in "weight", "bias":
                unpack = getattr(module, name, None)
                unpacked = unpack() if callable(unpack) else None
                if unpacked is not None:
                    own[name] = unpacked
        for name, x in own.items():
            yield f"{path}.{name}" if path else name, _readable(x)


def _readable(x: Tensor) -> Tensor:
    if getattr(x, "quant_state", None) is not None:
        # bitsandbytes reorders its 4-bit codes in place for some CPUs, so only their counts can be compared.
        pairs = x.data.flatten().view(torch.uint8).bincount(minlength=256).view(16, 16)
        return pairs.sum(0) + pairs.sum(1)
    if x.is_quantized:
        return x.dequantize()
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _settings(module: nn.Module) -> dict[str, str]:
    names = getattr(module, "__constants__", ()) if type(module).__module__.startswith("torch.nn") else ()
    values = {name: getattr(module, name, None) for name in names} | {"adapters": adapters_of(module)}
    return {name: str(x) for name, x in values.items() if isinstance(x, (float, str))}


def _change(name: str, before: Fingerprint, now: Fingerprint) -> str | None:
    """How two summaries of a tensor differ, by more than a cast between their precisions would."""
    if before["shape"] != now["shape"]:
        return f"{name!r} had shape {tuple(before['shape'])}, and here has {tuple(now['shape'])}"
    if not before["values"] or not now["values"]:  # An offloaded weight is a meta tensor, which has none.
        return None
    precision = before["precision"]
    size = before["values"][0]  # The root mean square.
    if precision == now["precision"]:
        rtol = _FULL_RTOL
    elif math.isinf(size) or math.isinf(now["values"][0]):  # The cast has made a mask's -1e9 infinite.
        return None
    else:
        rtol = _HALF_RTOL
    atol = 0.0 if precision == now["precision"] == "full" else _HALF_ATOL
    # Rounding errors add up in a projection as the elements do, however small their sum happens to be.
    projections = zip(before["projections"], now["projections"], strict=False)
    is_moved = any(abs(x - y) > atol + rtol * (size + abs(x)) for x, y in projections)
    old, new = (torch.tensor(x["values"], dtype=torch.float64, device="cpu") for x in (before, now))
    if is_moved or not torch.allclose(old, new, rtol, atol, equal_nan=True):
        return f"{name!r} has other values"
    return None


@torch.no_grad()
def _summary(x: Tensor) -> dict[str, Any]:
    """The shape, the root mean square with a few elements, some random projections, and the precision.

    The projections depend on every element and its place, so they show a swap of two classes in a head. The
    precision is the narrowest that holds all values, since weights keep the rounding of a cast.
    """
    if not x.numel() or x.is_meta:
        return {"shape": list(x.shape), "precision": "full", "values": [], "projections": []}
    matrix = x.reshape(len(x) if x.dim() else 1, -1)
    rows, columns = matrix.shape
    device = float64_device(x.device)
    squares = torch.zeros((), dtype=torch.float64, device=device)
    projections = squares.new_zeros(_PROBES)
    halves = list(reversed(HALF_DTYPES)) if x.is_floating_point() else []
    piece_size = _PIECE if x.is_cpu else 64 * _PIECE
    width = min(columns, piece_size)  # One row of a stack of experts can be a whole matrix.
    height = max(piece_size // max(width, _PROBES), 1)
    for left in range(0, columns, width):
        column_waves = _waves(left, min(width, columns - left), device)
        for top in range(0, rows, height):
            piece = matrix[top : top + height, left : left + width].to(device).double()
            squares += torch.linalg.vector_norm(piece).square()
            projections += torch.linalg.vecdot(_waves(top, len(piece), device) @ piece, column_waves)
            halves = [half for half in halves if x.dtype == half or piece.to(half).double().equal(piece)]
    places = (divmod(n * (x.numel() - 1) // (_PROBES - 1), columns) for n in range(_PROBES))
    elements = torch.stack([matrix[place].to(device).double() for place in places])
    return {
        "shape": list(x.shape),
        "precision": str(halves[0]) if halves else "full",
        "values": [math.sqrt(float(squares) / x.numel()), *elements.tolist()],
        "projections": (projections / math.sqrt(x.numel())).tolist(),
    }


def _waves(first: int, count: int, device: torch.device) -> Tensor:
    """[_PROBES, count]: fixed numbers that look random, for the places from `first` on."""
    places = torch.arange(first, first + count, dtype=torch.float64, device=device)
    return (places.square() * torch.arange(1, _PROBES + 1, device=device)[:, None]).cos()
