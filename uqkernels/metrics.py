"""Scores of predictions against targets.

Arguments are tensors, arrays or lists. Each score is a mean over decisions, computed in float64 on the CPU.
Targets take the forms that `Prediction` takes, and missing ones are left out. With `multilabel=True`,
each element of `probs` is the probability of a label of its own.

`probs` may have any layout, such as [B, C, H, W]. Its classes are in the dimension that the targets leave out
and that sums to one. Where several dimensions do both, `class_dim` names it.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels.prediction.likelihoods import (
    Classification,
    Likelihood,
    Multilabel,
    Regression,
    as_tensor,
    normal_log_prob,
    with_classes_last,
)
from uqkernels.prediction.risks import check_risk, sweep

__all__ = [
    "Reliability",
    "accuracy",
    "aurc",
    "auroc",
    "brier",
    "coverage_at_risk",
    "crps",
    "ece",
    "gaussian_nll",
    "interval_coverage",
    "nll",
    "reliability",
    "risk_coverage",
    "rmse",
    "varroc",
]


class Reliability(NamedTuple):
    """For each bin that is not empty: its mean confidence, its accuracy, and its share of the decisions."""

    confidence: Tensor
    accuracy: Tensor
    share: Tensor


def accuracy(probs: Any, targets: Any, *, multilabel: bool = False, class_dim: int | None = None) -> float:
    """The share of decisions whose likeliest answer is right."""
    return _mean(_top(*_answers(probs, targets, multilabel, class_dim))[1])


def nll(probs: Any, targets: Any, *, multilabel: bool = False, class_dim: int | None = None) -> float:
    """The negative log-likelihood, in nats. A target of probability 0 makes it infinite."""
    probs, truth = _answers(probs, targets, multilabel, class_dim)
    return -_mean(truth.xlogy(probs).sum(1))


def brier(probs: Any, targets: Any, *, multilabel: bool = False, class_dim: int | None = None) -> float:
    """The squared error of the probabilities: summed over classes (0 to 2), or of a label (0 to 1)."""
    probs, truth = _answers(probs, targets, multilabel, class_dim)
    return _mean((probs - truth).square().sum(1)) / (2 if multilabel else 1)


def reliability(
    probs: Any, targets: Any, *, bins: int = 15, multilabel: bool = False, class_dim: int | None = None
) -> Reliability:
    """Groups decisions by their top probability, in equal bins that include their upper edge."""
    if not isinstance(bins, int) or bins < 1:
        raise ValueError(f"bins must be a whole number of at least 1, got {bins!r}")
    confidence, right = _top(*_answers(probs, targets, multilabel, class_dim))
    _, index, counts = (confidence * bins).ceil().unique(return_inverse=True, return_counts=True)
    shares = counts.double() / len(index)
    return Reliability(index.bincount(confidence) / counts, index.bincount(right) / counts, shares)


def ece(
    probs: Any, targets: Any, *, bins: int = 15, multilabel: bool = False, class_dim: int | None = None
) -> float:
    """The expected calibration error: the mean gap between confidence and accuracy in `reliability`."""
    table = reliability(probs, targets, bins=bins, multilabel=multilabel, class_dim=class_dim)
    return float((table.confidence - table.accuracy).abs() @ table.share)


def rmse(mean: Any, targets: Any) -> float:
    """The root of the mean squared error."""
    mean = _numbers("mean", mean)
    mean, targets = _counted(Regression(), mean, targets)
    return math.sqrt(_mean((mean - targets).square()))


def gaussian_nll(mean: Any, var: Any, targets: Any, *, mixture: bool = False) -> float:
    """The negative log density, with its constant. `var` is the whole predictive variance, noise included.

    With `mixture=True`, the first dimension of `mean` and `var` holds Gaussians of equal weight.
    """
    mean, var, targets = _gaussians(mean, var, targets, mixture)
    if not var.all():
        raise ValueError("var must be above 0 for a density: add the observation noise")
    return math.log(len(mean)) - _mean(normal_log_prob(targets, mean, var).logsumexp(0))


def crps(mean: Any, var: Any, targets: Any, *, mixture: bool = False) -> float:
    """The continuous ranked probability score, E|X − y| − ½ E|X − X′|. Arguments are as in `gaussian_nll`."""
    mean, var, targets = _gaussians(mean, var, targets, mixture)
    # Two draws come from one component, or from each pair of components in either order.
    count = len(mean)
    between = count * _mean(var.sqrt()) * 2 / math.pi**0.5
    for n in range(1, count):
        between += 2 * n * _mean_absolute(mean[:n] - mean[n], var[:n] + var[n])
    return _mean_absolute(mean - targets, var) - between / (2 * count**2)


def interval_coverage(low: Any, high: Any, targets: Any) -> float:
    """The share of targets from `low` to `high`, both included."""
    low, high = _numbers("low", low), _numbers("high", high)
    if low.shape != high.shape or (low > high).any():
        raise ValueError("low and high must have one shape, and low must not exceed high")
    low, _ = _counted(Regression(), low, targets)
    high, targets = _counted(Regression(), high, targets)
    return _mean((low <= targets) & (targets <= high))


def risk_coverage(confidence: Any, loss: Any) -> tuple[Tensor, Tensor]:
    """For each threshold on confidence, from the highest down: the kept decisions' mean loss and share."""
    return sweep(as_tensor(confidence), as_tensor(loss))[1:]


