"""Tells on each call whether the model is still the one that was calibrated.

A fingerprint decides, but it reads every weight. So it is compared again only when a cheap sign has changed:
a module, a tensor's memory, torch's count of the writes to it, or a sample of its elements. The sample is for
writes that torch does not count, such as those through `.data`.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core import torch_internals
from uqkernels._core.precision import without_autocast
from uqkernels.posteriors.fingerprint import (
    Fingerprint,
    adapters_of,
    difference,
    has_layers,
    layers_fingerprint,
    named_tensors,
    own_tensors,
    shared_difference,
    weights_fingerprint,
)

# The sample has all of a tensor up to the first size, and about the second number of a larger one's elements.
_WHOLE, _SAMPLED = 1 << 14, 1 << 10


def model_fingerprint(model: nn.Module, weights: Fingerprint | None = None) -> dict[str, Any]:
    return {"weights": weights or weights_fingerprint(model), "layers": layers_fingerprint(model)}


class _Verdict(NamedTuple):
    """What a comparison with `fingerprint` found, and the cheap signs at that time."""

    fingerprint: Fingerprint
    stamp: list[Any]
    on_host: list[bytes]
    on_devices: list[Tensor]
    is_stale: bool


class Watch:
    """Threads may share one: they only ever replace the whole verdict."""

    def __init__(self) -> None:
        self._verdict: _Verdict | None = None
        self._tensors = weakref.WeakValueDictionary[str, Tensor]()

    def accept(self, model: nn.Module, fingerprint: Fingerprint) -> None:
        """For a fingerprint that was just taken of `model`, so that the next call need not compare it."""
        stamp, tensors = _stamp(model)
        self._verdict = _Verdict(fingerprint, stamp, *_samples(tensors), False)
        self._tensors = weakref.WeakValueDictionary(named_tensors(model))

    def is_stale(self, model: nn.Module, fingerprint: Fingerprint) -> bool | Tensor:
        """Whether `model` lacks that fingerprint. On a GPU this is a tensor there, so that nothing waits."""
        if torch_internals.dispatch_mode_active():  # Under such a mode, the samples might have no values.
            with torch_internals.without_modes():
                return self.is_stale(model, fingerprint)
        stamp, tensors = _stamp(model)
        if any(map(torch_internals.is_fake, tensors)):
            # Export has put stand-ins in the model, so the tensors that it had at the last comparison decide.
            has_changed = shared_difference(fingerprint["weights"], dict(self._tensors)) is not None
            return has_changed or not has_layers(fingerprint["layers"], model)
        last = self._verdict
        if last and (last.fingerprint is not fingerprint or last.stamp != stamp):
            last = None
        if torch_internals.transform_level() is not None:  # Under `torch.func`, no value can be read.
            return last is None or last.is_stale
        on_host, on_devices = _samples(tensors)
        if last is None or last.on_host != on_host:
            is_same = has_layers(fingerprint["layers"], model) and not difference(
                fingerprint["weights"], model
            )
            self._verdict = _Verdict(fingerprint, stamp, on_host, on_devices, not is_same)
            self._tensors = weakref.WeakValueDictionary(named_tensors(model))
            return not is_same
        if last.is_stale or not on_devices:
            return last.is_stale
        changes = [(x != y).any() for x, y in zip(on_devices, last.on_devices, strict=True)]
        return torch.stack([x.to(changes[0].device) for x in changes]).any()


def _stamp(model: nn.Module) -> tuple[list[Any], list[Tensor]]:
    """The signs that need no element to be read, and the tensors that have elements."""
    modules = torch_internals.modules_of(model)
    tensors = [x for module in modules for _, x in own_tensors(module) if not x.is_meta]
    stamp: list[Any] = [(x, id(torch_internals.packed_weights(x)), adapters_of(x)) for x in modules]
    for x in tensors:
        writes = 0 if x.is_inference() else torch_internals.writes_to(x)
        stamp.append((torch_internals.storage_id(x), x.dtype, x.shape, writes))
    return stamp, tensors


@torch.no_grad()
def _samples(tensors: list[Tensor]) -> tuple[list[bytes], list[Tensor]]:
    """The bits of the sampled elements, joined by dtype: those on the CPU, and those on other devices."""
    groups: dict[tuple, list[Tensor]] = {}
    for x in tensors:
        if x.is_quantized:
            x = x.int_repr()
        if not x.is_contiguous():  # In the order of its memory, it flattens without a copy.
            x = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
        flat = x.flatten()
        if (size := flat.numel()) > _WHOLE:
            flat = flat[:: (size // _SAMPLED - 1) | 1]  # An odd step does not stay in a few columns.
        groups.setdefault((x.device, x.dtype), []).append(flat)
    joined = []
    for (device, _), group in groups.items():
        with without_autocast(device):
            joined.append(torch.cat(group).view(torch.uint8))
    return [x.numpy().tobytes() for x in joined if x.is_cpu], [x for x in joined if not x.is_cpu]
