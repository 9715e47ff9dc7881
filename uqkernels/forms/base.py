"""The forms in which a posterior is stored."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor

from uqkernels._core.trees import find
from uqkernels.jacobians.jacobian import Head, Jacobian
from uqkernels.jacobians.subspace import Subspace


@dataclass(frozen=True, eq=False)
class Form(ABC):
    """A Gaussian with mean zero over the vectors of a subspace. Its other fields are what a file holds."""

    name: ClassVar[str]
    subspace: Subspace

    def state(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    def __getstate__(self) -> dict[str, Any]:
        return {"subspace": self.subspace, **self.state()}

    @property
    def device(self) -> torch.device:
        return find(Tensor, self.state())[0].device

    @abstractmethod
    def draw(self, seed: int, first: int, count: int) -> Tensor:
        """[count, P]. A seed and a draw's number fix that draw."""


class Closed(Form):
    """A form that has the covariance itself."""

    @abstractmethod
    def covariance(self, jacobian: Jacobian, cotangents: Tensor) -> Tensor:
        """[B, K, K]: that of each example's products of its output with K cotangents."""

    def of_head(self, head: Head, chosen: Tensor | None) -> Tensor | None:
        """A faster way to the variance of a head's output, or to the covariance of its `chosen`, [B, K]."""
        return None