def coverage_at_risk(confidence: Any, loss: Any, risk: float) -> float:
    """The largest share that a threshold keeps at a mean loss of at most `risk`.

    The threshold is the best one for this data. One fitted elsewhere, as in `abstain`, does no better.
    """
    check_risk(risk)
    risks, coverage = risk_coverage(confidence, loss)
    return float(coverage.where(risks <= risk, 0).max())


def aurc(confidence: Any, loss: Any) -> float:
    """The area under the risk-coverage curve. Tied decisions enter together."""
    risks, coverage = risk_coverage(confidence, loss)
    return float(risks @ coverage.diff(prepend=coverage.new_zeros(1)))


def auroc(inside: Any, outside: Any) -> float:
    """The chance that an example from `outside` the distribution has more uncertainty than one from `inside`.

    Both hold an uncertainty for each example, such as its entropy. A tie counts half.
    """
    inside = _numbers("inside", inside).flatten().sort().values
    outside = _numbers("outside", outside).flatten()
    below = torch.searchsorted(inside, outside) + torch.searchsorted(inside, outside, right=True)
    return _mean(below) / (2 * len(inside))


def varroc(inside: Any, outside: Any, *, class_dim: int | None = None) -> float:
    """`auroc` of the softmax's variance, summed over classes. Both are `Prediction.probs_var()`.

    Variances do not show which dimension holds the classes, so with several that could, name `class_dim`.
    """
    totals = []
    for name, values in ("inside", inside), ("outside", outside):
        var = _numbers(name, values)
        if var.ndim < 2 or (var < 0).any() or (var > 0.5).any():
            raise ValueError(f"{name} must be variances of probabilities [N, ..., classes], from probs_var()")
        dims = _named(class_dim, var) or [dim for dim in range(1, var.ndim) if var.shape[dim] > 1] or [-1]
        if len(dims) > 1:
            raise ValueError(
                f"the classes of {name} {list(var.shape)} could be in any of the dimensions {dims}. Name "
                "theirs: class_dim=-1 for [B, T, classes], or class_dim=1 for [B, classes, H, W]"
            )
        totals.append(var.sum(dims[0]))
    return auroc(*totals)


def _numbers(name: str, values: Any) -> Tensor:
    tensor = as_tensor(values).detach().cpu().double()
    if not tensor.numel() or tensor.isnan().any():
        raise ValueError(f"{name} must not be empty or hold NaN")
    return tensor


def _mean(values: Tensor) -> float:
    return float(values.double().mean())


