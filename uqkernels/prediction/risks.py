"""The share of errors among the decisions that a threshold on confidence keeps, and an upper bound on it.

Each threshold is a hypothesis, that its risk is too high, which the held-out losses may reject (Learn then
Test: Angelopoulos et al., 2021). The thresholds are tried from the highest down, with a chance δ of any
false rejection. Parts of δ are added at a few places on the way. A rejection passes all that it had on to the
next threshold, and a failure loses it (the fallback procedure: Wiens, 2003).
"""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from uqkernels._core import migrations, torch_internals
from uqkernels._core.locks import cached_property

_MOST_THRESHOLDS = 4096
# The most places at which a part of δ is added, and the least ratio of their counts.
_MOST_STARTS, _START_RATIO = 3, 3
# A real target's error is stored in a sorted group of at least so many, and rounded to so many bits. That way
# nobody can compute a held-out target from its input.
_FEWEST_TOGETHER, _ERROR_BITS = 8, 7

NEEDS_TOLERANCE = (
    "for real targets, abstain needs a tolerance: abstain(0.1, tolerance=0.5) lets at most 10% of the "
    "answers miss by more than 0.5. No sample can bound a mean squared error, as it may lack the outliers"
)


@dataclass(frozen=True, eq=False)
class RiskCurve:
    """Measured on held-out data. The tensors are in float64, and [M] for M thresholds.

    Attributes:
        thresholds: confidences, from the highest down.
        risks: the mean loss of the decisions at least that confident.
        counts: how many independent decisions are among those. An example gives at most one.
        errors: for classes and labels, how many of them are wrong.
        squares: held by the curves of real targets in files of format 2. Nothing reads it.
        residuals: [N], for real targets: the absolute errors of the independent decisions, rounded up. The
            first `counts[m]` of them are those that threshold m keeps.
        chance_factor: multiplies the chance of a false rejection that the tests may spend. None means 1.
    """

    thresholds: Tensor
    risks: Tensor
    counts: Tensor | None = None
    errors: Tensor | None = None
    squares: Tensor | None = None
    residuals: Tensor | None = None
    chance_factor: float | None = None

    @classmethod
    def fit(
        cls, confidence: Tensor, loss: Tensor, *, independent: Tensor | None = None, is_real: bool = False
    ) -> "RiskCurve":
        """From tensors of one shape, with an element per decision.

        Args:
            loss: the chance that a decision is wrong, or if `is_real`, its squared error.
            independent: which decisions a bound may rest on. The default is all.
        """
        thresholds, risks, coverages = sweep(confidence, loss)
        order = confidence.cpu().flatten().argsort(descending=True, stable=True)
        loss = loss.detach().cpu().double().flatten()[order]
        is_counted = torch.ones_like(loss, dtype=torch.bool)
        if independent is not None:
            is_counted = independent.cpu().flatten()[order]
        last_kept = (coverages * len(loss)).round().long() - 1
        counts = is_counted.double().cumsum(0)[last_kept]
        chosen = thinned(len(thresholds), _MOST_THRESHOLDS)
        if is_real:
            chosen = chosen[_group_ends(counts[chosen].tolist())]
            residuals = _blurred(loss[is_counted].sqrt(), counts[chosen])
            return cls(thresholds[chosen], risks[chosen], counts[chosen], residuals=residuals)
        # A soft label counts as one draw of a hard one.
        is_wrong = torch.rand(loss.shape, generator=torch.Generator().manual_seed(0), device="cpu") < loss
        errors = (is_counted & is_wrong).double().cumsum(0)[last_kept]
        return cls(thresholds[chosen], risks[chosen], counts[chosen], errors[chosen])

    def threshold(self, risk: float, confidence: float = 0.9, tolerance: float | None = None) -> float:
        """The lowest confidence to accept, so that with this `confidence` at most `risk` of the answers err.

        A real target's answer errs if it misses by more than `tolerance`. The threshold is infinite if the
        data show the bound for none.
        """
        if not 0 < confidence < 1:
            raise ValueError(f"confidence must lie between 0 and 1, as 0.9 does, got {confidence}")
        check_risk(risk)
        tolerance = None if tolerance is None else float(tolerance)
        key = risk, confidence, tolerance
        if key in self._found:
            return self._found[key]
        counts, errors = self._counts_and_errors(tolerance)
        if risk >= 1:
            return float(self.thresholds[-1])
        chance = (1 - confidence) * float(self.chance_factor or 1)
        have, needed = int(counts[-1]), _needed(risk, chance)
        if have < needed:
            warnings.warn(
                f"a risk of {risk:g} with confidence {confidence:g} takes at least {needed:,.0f} independent "
                f"held-out examples, and the calibration had {have:,}. Every decision is withheld. One "
                "input's tokens count as one example, as does a batch whose rows cannot be told apart.",
                stacklevel=4,
            )
            return math.inf
        self._found[key] = self._lowest(counts, errors, risk, chance)
        return self._found[key]

    def _threshold_of_single_decisions(self, *options: Any) -> float:
        """`threshold` for a curve without counts, where each example is one class or one label."""
        return migrations.with_counts(self).threshold(*options)

    @cached_property
    def _found(self) -> dict[tuple, float]:
        """The thresholds that were asked for."""
        return {}

    def _counts_and_errors(self, tolerance: float | None) -> tuple[Tensor, Tensor]:
        if self.residuals is None or self.counts is None:
            if self.counts is None or self.errors is None or self.squares is not None:
                raise ValueError(
                    "this calibration is from an earlier release, which did not store what this bound needs. "
                    "Call predictor.calibrate(loader) again"
                )
            if tolerance is not None:
                raise ValueError("tolerance is for real targets. A class or a label is either right or wrong")
            return self.counts.cpu(), self.errors.cpu()
        if tolerance is None:
            raise ValueError(NEEDS_TOLERANCE)
        if not tolerance >= 0:
            raise ValueError(f"tolerance must be at least 0, got {tolerance}")
        counts = self.counts.cpu()
        misses = F.pad((self.residuals.cpu() > tolerance).double().cumsum(0), (1, 0))
        return counts, misses[counts.long()]

    def _lowest(self, counts: Tensor, errors: Tensor, risk: float, chance: float) -> float:
        """The lowest threshold that the tests accept. `chance` is δ."""
        # The starts, where parts of δ are added, depend on the counts alone and not on the losses.
        total = float(counts[-1])
        places = min(1 + int(math.log(total / _needed(risk, chance), _START_RATIO)), _MOST_STARTS)
        first = _needed(risk, chance / places)
        starts = [first * (total / first) ** (n / places) for n in range(places)]
        p_values = _binomial_cdf(errors, counts, risk).tolist()
        allowed, lowest = 0.0, math.inf
        for threshold, count, p in zip(self.thresholds.tolist(), counts.tolist(), p_values, strict=True):
            while starts and count >= starts[0]:
                allowed += chance / places
                del starts[0]
            if allowed > 0 and p <= allowed:
                lowest = threshold
            else:
                allowed = 0.0
        return lowest


