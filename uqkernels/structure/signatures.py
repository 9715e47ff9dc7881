"""A few numbers that say what an `output` function computes, by which two are compared, also from a file."""

import copy
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.torch_internals import concrete
from uqkernels.hf.caches import is_cache, parts_of
from uqkernels.structure.constants import value_of

Shapes = Mapping[str, list[int]]

# Primes, so that no shift by a row or a column maps a probe, or the sums of a signature, onto itself.
_PERIOD, _SUMS = 65_537, 8_191


def probe_shapes(result: Any) -> list[Shapes]:
    """Those of a result's floating-point tensors, by their paths: for two examples, and then for all."""
    shapes = {path: [concrete(n) for n in value_of(x).shape] for path, x in _tensors(result, "")}
    return [{path: [min(n, 2) for n in x[:1]] + x[1:] for path, x in shapes.items()}, shapes]


def probed(result: Any, shapes: Shapes) -> tuple[Any, list[Tensor]]:
    """A copy of a model's result that holds fixed random tensors of these shapes, and those tensors."""
    probes: dict[int, Any] = {}
    for path, x in _tensors(result, ""):
        like = value_of(x)
        shape = torch.Size(shapes.get(path, map(concrete, like.shape)))
        # Every dtype holds these values exactly.
        values = _normals(zlib.crc32(path.encode()), _PERIOD).mul(16).round().div(16)
        values = values.to(like.device, like.dtype)
        probes.setdefault(id(x), values.repeat(shape.numel() // _PERIOD + 1)[: shape.numel()].view(shape))
    caches = {id(x): x for _, x in parts_of(result) if is_cache(x)}
    return copy.deepcopy(result, probes | caches), list(probes.values())


def signature(x: Tensor, dim: int) -> dict[str, Any]:
    """The shape and eight random projections of `x`, which a function made of the probes.

    Its classes lie in `dim`. Dimensions of size 1 do not count.
    """
    x = x.detach().movedim(dim, -1) if -x.dim() <= dim < x.dim() else x.detach()
    flat = x.flatten().cpu().double().nan_to_num(0.5, 7, -7)
    sums = F.pad(flat, (0, -len(flat) % _SUMS)).view(-1, _SUMS).sum(0)
    return {
        "shape": [n for n in x.shape if n != 1],
        "sums": (_normals(0, 8, _SUMS).double() @ sums).tolist(),
        "error": max(4 * torch.finfo(x.dtype).eps, 1e-5) * float(sums.norm()),
    }


def agree(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    error = max(a["error"], b["error"])
    sums = zip(a["sums"], b["sums"], strict=True)
    return a["shape"] == b["shape"] and all(abs(x - y) <= error for x, y in sums)


def _normals(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32)


def _tensors(x: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(x, Tensor) and value_of(x).is_floating_point():
        yield path, x
    if not is_cache(x):
        for name, part in parts_of(x):
            yield from _tensors(part, f"{path}.{name}")
