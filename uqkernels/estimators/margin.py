"""The covariance of any number of class logits, from a backward pass along the margin.

With the logits Wφ + b, the last layer's own share of the covariance has a closed form. The other parameters
reach the logits only through W, so their share is taken to be a multiple of WWᵀ. A backward pass measures
that multiple along one direction: first the top class against the others, and then random ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels._core.precision import has_float64, widened, without_autocast
from uqkernels.covariances import Covariance
from uqkernels.estimators.adjoint import Adjoint
from uqkernels.estimators.base import Family, Request
from uqkernels.estimators.tangents import Tangents
from uqkernels.forms.base import Form
from uqkernels.jacobians.jacobian import Head, Jacobian
from uqkernels.ops.noise import normals
from uqkernels.prediction.estimate import Estimate, examples_and_outputs
from uqkernels.templates import Templated

# ρ over the mean diagonal of WWᵀ. It gives the template full rank, also with more classes than features.
_RIDGE = 1e-3
# Up to so many classes, the whole covariance is smaller than its factors, and cheaper to draw from.
_FEW_CLASSES = 32


def is_one_decision(mean: Tensor) -> bool:
    """Whether each example of an output with its classes last is one row of them."""
    return mean.dim() > 1 and examples_and_outputs(mean)[1] == mean.shape[-1] > 1


@dataclass(frozen=True)
class Margin(Adjoint):
    name = "margin"

    def _estimate(self, request: Request, jacobian: Jacobian) -> Estimate:
        if not self._applies(request, jacobian):
            return self._otherwise(request, jacobian)
        count = self._directions(request)
        if count >= jacobian.mean.shape[-1]:
            return super()._estimate(request, jacobian)
        return _measure(request.form, jacobian, count, self.seed, ())[0].estimate(request.bulk)

    def _by_prior(self, request: Request, jacobian: Jacobian, priors: Sequence[float]) -> Family:
        mean = jacobian.mean
        if not self._applies(request, jacobian) or (self.directions or 0) >= mean.shape[-1]:
            return super()._by_prior(request, jacobian, priors)
        each = _measure(request.form, jacobian, max(self.directions or 2, 2), self.seed, priors)

        def estimate(place: int, calibrated: Request | None) -> Estimate:
            own = each[place % len(each)]
            return (
                own.estimate(None)
                if calibrated is None
                else own.first(self._directions(calibrated)).estimate(calibrated.bulk)
            )

        def covariances(rows: Tensor, chosen: Tensor) -> list[Covariance]:
            return [x.factors(None).select(rows, chosen) for x in each]

        sums = None if (self.directions or 1) > 1 else torch.stack([x.bulk_sums() for x in each])
        size = mean.numel() * (3 + 2 * each[0].table.shape[1])
        return Family(mean, covariances if len(each) > 1 else None, estimate, size, sums)

    def _directions(self, request: Request) -> int:
        return self.directions or (2 if request.bulk is None else 1)

    def _applies(self, request: Request, jacobian: Jacobian) -> bool:
        mean, likelihood = jacobian.mean, request.applied
        is_classes = likelihood.couples_outputs if likelihood else not self.is_chosen
        if not self.is_chosen and not (is_classes and is_one_decision(mean)):
            raise ValueError(
                f'method="margin" is for one decision among classes per example, but the output is '
                f'{list(mean.shape)}, under the likelihood {likelihood and likelihood.name!r}. Use "auto".'
            )
        return is_classes and is_one_decision(mean) and mean.numel() > 0 and not isinstance(jacobian, Head)

    def _otherwise(self, request: Request, jacobian: Jacobian) -> Estimate:
        """A head has its closed form, and a model may give "auto" another output than in its first call."""
        if isinstance(jacobian, Head) or examples_and_outputs(jacobian.mean)[1] <= self.count:
            return super()._estimate(request, jacobian)
        return Tangents(
            self.num_samples, None, self.seed, self.default_samples, precision=self.precision
        ).estimate(request)


class _Measured(NamedTuple):
    """As in `Templated`, which has a bulk too."""

    mean: Tensor
    table: Tensor
    directions: Tensor
    images: Tensor
    weight: Tensor
    ridge: Tensor
    head: tuple[Covariance, ...]

    def first(self, count: int) -> "_Measured":
        """What fewer directions would have found."""
        table, directions, images = self.table[:, :count, :count], self.directions, self.images
        return self._replace(table=table, directions=directions[:, :count], images=images[:, :count])

    def factors(self, line: Tensor | None) -> Templated:
        """Random directions show the bulk. Without any, it follows the margin, by the `line` if fitted."""
        along = self.table.diagonal(dim1=1, dim2=2)
        bulk = along[:, 1:].mean(1) if along.shape[1] > 1 else along[:, 0]
        if along.shape[1] == 1 and line is not None:
            offset, slope = line.tolist()
            bulk = (offset + slope * bulk.log()).exp().where(bulk != 0, 0)
        return Templated(self.table, bulk, *self[2:])

    def estimate(self, line: Tensor | None) -> Estimate:
        with without_autocast(self.mean.device):
            factors = self.factors(line)
            var = factors.variances().view(self.mean.shape).where(self.mean != -math.inf, 0)
            if self.mean.shape[-1] > _FEW_CLASSES:
                return Estimate(self.mean, var, factors=factors)
            is_live = self.mean.flatten(1) != -math.inf
            return Estimate(self.mean, var, factors.whole().where(is_live[:, None] & is_live[..., None], 0))

    def bulk_sums(self) -> Tensor:
        """Of 1, x, y, x² and xy over the examples, for x = log s and y = log s_bulk."""
        x, y = self.table.diagonal(dim1=1, dim2=2)[:, :2].cpu().double().log().unbind(1)
        terms = torch.stack([torch.ones_like(x), x, y, x * x, x * y], 1)
        return terms[terms.isfinite().all(1)].sum(0)


def fitted_bulk(sums: Tensor) -> Tensor | None:
    """a and b of log s_bulk = a + b·log s, by least squares. Few or like examples leave b near 1."""
    count, x, y, squares, products = sums.tolist()
    if not count:
        return None
    slope = min(max((products - x * y / count + 1) / (squares - x * x / count + 1), 0), 1.5)
    return sums.new_tensor([(y - slope * x) / count, slope])


def _measure(
    form: Form, jacobian: Jacobian, count: int, seed: int, priors: Sequence[float]
) -> list[_Measured]:
    """One sweep with `count` cotangents: under each of the `priors` if the form can, or else its own."""
    mean, product = jacobian.mean, jacobian.last_product()
    logits = widened(mean).flatten(1)
    with without_autocast(mean.device):
        weight = logits.new_zeros(logits.shape[1], 0) if product is None else product.weight.to(logits)
        size = torch.linalg.vector_norm(weight).square() / len(weight)
        ridge = (_RIDGE * size).where(size > 0, 1)
        directions, images = _orthonormal(_directions(logits, count, seed), weight, ridge)
        head = () if product is None else tuple(form.of_product(product))
        head = tuple(x.to(logits) for x in head)

        jacobian.is_last_sweep = True
        cotangents = directions.transpose(0, 1).reshape(count, *mean.shape)
        each: Any = form.covariances(jacobian, cotangents, priors) if priors else None
        each = [form.covariance(jacobian, cotangents)] if each is None else each
        known = sum(x.along(directions) for x in head)
        tables = [x.to(logits) - known for x in each]
    for table in tables:  # Rounding, or a weight that is also an embedding, may leave less than nothing.
        table.diagonal(dim1=1, dim2=2).clamp_min_(0)
    return [_Measured(mean, x, directions, images, weight, ridge, head) for x in tables]


def _directions(logits: Tensor, count: int, seed: int) -> Tensor:
    """[B, K, C]: the margin, and random ones that are the same for every example."""
    top = logits.argmax(1, keepdim=True)
    margin = -logits.scatter(1, top, -math.inf).softmax(1).nan_to_num(0)
    random = normals(logits[0], seed, 0, 0, count)[1:].where(logits[:, None] != -math.inf, 0)
    return torch.cat([margin.scatter_(1, top, 1)[:, None], random], 1)


def _orthonormal(directions: Tensor, weight: Tensor, ridge: Tensor) -> tuple[Tensor, Tensor]:
    """Gram-Schmidt under the template T, and the result times T. A dependent direction becomes zero."""
    pairs = torch.stack([directions, (directions @ weight) @ weight.T + ridge * directions])
    pairs = pairs.double() if has_float64(pairs.device) else pairs
    before = torch.linalg.vecdot(*pairs)
    for k in range(directions.shape[1]):
        own = pairs[:, :, k]
        norm = torch.linalg.vecdot(*own)
        own *= norm.rsqrt().where(norm > 1e-5 * before[:, k], 0)[:, None]
        pairs[:, :, k + 1 :] -= (pairs[0, :, k + 1 :] @ own[1, :, :, None]) * own[:, :, None]
    return pairs[0].to(directions), pairs[1].to(directions)
