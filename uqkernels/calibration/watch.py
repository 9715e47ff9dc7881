"""Tells on each call whether the model is still the one that was calibrated.

A fingerprint decides, but it reads every weight. So it is compared again only when a cheap sign has changed:
a module or its settings, a tensor's memory, torch's count of the writes to it, or a sample of its elements.
The sample is for writes that torch does not count, such as those through `.data`.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core import torch_internals
from uqkernels._core.precision import without_autocast
from uqkernels.hf.adapters import adapters_of
from uqkernels.posteriors.fingerprint import (
    Fingerprint,
    difference,
    has_layers,
    layers_fingerprint,
    named_tensors,
    own_tensors,
    shared_difference,
    weights_fingerprint,
)
from uqkernels.tracing.tree import ModelTree

# A tensor of up to `_WHOLE` elements is compared whole. Of a larger one, about `_SAMPLED` elements are.
_WHOLE, _SAMPLED = 1 << 14, 1 << 10


def model_fingerprint(model: nn.Module, weights: Fingerprint | None = None) -> dict[str, Any]:
    return {"weights": weights or weights_fingerprint(model), "layers": layers_fingerprint(model)}


class _Verdict(NamedTuple):
    """What a comparison with `fingerprint` found, and the cheap signs at that time."""

    fingerprint: Fingerprint
    stamp: list[Any]
    sampler: "_Sampler"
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
        stamp, tensors = _stamp(ModelTree(model))
        sampler = _Sampler(tensors)
        self._verdict = _Verdict(fingerprint, stamp, sampler, *sampler.read(), False)
        self._tensors = weakref.WeakValueDictionary(named_tensors(model))

    def is_stale(self, tree: ModelTree, fingerprint: Fingerprint) -> bool | Tensor:
        """Whether the model lacks that fingerprint. On a GPU this is a tensor, so that nothing waits."""
        if torch_internals.dispatch_mode_active():  # Under such a mode, the samples might have no values.
            with torch_internals.without_modes():
                return self.is_stale(tree, fingerprint)
        model = tree.model
        stamp, tensors = _stamp(tree)
        if tree.derived(_Watched).has_fakes:
            # Export has put stand-ins in the model, so the tensors that it had at the last comparison decide.
            has_changed = shared_difference(fingerprint["weights"], dict(self._tensors)) is not None
            return has_changed or not has_layers(fingerprint["layers"], model)
        last = self._verdict
        if last and (last.fingerprint is not fingerprint or last.stamp != stamp):
            last = None
        if torch_internals.transform_level() is not None:  # Under `torch.func`, no value can be read.
            return last is None or last.is_stale
        sampler = last.sampler if last and last.sampler.is_live else _Sampler(tensors)
        on_host, on_devices = sampler.read()
        if last is None or last.on_host != on_host:
            is_same = has_layers(fingerprint["layers"], model)
            is_same = is_same and difference(fingerprint["weights"], model) is None
            self._verdict = _Verdict(fingerprint, stamp, sampler, on_host, on_devices, not is_same)
            self._tensors = weakref.WeakValueDictionary(named_tensors(model))
            return not is_same
        if last.is_stale or not on_devices:
            return last.is_stale
        changes = [(x != y).any() for x, y in zip(on_devices, last.on_devices, strict=True)]
        return torch.stack([x.to(changes[0].device) for x in changes]).any()


class _Watched:
    """Where in a model's tree the cheap signs are to be read.

    Attributes:
        fixed: the signs that cannot change unless the tree does.
        tensors: the ordinary tensors that have elements.
        counted: those of them whose writes torch counts.
        unusual: the modules with other tensors, such as torchao's, whose parts may be replaced unseen.
        adapted: the layers that have adapters.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = torch_internals.modules_of(model)
        self.has_fakes = any(torch_internals.is_fake(x) for x in _tensors_of(modules))
        self.unusual = [x for x in modules if _has_unusual_tensor(x)]
        self.tensors = _tensors_of([x for x in modules if not _has_unusual_tensor(x)])
        self.counted = [x for x in self.tensors if not x.is_inference()]
        self.adapted = [x for x in modules if adapters_of(x)]
        self.fixed: list[Any] = [(x, id(torch_internals.packed_weights(x))) for x in modules]
        self.fixed += [(x.dtype, x.shape) for x in self.tensors]
        self.fixed.append(layers_fingerprint(model))


def _tensors_of(modules: list[nn.Module]) -> list[Tensor]:
    return [x for module in modules for _, x in own_tensors(module) if not x.is_meta]


def _has_unusual_tensor(module: nn.Module) -> bool:
    own = *torch_internals.own_parameters(module).values(), *torch_internals.own_buffers(module).values()
    return any(
        type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided for x in own if x is not None
    )


def _stamp(tree: ModelTree) -> tuple[list[Any], list[Tensor]]:
    """The signs that need no element to be read, and the tensors that have elements."""
    watched = tree.derived(_Watched)
    unusual = _tensors_of(watched.unusual)
    tensors = watched.tensors + unusual
    stamp = [
        watched.fixed,
        [(x.dtype, x.shape) for x in unusual],
        list(map(adapters_of, watched.adapted)),
        list(map(torch_internals.storage_id, tensors)),
        list(map(Tensor.storage_offset, tensors)),
        list(map(Tensor.stride, tensors)),
        list(map(torch_internals.writes_to, watched.counted)),
        [torch_internals.writes_to(x) for x in unusual if not x.is_inference()],
    ]
    return stamp, tensors


class _Sampler:
    """Reads the sampled elements of some tensors.

    Attributes:
        is_live: whether it holds only views, so that it can be read again while the tensors stay in place.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        self._groups: dict[tuple, list[Tensor]] = {}
        self.is_live = True
        for x in tensors:
            sample = _sample(x.int_repr() if x.is_quantized else x.detach())
            self._groups.setdefault((x.device, sample.dtype), []).append(sample)
            self.is_live &= torch_internals.storage_id(sample) == torch_internals.storage_id(x)

    def read(self) -> tuple[list[bytes], list[Tensor]]:
        """Their bits, joined by dtype: those on the CPU, and those on other devices."""
        joined = []
        for (device, _), group in self._groups.items():
            with without_autocast(device):
                joined.append(torch.cat(group).view(torch.uint8))
        return [x.numpy().tobytes() for x in joined if x.is_cpu], [x for x in joined if not x.is_cpu]


def _sample(x: Tensor) -> Tensor:
    if not x.is_contiguous():  # In the order of its memory, it flattens without a copy.
        x = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
    if x.numel() <= _WHOLE:
        return x.flatten()
    step = (x.numel() // _SAMPLED - 1) | 1  # An odd step does not stay in a few columns.
    return x.flatten()[::step]
