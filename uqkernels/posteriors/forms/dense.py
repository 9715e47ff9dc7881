"""A covariance that is stored whole, as a square root."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.memory import parts
from uqkernels._core.precision import in_float64
from uqkernels.engines.jacobians.jacobian import Jacobian, full_rows
from uqkernels.ops.noise import normals
from uqkernels.posteriors.forms.base import ClosedForm, Form, under_prior
from uqkernels.posteriors.forms.truncation import LeadingFeatures, Truncation
from uqkernels.prediction.covariances import Blocks, Covariance


class _DenseHead(ClosedForm):
    form: "Dense"

    def among(self, chosen: Tensor) -> Tensor:
        return self._among(self.head.features, chosen, None)[0]

    def joint(self) -> Tensor:
        if self.form.span is not None:
            return super().joint()
        return torch.cat([x @ x.mT for _, x, _ in self._loadings(self.head.features, self.form.root)])

    def variances(self) -> Tensor:
        results = []
        for _, loadings, rest in self._loadings(self.head.features, self.form.root):
            var = loadings.square().sum(-1)
            results.append(var if rest is None else var + rest.square().sum(-1) * self.form.prior_var)
        return torch.cat(results)

    def by_prior(self, rows: Tensor, chosen: Tensor, priors: Sequence[float]) -> list[Covariance]:
        return [Blocks(x) for x in self._among(self.head.features[rows], chosen, priors)]

    def _among(self, features: Tensor, chosen: Tensor, priors: Sequence[float] | None) -> Tensor:
        classes = self.head.shape[0]
        results = []
        for part, loadings, rest in self._loadings(features, self.form.basis(priors)):
            positions = chosen[part]
            examples = torch.arange(positions.shape[0], device=positions.device)[:, None]
            outside = None
            if rest is not None:
                # Outside the span, the weights of different classes are independent.
                own, labels = rest[examples, positions // classes], positions % classes
                outside = (own @ own.mT) * (labels[:, :, None] == labels[:, None])
            results.append(self.form.grams(loadings[examples, positions], outside, priors))
        return torch.cat(results, 1)

    def _loadings(self, features: Tensor, basis: Tensor) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
        """For some examples at a time: the Jacobian times `basis`, and the features outside the span."""
        classes, size = self.head.shape[0], len(basis)
        features = features.to(basis.dtype)
        for part in parts(features.shape[0], features.shape[1] * classes * size, features.device):
            inside, rest = self.form.split(features[part])
            by_class = inside.flatten(0, 1) @ basis.unflatten(0, (classes, -1))
            yield part, by_class.transpose(0, 1).reshape(inside.shape[0], -1, size), rest


class _TruncatedHead(_DenseHead):
    def joint(self) -> Tensor:
        factors = self.factors()
        return super().joint() if factors is None else factors.table

    def factors(self) -> Covariance | None:
        truncation, classes = Truncation._make(self.form.truncation or ()), self.head.shape[0]
        if self.head.features.shape[1] != 1:
            return None
        features = self.head.features[:, 0].to(truncation.table.dtype)
        runs = list(parts(features.shape[0], len(truncation.table), features.device))
        if len(runs) > 1:
            cov = torch.cat([truncation.covariances(features[run]) for run in runs])
        else:
            cov = truncation.covariances(features)
        return Blocks(cov.view(-1, classes, classes))


@dataclass(frozen=True, eq=False)
class Dense(Form):
    """The covariance is RRᵀ for this `root`, [P, P].

    A head that has seen fewer examples than it has features may have an orthonormal `span` of them, [D, m].
    Then `root` is over classes × m, and outside the span the posterior is the prior.

    Attributes:
        widths: for a head, pairs of a prior precision and the width of a `Truncation` that may stand for the
            posterior under it and any higher one. They are in falling order of precision.
        truncation: the fields of that for its own precision, if there is one.
    """

    name = "dense"
    closed_form_type = _DenseHead
    root: Tensor
    span: Tensor | None = None
    precision: float | None = None
    widths: Sequence[Sequence] = ()
    truncation: Sequence[Any] | None = None

    def draw(self, seed: int, first: int, count: int) -> Tensor:
        draws = normals(self.root[0], seed, 0, first, count) @ self.root.T
        if self.span is None:
            return draws
        prior = normals(self.root.new_empty(self.subspace.size), seed, 1, first, count)
        _, rest = self.split(prior)
        inside = (draws.view(count, -1, self.span.shape[1]) @ self.span.T).flatten(1)
        return inside + rest * self.prior_var**0.5

    def times(self, vectors: Tensor) -> Tensor:
        inside, rest = self.split(vectors.to(self.root))
        products = inside @ self.root @ self.root.T
        if self.span is not None:
            products = (products.unflatten(1, (-1, self.span.shape[1])) @ self.span.T).flatten(1)
            products += rest * self.prior_var
        return products.to(vectors)

    def covariance(self, jacobian: Jacobian, cotangents: Tensor) -> Tensor:
        return self.covariances(jacobian, cotangents, None)[0]

    def covariances(self, jacobian: Jacobian, cotangents: Tensor, priors: Sequence[float] | None) -> Tensor:
        rows = full_rows(self.subspace, jacobian, cotangents, self.root.dtype).transpose(0, 1)
        results = []
        for part in parts(rows.shape[0], rows.shape[1] * rows.shape[2], rows.device):
            inside, rest = self.split(rows[part])
            outside = None if rest is None else rest @ rest.mT
            results.append(self.grams(inside @ self.basis(priors), outside, priors))
        return torch.cat(results, 1)

    def with_prior(self, precision: float) -> Form | None:
        if self.precision is None:
            return None
        root = self._eigen[1] * self._variances(precision).sqrt()
        changed = replace(self, root=root, precision=precision, truncation=None)
        if changed.width is None:
            return changed
        variances, basis = self._eigen[0].clamp_min(1e-15 / self.precision), in_float64(self._eigen[1])
        curvature = (basis * (1 / variances - self.precision).clamp_min(0)) @ basis.T
        leading = LeadingFeatures(curvature, *self.subspace.blocks.values())
        return replace(changed, truncation=leading.truncation(changed.width, precision, root))

    @property
    def has_approximation(self) -> bool:
        return bool(self.widths)

    def approximation(self) -> Form:
        if self.truncation is None:
            return self
        root, span, precision, *_ = self.truncation
        return _Truncated(self.subspace, root, span, precision, truncation=self.truncation)

    def unseen_inputs(self, precision: float) -> int:
        if self.span is not None:
            return self.span.shape[0] - self.span.shape[1]
        variances = self.subspace.split(self.root.square().sum(1)[None]).values()
        return max(int((x[0] * precision > 1 - 1e-5).all(0).sum()) for x in variances)

    def basis(self, priors: Sequence[float] | None) -> Tensor:
        """What `grams` needs a Jacobian multiplied by: the root, or for other priors the eigenvectors."""
        return self.root if priors is None else self._eigen[1]

    def grams(self, loadings: Tensor, outside: Tensor | None, priors: Sequence[float] | None) -> Tensor:
        """The covariance under each of the `priors`, or under its own alone, [priors, B, K, K].

        Args:
            loadings: a Jacobian's part inside the span, times `basis(priors)`.
            outside: the Gram matrix of its part outside the span.
        """
        if priors is None:
            cov = loadings @ loadings.mT
            return (cov if outside is None else cov + outside * self.prior_var)[None]
        each = []
        for prior in priors:
            cov = (loadings * self._variances(prior)) @ loadings.mT
            each.append(cov if outside is None else cov + outside / prior)
        return torch.stack(each)

    def split(self, x: Tensor) -> tuple[Tensor, Any]:
        """Features, or vectors of the subspace: their coordinates in the span, and what lies outside it."""
        if self.span is None:
            return x, None
        rows = x.unflatten(-1, (-1, len(self.span)))
        inside = rows @ self.span
        return inside.flatten(-2), (rows - inside @ self.span.T).flatten(-2)

    @property
    def prior_var(self) -> float:
        return 1 / self.precision if self.precision else 0.0

    @property
    def width(self) -> int | None:
        """That of the truncation which may stand for it, if one may."""
        # A calibration's precision is a product, which may round to just below the one that was tested.
        return next((width for least, width in self.widths if self.precision >= 0.999 * least), None)

    def _variances(self, prior: float) -> Tensor:
        """Those along the eigenvectors, under another prior precision."""
        return under_prior(self._eigen[0], self.precision, prior).to(self.root.dtype).to(self.root.device)

    @cached_property
    def _eigen(self) -> tuple[Tensor, Tensor]:
        root = in_float64(self.root)
        values, basis = torch.linalg.eigh(root @ root.T)
        return values.clamp_min(0), basis.to(self.root.dtype).to(self.root.device).contiguous()


class _Truncated(Dense):
    """Its `span` is the directions of its `truncation`, whose table gives each row's covariance."""

    closed_form_type = _TruncatedHead
