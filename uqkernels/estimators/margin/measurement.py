"""The backward passes of "margin", and the covariance of all logits that follows from them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import has_float64, widened, without_autocast
from uqkernels.backends.reference.softmax import MASKED
from uqkernels.engines.jacobians.jacobian import Jacobian
from uqkernels.estimators.margin.directions import DirectionCounts, Directions, directions, whitening
from uqkernels.estimators.margin.template import TemplateCovariance
from uqkernels.posteriors.forms.base import Form
from uqkernels.prediction.covariances import Covariance, Independent
from uqkernels.prediction.estimate import Estimate
from uqkernels.structure.paths import LastProduct, LastSteps

# ρ over the mean diagonal of WWᵀ. It gives the template full rank, also with more classes than features.
_RIDGE = 1e-3
# Up to so many classes, the whole covariance is smaller than its factors, and cheaper to draw from.
_SMALL_COVARIANCE = 32
# The bulk is at least this share of the shift, so that their ratio stays within float32's digits.
_LEAST_BULK = 1e-6


class Measurement(NamedTuple):
    """The covariance along some directions, without the last layer's own share. See `TemplateCovariance`.

    Attributes:
        table: [B, K, K], for the directions that got a pass.
    """

    mean: Tensor
    table: Tensor
    counts: DirectionCounts
    directions: Directions
    weight: Tensor
    ridge: Tensor
    head: tuple[Covariance, ...]
    slopes: Tensor | None

    def first(self, count: int) -> "Measurement":
        """What fewer passes would have found."""
        return self._replace(table=self.table[:, :count, :count], counts=self.counts._replace(passes=count))

    def covariance(self, lines: Tensor | None) -> TemplateCovariance:
        """`lines` are a calibration's, and stand in for the directions that got no pass."""
        count, (_, vectors, images) = self.counts.passes, self.directions
        norms = torch.linalg.vecdot(vectors, images)
        _, bulk, of_shift = self._levels(norms, lines)
        bulk = torch.maximum(bulk, _LEAST_BULK * of_shift)
        # A shift that is larger than the template expects becomes part of the template.
        shift = ((of_shift / bulk - 1) * norms[:, -1]).where(of_shift > bulk, 0)

        is_shift_fitted = (
            lines is not None and len(lines) > 2 and count <= self.counts.ranked + self.counts.random
        )
        wide = torch.float64 if has_float64(vectors.device) else vectors.dtype
        vectors, images = (
            (torch.cat([x[:, :count], x[:, -1:]], 1) if is_shift_fitted else x[:, :count]).to(wide)
            for x in (vectors, images)
        )
        images = images + shift[:, None, None] * vectors.sum(2, keepdim=True)
        turn = whitening(vectors @ images.mT)
        table = turn[:, :count, :count] @ self.table.to(wide) @ turn[:, :count, :count].mT
        if is_shift_fitted:  # One that is smaller counts as measured.
            table = F.pad(table, (0, 1, 0, 1))
            table[:, -1, -1] = torch.minimum(of_shift, bulk)
        table, vectors, images = (x.to(bulk.dtype) for x in (table, turn @ vectors, turn @ images))
        is_live = ~(self.mean.flatten(1) <= MASKED)  # A NaN stays.
        return TemplateCovariance(
            table, bulk, shift, vectors, images, self.weight, self.ridge, self.head, is_live, self.slopes
        )

    def estimate(self, lines: Tensor | None) -> Estimate:
        with without_autocast(self.mean.device):
            covariance = self.covariance(lines)
            var = covariance.variances().view(self.mean.shape)
            if self.mean.shape[-1] > _SMALL_COVARIANCE:
                return Estimate(self.mean, var, factors=covariance)
            return Estimate(self.mean, var, covariance.whole())

    def sums(self) -> Tensor:
        """[2, 5], for `fitted_lines`: those of 1, x, y, x² and xy over the examples.

        x is the logarithm of the margin's level. y is that of the bulk's, and then that of the shift's.
        """
        norms = torch.linalg.vecdot(self.directions.vectors, self.directions.images)
        logs = torch.stack(self._levels(norms, None)).cpu().double().log()
        x, y = logs[:1].expand(2, -1), logs[1:]
        terms = torch.stack([torch.ones_like(x), x, y, x * x, x * y], 2)
        return terms.where(terms.isfinite().all(2, keepdim=True), 0).sum(1)

    def _levels(self, norms: Tensor, lines: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The variance over the template's, [B]: along the margin, in the bulk, and along the shift."""
        ranked, random, count, _ = self.counts
        is_used = norms[:, :count] > 0
        levels = (self.table.diagonal(dim1=1, dim2=2) / norms[:, :count]).where(is_used, 0)
        margin = levels[:, 0]
        numbers = [] if lines is None else lines.tolist()
        fitted = [_on_line(margin, *line) for line in zip(numbers[::2], numbers[1::2], strict=True)]

        bulk = fitted[0] if fitted else margin
        if random and count > ranked:
            used = is_used[:, ranked : ranked + random].sum(1)
            bulk = (levels[:, ranked : ranked + random].sum(1) / used).where(used > 0, bulk)
        if count > ranked + random:
            # Without random directions the ranked ones cover all differences, and only the shift is left.
            return margin, bulk if random else levels[:, -1], levels[:, -1]
        return margin, bulk, fitted[1] if len(fitted) > 1 else bulk


def measure(
    form: Form,
    jacobian: Jacobian,
    steps: LastSteps,
    counts: DirectionCounts,
    seed: int,
    priors: Sequence[float],
) -> list[Measurement]:
    """One sweep: under each of the `priors` if the form can, or else under its own."""
    mean, product, count = jacobian.mean, steps.product, counts.passes
    logits = widened(mean).flatten(1)
    with without_autocast(mean.device):
        slopes = None if steps.slopes is None else steps.slopes.to(logits)
        weight = logits.new_zeros(logits.shape[1], 0) if product is None else product.weight.to(logits)
        size = torch.linalg.vector_norm(weight).square() / len(weight)
        ridge = (_RIDGE * size).where(size > 0, 1)
        found = directions(logits, slopes, weight, ridge, counts, seed)
        head = () if product is None else _last_layer_terms(form, product, logits)

        jacobian = jacobian.releasing()
        cotangents = found.cotangents[:, :count].transpose(0, 1).reshape(count, *mean.shape)
        each = form.covariances(jacobian, cotangents, priors) if priors else None
        totals = [form.covariance(jacobian, cotangents)] if each is None else list(each)
        of_head = sum(x.along(found.vectors[:, :count]) for x in head)
        tables = [x.to(logits) - of_head for x in totals]
    # Rounding, or a weight that is also an embedding, may leave a variance below zero.
    is_diagonal = torch.eye(count, dtype=torch.bool, device=logits.device)
    tables = [x.clamp_min(0).where(is_diagonal, x) for x in tables]
    return [Measurement(mean, x, counts, found, weight, ridge, head, slopes) for x in tables]


def _last_layer_terms(form: Form, product: LastProduct, like: Tensor) -> tuple[Covariance, ...]:
    """What the last layer's own weight and bias add, if they are independent of the other parameters."""
    blocks = form.independent_blocks()
    if blocks is None:
        return ()
    terms = [blocks[name].of_product(x) for name, x in product.features.items()]
    if len(terms) == 2 and form.independent() is not None:
        terms = [Independent(terms[0].table + terms[1].table)]
    return tuple(x.of_outputs(product.classes).to(like) for x in terms)


def fitted_lines(sums: Tensor) -> Tensor:
    """a and b of y = a + b·x by least squares, for the bulk and then for the shift, from `Measurement.sums`.

    Few or like examples leave b near 1. A level that was zero in every example stays zero.
    """
    lines: list[float] = []
    for count, x, y, squares, products in sums.tolist():
        if not count:
            lines += [-math.inf, 0]
            continue
        slope = (products - x * y / count + 1) / (squares - x * x / count + 1)
        slope = min(max(slope, 0), 1.5)
        lines += [(y - slope * x) / count, slope]
    return sums.new_tensor(lines)


def _on_line(margin: Tensor, offset: float, slope: float) -> Tensor:
    return (offset + slope * margin.log()).exp().where(margin != 0, 0)