def _needed(risk: float, chance: float) -> float:
    """The fewest decisions that can pass, if none is wrong."""
    return math.ceil(math.log(chance) / math.log1p(-risk)) if risk else math.inf


def _group_ends(counts: list[float]) -> list[int]:
    """The thresholds to keep, so that each adds at least `_FEWEST_TOGETHER` decisions to the one before."""
    ends, previous = [], 0.0
    for n, count in enumerate(counts):
        if previous + _FEWEST_TOGETHER <= count <= counts[-1] - _FEWEST_TOGETHER:
            ends.append(n)
            previous = count
    return [*ends, len(counts) - 1]


def _blurred(residuals: Tensor, counts: Tensor) -> Tensor:
    """Rounded up, and sorted within the group that each threshold adds."""
    mantissa, exponent = residuals.frexp()
    rounded = ((mantissa * 2**_ERROR_BITS).ceil() / 2**_ERROR_BITS) * exponent.double().exp2()
    return torch.cat([group.sort().values for group in rounded.tensor_split(counts[:-1].long())])


def thinned(size: int, most: int) -> Tensor:
    """At most `most` indices below `size`: all of the first few, and then ever fewer, up to the last."""
    if size <= most:
        return torch.arange(size, device="cpu")
    spread = torch.logspace(
        math.log2(most // 8), math.log2(size), most - most // 8, 2, dtype=torch.float64, device="cpu"
    )
    return torch.cat([torch.arange(most // 8, device="cpu"), spread.round().long() - 1]).unique()


def _binomial_cdf(errors: Tensor, counts: Tensor, risk: float) -> Tensor:
    """The chance of so few errors at that risk. Above their expectation it is given as 1."""
    odds = (1 - risk) / risk
    log_ways = (counts + 1).lgamma() - (errors + 1).lgamma() - (counts - errors + 1).lgamma()
    of_exactly = (log_ways - errors * math.log(odds) + counts * math.log1p(-risk)).exp()
    # The chance of k − 1 errors follows from that of k. Ten standard deviations further down it is nil.
    terms = 20 + int(10 * (risk * counts[-1]) ** 0.5)
    k = (errors[:, None] - torch.arange(terms, device="cpu")).clamp_min_(0)
    of_fewer = (k * odds).div_(counts[:, None] + 1 - k).cumprod_(1).sum(1)
    return (of_exactly * (1 + of_fewer)).where(errors < risk * counts, 1)


def sweep(confidence: Tensor, loss: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Thresholds, risks and coverages, in float64 on the CPU. Tied decisions share one threshold."""
    if confidence.shape != loss.shape or not loss.numel():
        raise ValueError(
            f"confidence and loss need one shape, not empty: {list(confidence.shape)}, {list(loss.shape)}"
        )
    confidence, loss = (x.detach().cpu().double().flatten() for x in (confidence, loss))
    if confidence.isnan().any() or not loss.isfinite().all():
        raise ValueError("confidence has NaN, or loss is not finite. Leave out decisions that have no target")
    ordered, order = confidence.sort(descending=True)
    thresholds, counts = ordered.unique_consecutive(return_counts=True)
    kept = counts.cumsum(0)
    return thresholds, loss[order].cumsum(0)[kept - 1] / kept, kept.double() / len(loss)


def check_risk(risk: float) -> None:
    if not risk >= 0:
        raise ValueError(f"risk must be at least 0, got {risk}")


# So that an exported program can return it.
torch_internals.register_container(RiskCurve, "uqkernels.RiskCurve")
