"""A covariance that is stored whole, as a square root."""

from dataclasses import dataclass

import torch
from torch import Tensor

from uqkernels._core.memory import parts
from uqkernels.forms.base import Form
from uqkernels.jacobians.jacobian import Head, Jacobian, full_rows
from uqkernels.ops.noise import normals


@dataclass(frozen=True, eq=False)
class Dense(Form):
    """The covariance is RRᵀ for this `root`, [P, P]."""

    name = "dense"
    root: Tensor

    def draw(self, seed: int, first: int, count: int) -> Tensor:
        return normals(self.root[0], seed, 0, first, count) @ self.root.T

    def covariance(self, jacobian: Jacobian, cotangents: Tensor) -> Tensor:
        rows = full_rows(self.subspace, jacobian, cotangents, self.root.dtype).transpose(0, 1)
        spans = (rows[part] @ self.root for part in parts(len(rows), rows[0].numel()))
        return torch.cat([x @ x.mT for x in spans])

    def of_head(self, head: Head, chosen: Tensor | None) -> Tensor:
        features, root = head.features.to(self.root.dtype), self.root.unflatten(0, head.shape)
        results = []
        for part in parts(len(features), features.shape[1] * len(root) * self.subspace.size):
            some = features[part]
            spans = (some.flatten(0, 1) @ root).transpose(0, 1).reshape(len(some), -1, self.subspace.size)
            if chosen is None:
                results.append(spans.square().sum(-1))
            else:
                spans = spans[torch.arange(len(some), device=chosen.device)[:, None], chosen[part]]
                results.append(spans @ spans.mT)
        return torch.cat(results)