def _answers(values: Any, targets: Any, multilabel: bool, class_dim: int | None) -> tuple[Tensor, Tensor]:
    """The predicted and the true probability of each answer, both [decisions, answers]."""
    probs = _numbers("probs", values)
    if (probs < 0).any() or (probs > 1).any():
        raise ValueError("probs must lie from 0 to 1. If these are logits, pass prediction.probs()")
    if multilabel:
        probs, targets = _counted(Multilabel(), probs, targets)
        return torch.stack([1 - probs, probs], 1), torch.stack([1 - targets, targets], 1)
    probs, labels = _rows_of_classes(probs, as_tensor(targets), class_dim)
    if labels.is_floating_point():
        return probs, labels
    return probs, torch.zeros_like(probs).scatter_(1, labels[:, None], 1.0)


def _rows_of_classes(probs: Tensor, targets: Tensor, class_dim: int | None) -> tuple[Tensor, Tensor]:
    """[decisions, classes], and the class number or the soft label of each decision."""
    kind = Classification()
    dims = _named(class_dim, probs) or kind.class_dims(probs.shape, targets) or [-1]
    readings = {
        dim: _counted(kind, probs.movedim(dim, -1), with_classes_last(targets, probs.shape, dim))
        for dim in dims
    }
    errors = {dim: float((rows.sum(1) - 1).abs().max()) for dim, (rows, _) in readings.items()}
    # The wide slack is for probabilities that were once rounded to bfloat16. It is the second choice, because
    # it would also accept a wrong dimension of nearly uniform probabilities.
    slack = 1e-5 if min(errors.values()) <= 1e-5 else 0.01
    found = [dim for dim in dims if errors[dim] <= slack]
    if not found:
        raise ValueError(
            f"probs {list(probs.shape)} must sum to 1 over the classes, which for targets "
            f"{list(targets.shape)} are in dimension {' or '.join(map(str, dims))}. If these are logits, "
            "pass prediction.probs(). For several labels per example, pass multilabel=True"
        )
    first, *others = (readings[dim] for dim in found)
    if not all(all(map(torch.equal, first, other)) for other in others):
        raise ValueError(
            f"the classes of probs {list(probs.shape)} could be in any of the dimensions {found}, as each "
            "fits the targets and sums to 1. Name theirs with class_dim="
        )
    return first


def _named(class_dim: int | None, like: Tensor) -> list[int]:
    """The user's `class_dim`, checked, as a list of the dimensions to try. It is empty for None."""
    if class_dim is not None and class_dim not in (*range(1 - like.ndim, 0), *range(1, like.ndim)):
        raise ValueError(
            f"class_dim must be a dimension of {list(like.shape)} but the first, got {class_dim!r}"
        )
    return [] if class_dim is None else [class_dim]


def _counted(kind: Likelihood, values: Tensor, targets: Any) -> tuple[Tensor, Tensor]:
    """The values and the targets of the decisions that have a target."""
    targets = kind.targets(values, targets).detach()
    counted = kind.counted(targets)
    if not counted.any():
        raise ValueError("every target is -100 or NaN, so there is nothing to score")
    return values[counted], targets[counted]


def _top(probs: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    """The predicted and the true probability of the likeliest answer."""
    confidence, index = probs.max(1)
    return confidence, truth.gather(1, index[:, None])[:, 0]


def _gaussians(mean: Any, var: Any, targets: Any, mixture: bool) -> tuple[Tensor, Tensor, Tensor]:
    mean, var = _numbers("mean", mean), _numbers("var", var)
    if var.shape not in (mean.shape, ()) or (var < 0).any():
        raise ValueError(f"var must not be negative, and be one number or of mean's shape {list(mean.shape)}")
    mean = mean if mixture else mean[None]
    counted = Regression().counted(Regression().targets(mean[0], targets))
    return mean[:, counted], var.expand_as(mean)[:, counted], _counted(Regression(), mean[0], targets)[1]


def _mean_absolute(mean: Tensor, var: Tensor) -> float:
    """The mean of E|X| for X ~ N(mean, var)."""
    t = (mean / (2 * var).sqrt()).where(mean != 0, 0)
    return _mean(mean * t.erf() + (2 * var / math.pi).sqrt() * (-t.square()).exp())
