"""The backward passes of "margin", and the covariance of all logits that follows from them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.precision import widened, without_autocast
from uqkernels.backends.interface.softmax import FEW_CLASSES, FEW_DIRECTIONS
from uqkernels.backends.reference.softmax import MASKED
from uqkernels.backends.reference.softmax.directions import Directions, directions
from uqkernels.backends.reference.softmax.template import fit_template, levels, without_head
from uqkernels.engines.jacobians.jacobian import Jacobian
from uqkernels.estimators.margin.template import TemplateCovariance
from uqkernels.ops.noise import normals
from uqkernels.ops.softmax import margin_covariance, margin_directions
from uqkernels.posteriors.forms.base import Form
from uqkernels.prediction.covariances import Covariance, Independent
from uqkernels.prediction.estimate import Estimate
from uqkernels.structure.paths import LastProduct, LastSteps


class DirectionCounts(NamedTuple):
    """How many directions there are of each kind. The first `passes` of them get a backward pass.

    Attributes:
        is_varied: whether the random directions differ between examples, so that a fit averages over many.
    """

    ranked: int
    random: int
    passes: int
    is_varied: bool = False

    def every(self) -> "DirectionCounts":
        """With a pass for each direction, the shift too."""
        return self._replace(passes=self.ranked + self.random + 1)


class Measurement(NamedTuple):
    """The covariance along some directions, without the last layer's own share. See `TemplateCovariance`.

    Attributes:
        table: [B, K, K], for the directions that got a pass.
    """

    mean: Tensor
    table: Tensor
    ranked: int
    directions: Directions
    weight: Tensor
    head: tuple[Covariance, ...]
    slopes: Tensor | None

    def first(self, count: int) -> "Measurement":
        """What fewer passes would have found."""
        return self._replace(table=self.table[:, :count, :count])

    def covariance(self, lines: Tensor | None) -> TemplateCovariance:
        """`lines` are a calibration's, and stand in for the directions that got no pass."""
        fit = fit_template(self.table, self.directions, self.ranked, _numbers(lines))
        is_live = ~(self.mean.flatten(1) <= MASKED)  # A NaN stays.
        return TemplateCovariance(*fit, self.weight, self.directions.ridge, self.head, is_live, self.slopes)

    def estimate(self, lines: Tensor | None) -> Estimate:
        with without_autocast(self.mean.device):
            covariance = self.covariance(lines)
            var = covariance.variances().view(self.mean.shape)
            if self.mean.shape[-1] > FEW_CLASSES:
                return Estimate(self.mean, var, factors=covariance)
            return Estimate(self.mean, var, covariance.whole())

    def sums(self) -> Tensor:
        """[2, 5], for `fitted_lines`: those of 1, x, y, x² and xy over the examples.

        x is the logarithm of the margin's level. y is that of the bulk's, and then that of the shift's.
        """
        norms = torch.linalg.vecdot(self.directions.vectors, self.directions.images)
        logs = torch.stack(levels(self.table, norms, self.ranked, ())).cpu().double().log()
        x, y = logs[:1].expand(2, -1), logs[1:]
        terms = torch.stack([torch.ones_like(x), x, y, x * x, x * y], 2)
        return terms.where(terms.isfinite().all(2, keepdim=True), 0).sum(1)


def measured_estimate(
    form: Form, jacobian: Jacobian, steps: LastSteps, counts: DirectionCounts, seed: int, lines: Tensor | None
) -> Estimate:
    """With a few classes, one kernel runs before the sweep and one after it."""
    if counts.passes <= counts.ranked:  # No random direction gets a pass, so none matters.
        counts = counts._replace(random=0)
    mean = jacobian.mean
    if mean.shape[-1] > FEW_CLASSES or counts.every().passes > FEW_DIRECTIONS:
        return measure(form, jacobian, steps, counts, seed, ())[0].estimate(lines)

    with without_autocast(mean.device):
        logits, slopes, weight, draws, terms = _operands(form, mean, steps, counts, seed)
        cotangents = margin_directions(logits, slopes, weight, draws, counts.ranked, counts.passes)
        table = form.covariance(jacobian.releasing(), cotangents.view(counts.passes, *mean.shape))
        tables = [x.table if len(terms) == 1 and isinstance(x, Independent) else x.whole() for x in terms]
        head = sum(tables[1:], tables[0]) if tables else None
        var, cov = margin_covariance(
            logits, slopes, weight, draws, table, head, counts.ranked, _numbers(lines)
        )
    return Estimate(mean, var if mean.dim() == 2 else var.view(mean.shape), cov)


def measure(
    form: Form,
    jacobian: Jacobian,
    steps: LastSteps,
    counts: DirectionCounts,
    seed: int,
    priors: Sequence[float],
) -> list[Measurement]:
    """One sweep: under each of the `priors` if the form can, or else under its own."""
    mean, count = jacobian.mean, counts.passes
    with without_autocast(mean.device):
        logits, slopes, weight, draws, head = _operands(form, mean, steps, counts, seed)
        weight = weight.to(logits)
        found = directions(logits, slopes, weight, draws, counts.ranked)

        jacobian = jacobian.releasing()
        cotangents = found.cotangents[:, :count].transpose(0, 1).reshape(count, *mean.shape)
        each = form.covariances(jacobian, cotangents, priors) if priors else None
        totals = [form.covariance(jacobian, cotangents)] if each is None else list(each)
        of_head = sum(x.along(found.vectors[:, :count]) for x in head)
    tables = [without_head(x.to(logits), of_head) for x in totals]
    return [Measurement(mean, x, counts.ranked, found, weight, head, slopes) for x in tables]


def _operands(
    form: Form, mean: Tensor, steps: LastSteps, counts: DirectionCounts, seed: int
) -> tuple[Tensor, Tensor | None, Tensor, Tensor | None, tuple[Covariance, ...]]:
    """The logits, the slopes, the last weight, the draws of the random directions, and the head's terms."""
    logits, classes = widened(mean).flatten(1), mean.shape[-1]
    slopes = None if steps.slopes is None else steps.slopes.to(logits).expand_as(logits)
    draws = normals(logits[0], seed, 0, 1, counts.random) if counts.random else None
    if draws is not None and counts.is_varied:
        turns = logits.argmax(1, keepdim=True) + 3 * logits.argmin(1, keepdim=True)
        draws = draws[:, (torch.arange(classes, device=logits.device) + turns) % classes].transpose(0, 1)
    if steps.product is None:
        return logits, slopes, logits.new_zeros(classes, 0), draws, ()
    return logits, slopes, steps.product.weight, draws, _last_layer_terms(form, steps.product, logits)


def _numbers(lines: Tensor | None) -> list[float]:
    return [] if lines is None else lines.tolist()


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
