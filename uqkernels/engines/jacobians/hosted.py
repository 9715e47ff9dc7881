"""A Jacobian whose model runs on a device without float64, as Apple's does, for algebra on the host."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.precision import has_float64
from uqkernels.engines.adjoint.amplification import RoundedSweep
from uqkernels.engines.adjoint.chains.sums import CovarianceSum
from uqkernels.engines.adjoint.gradients import (
    Gradient,
    Lookup,
    OnDemand,
    Outer,
    Patches,
    PerExampleGrad,
    Stacked,
)
from uqkernels.engines.jacobians.jacobian import Head, Jacobian, Piece
from uqkernels.engines.tangents.dual import Dual, LazyDual


def with_float64(jacobian: Jacobian) -> Jacobian:
    """`jacobian`, with all that it takes and gives on a device that has float64."""
    if has_float64(jacobian.mean.device):
        return jacobian
    return jacobian.on_host() if isinstance(jacobian, Head) else _Hosted(jacobian)


class _Hosted(Jacobian):
    def __init__(self, inner: Jacobian) -> None:
        self._inner = inner
        self.mean = inner.mean.cpu()

    def releasing(self, releases: bool = True) -> Jacobian:
        return _Hosted(self._inner.releasing(releases))

    @property
    def widest(self) -> int:
        return self._inner.widest

    def tangents(
        self, parameters: Mapping[str, LazyDual], inputs: Mapping[int, LazyDual], count: int, *, repeats: bool
    ) -> Dual:
        return Dual(self.mean, self._inner.tangents(parameters, inputs, count, repeats=repeats).tangent)

    def push(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        return self.mean, self._inner.push(self._on_device(vectors))[1].cpu()

    def pull(self, cotangents: Tensor, out: Tensor) -> None:
        sums = torch.zeros(out.shape, dtype=torch.float32, device=self._inner.mean.device)
        self._inner.pull(self._on_device(cotangents), sums)
        out += sums.cpu()

    def gradients(
        self, cotangents: Tensor, rounded: RoundedSweep | None = None, sums: CovarianceSum | None = None
    ) -> Iterator[Piece]:
        for name, gradients, first, examples in self._inner.gradients(self._on_device(cotangents)):
            yield name, list(map(_on_host, gradients)), first, examples

    def _on_device(self, x: Tensor) -> Tensor:
        return x.float().to(self._inner.mean.device)


def _on_host(gradient: Any) -> Gradient:
    if not isinstance(gradient, (PerExampleGrad, Stacked, Outer, Lookup, Patches)):
        return OnDemand(lambda some: gradient.dense(some).cpu())
    tensors: dict[str, Any] = {name: x.cpu() for name, x in vars(gradient).items() if isinstance(x, Tensor)}
    return dataclasses.replace(gradient, **tensors)
