"""A covariance that is stored whole, as a square root."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.memory import parts
from uqkernels._core.precision import in_float64
from uqkernels.covariances import Blocks, Covariance
from uqkernels.forms.base import Form, under_prior
from uqkernels.jacobians.jacobian import Head, Jacobian, full_rows
from uqkernels.ops.noise import normals


@dataclass(frozen=True, eq=False)
class Dense(Form):
    """The covariance is RRᵀ for this `root`, [P, P].

    A head that has seen fewer examples than it has features may have an orthonormal `span` of them, [D, m].
    Then `root` is over classes × m, and outside the span the posterior is the prior.
    """

    name, has_closed_form = "dense", True
    root: Tensor
    span: Tensor | None = None
    precision: float | None = None

    def draw(self, seed: int, first: int, count: int) -> Tensor:
        draws = normals(self.root[0], seed, 0, first, count) @ self.root.T
        if self.span is None:
            return draws
        prior = normals(self.root.new_empty(self.subspace.size), seed, 1, first, count)
        _, rest = self._split(prior)
        return (draws.view(count, -1, self.span.shape[1]) @ self.span.T).flatten(
            1
        ) + rest * self._prior_var**0.5

    def covariance(self, jacobian: Jacobian, cotangents: Tensor) -> Tensor:
        return self.covariances(jacobian, cotangents, None)[0]

    def covariances(self, jacobian: Jacobian, cotangents: Tensor, priors: Sequence[float] | None) -> Tensor:
        rows = full_rows(self.subspace, jacobian, cotangents, self.root.dtype).transpose(0, 1)
        results = []
        for part in parts(rows.shape[0], rows[0].numel()):
            inside, rest = self._split(rows[part])
            loadings = inside @ (self.root if priors is None else self._eigen[1])
            results.append(
                torch.stack(list(self._grams(loadings, None if rest is None else rest @ rest.mT, priors)))
            )
        return torch.cat(results, 1)

    def of_head(self, head: Head, chosen: Tensor) -> Tensor:
        return self._of_head(head, chosen, None)[0]

    def head_variances(self, head: Head) -> Tensor:
        return self._of_head(head, None, None)[0]

    def by_prior(self, head: Head, chosen: Tensor, priors: Sequence[float]) -> list[Covariance]:
        return [Blocks(x) for x in self._of_head(head, chosen, priors)]

    def with_prior(self, precision: float) -> Form | None:
        if self.precision is None:
            return None
        return replace(self, root=self._eigen[1] * self._variances(precision).sqrt(), precision=precision)

    def unseen_inputs(self, precision: float) -> int:
        if self.span is not None:
            return self.span.shape[0] - self.span.shape[1]
        variances = self.subspace.split(self.root.square().sum(1)[None]).values()
        return max(int((x[0] * precision > 1 - 1e-5).all(0).sum()) for x in variances)

    def _of_head(self, head: Head, chosen: Tensor | None, priors: Sequence[float] | None) -> Tensor:
        """For each prior, the covariance of the `chosen`, or the variance of all."""
        classes, features = head.shape[0], head.features.to(self.root.dtype)
        root, results = (self.root if priors is None else self._eigen[1]).unflatten(0, (classes, -1)), []
        for part in parts(features.shape[0], features.shape[1] * classes * len(self.root)):
            some, rest = self._split(features[part])
            loadings = (some.flatten(0, 1) @ root).transpose(0, 1).reshape(some.shape[0], -1, len(self.root))
            if chosen is None:
                outside = 0 if rest is None else rest.square().sum(-1).repeat_interleave(classes, 1)
                results.append((loadings.square().sum(-1) + outside * self._prior_var)[None])
                continue
            own = chosen[part]
            examples, kind = torch.arange(own.shape[0], device=own.device)[:, None], own % classes
            if rest is not None:
                tokens = rest[examples, own // classes]
                rest = (tokens @ tokens.mT) * (kind[:, :, None] == kind[:, None])
            results.append(torch.stack(list(self._grams(loadings[examples, own], rest, priors))))
        return torch.cat(results, 1)

    def _grams(
        self, loadings: Tensor, outside: Tensor | None, priors: Sequence[float] | None
    ) -> Iterator[Tensor]:
        for prior in (None,) if priors is None else priors:
            cov = (loadings if prior is None else loadings * self._variances(prior)) @ loadings.mT
            yield (
                cov if outside is None else cov + outside * (self._prior_var if prior is None else 1 / prior)
            )

    def _split(self, x: Tensor) -> tuple[Tensor, Any]:
        """Features, or vectors of the subspace: their coordinates in the span, and what lies outside it."""
        if self.span is None:
            return x, None
        rows = x.unflatten(-1, (-1, len(self.span)))
        inside = rows @ self.span
        return inside.flatten(-2), (rows - inside @ self.span.T).flatten(-2)

    @property
    def _prior_var(self) -> float:
        return 1 / self.precision if self.precision else 0.0

    def _variances(self, prior: float) -> Tensor:
        return under_prior(self._eigen[0], self.precision, prior).to(self.root.dtype).to(self.root.device)

    @cached_property
    def _eigen(self) -> tuple[Tensor, Tensor]:
        values, basis = torch.linalg.eigh((root := in_float64(self.root)) @ root.T)
        return values.clamp_min(0), basis.to(self.root.dtype).to(self.root.device)
