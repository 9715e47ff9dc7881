"""The mean loss of the decisions that a threshold on confidence keeps, and an upper bound on it.

Each threshold is a hypothesis, that its risk is too high, which the held-out losses may reject (Learn then
Test: Angelopoulos et al., 2021). The thresholds are tried from the highest down, with a chance δ of any
false rejection. Parts of δ are added at a few places on the way. A rejection passes all that it had on to the
next threshold, and a failure loses it (the fallback procedure: Wiens, 2003).
"""

import math
import warnings
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels._core.locks import cached_property

_MOST_THRESHOLDS = 4096
# The most places at which a part of δ is added, and the least ratio of their counts.
_MOST_STARTS, _START_RATIO = 3, 3
# Squared errors have no upper limit, so their bound needs a sample in which their tails show.
_FEWEST_REAL = 30


@dataclass(frozen=True, eq=False)
class RiskCurve:
    """Measured on held-out data. Each tensor is [M], in float64.

    Attributes:
        thresholds: confidences, from the highest down.
        risks: the mean loss of the decisions at least that confident.
        counts: how many independent decisions are among those. An example gives at most one.
        errors: the sum of their losses.
        squares: for real targets, the sum of their squared losses.
    """

    thresholds: Tensor
    risks: Tensor
    counts: Tensor | None = None
    errors: Tensor | None = None
    squares: Tensor | None = None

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
        order, kept = (
            confidence.cpu().flatten().argsort(descending=True),
            (coverages * loss.numel()).round().long(),
        )
        loss = loss.detach().cpu().double().flatten()[order]
        if not is_real:  # A soft label is one draw of a hard one.
            loss = (
                torch.rand(loss.shape, generator=torch.Generator().manual_seed(0), device="cpu") < loss
            ).double()
        counted = (
            torch.ones_like(loss) if independent is None else independent.cpu().flatten()[order].double()
        )
        sums = [(counted * loss**power).cumsum(0)[kept - 1] for power in range(2 + is_real)]
        return cls(*(x[thinned(len(kept), _MOST_THRESHOLDS)] for x in (thresholds, risks, *sums)))

    def threshold(self, risk: float, confidence: float = 0.9) -> float:
        """The lowest confidence to accept, so that with this `confidence` the mean loss is at most `risk`.

        It is infinite if the data show that of no threshold. A curve without `counts` only estimates it.
        """
        if not 0 < confidence < 1:
            raise ValueError(f"confidence must lie between 0 and 1, as 0.9 does, got {confidence}")
        is_within = within(self.risks, risk)
        if self.counts is None:
            warnings.warn(
                "this calibration was stored without the counts that a bound needs, so the risk is only "
                "estimated. Calibrate again.",
                stacklevel=3,
            )
            return float(self.thresholds.where(is_within, math.inf).min())
        if self.squares is None and risk >= 1:
            return float(self.thresholds[-1])
        if (have := int(self.counts[-1])) < (needed := self._needed(risk, 1 - confidence)):
            warnings.warn(
                f"a risk of {risk:g} with confidence {confidence:g} takes at least {needed:,.0f} independent "
                f"held-out examples, and the calibration had {have:,}. Every decision is withheld.",
                stacklevel=3,
            )
            return math.inf
        if (risk, confidence) not in self._found:
            self._found[risk, confidence] = self._lowest(risk, 1 - confidence)
        return self._found[risk, confidence]

    @cached_property
    def _found(self) -> dict[tuple[float, float], float]:
        return {}

    def _needed(self, risk: float, chance: float) -> float:
        """The fewest decisions that can pass, if none is wrong."""
        if not risk:
            return math.inf
        return _FEWEST_REAL if self.squares is not None else math.ceil(math.log(chance) / math.log1p(-risk))

    def _lowest(self, risk: float, chance: float) -> float:
        assert self.counts is not None
        assert self.errors is not None
        counts, errors, total = self.counts.cpu(), self.errors.cpu(), float(self.counts[-1])
        # The places depend on the counts alone, and not on the losses.
        places = min(1 + int(math.log(total / self._needed(risk, chance), _START_RATIO)), _MOST_STARTS)
        first = self._needed(risk, chance / places)
        starts = [first * (total / first) ** (n / places) for n in range(places)]
        if self.squares is None:
            chances = _binomial_cdf(errors, counts, risk)
        else:
            chances = _gamma_cdf(errors, self.squares.cpu(), counts, risk)
        allowed, lowest = 0.0, math.inf
        for threshold, count, p in zip(
            self.thresholds.tolist(), counts.tolist(), chances.tolist(), strict=True
        ):
            while starts and count >= starts[0]:
                allowed, starts = allowed + chance / places, starts[1:]
            allowed, lowest = (allowed, threshold) if 0 < allowed >= p else (0.0, lowest)
        return lowest


def with_counts(curve: RiskCurve, is_real: bool) -> RiskCurve:
    """A curve of format 1, of independent decisions. Each threshold keeps at least one more of them."""
    counts = torch.arange(1.0, len(curve.risks) + 1, dtype=torch.float64, device=curve.risks.device)
    errors = curve.risks * counts
    if is_real:
        return replace(
            curve,
            counts=counts,
            errors=errors,
            squares=errors.diff(prepend=errors[:1] * 0).square().cumsum(0),
        )
    return replace(curve, counts=counts, errors=(errors - 1e-6).ceil())


def thinned(size: int, most: int) -> Tensor:
    """At most so many indices, with the last. Every one of the first few is among them."""
    if size <= most:
        return torch.arange(size, device="cpu")
    spread = torch.logspace(
        math.log2(most // 8), math.log2(size), most - most // 8, 2, dtype=torch.float64, device="cpu"
    )
    return torch.cat([torch.arange(most // 8, device="cpu"), spread.round().long() - 1]).unique()


def _binomial_cdf(errors: Tensor, counts: Tensor, risk: float) -> Tensor:
    """The chance of so few errors at that risk. Above their expectation it is given as 1."""
    n, e, odds = counts, errors, (1 - risk) / risk
    last = (n + 1).lgamma() - (e + 1).lgamma() - (n - e + 1).lgamma() - e * math.log(odds)
    # Each term follows from the one above it. Those ten standard deviations further down add nothing.
    k = (e[:, None] - torch.arange(20 + int(10 * (risk * n[-1]) ** 0.5), device="cpu")).clamp_min_(0)
    others = (k * odds).div_(n[:, None] + 1 - k).cumprod_(1).sum(1)
    return ((last + n * math.log1p(-risk)).exp() * (1 + others)).where(e < risk * n, 1)


def _gamma_cdf(errors: Tensor, squares: Tensor, counts: Tensor, risk: float) -> Tensor:
    """Likewise for squared errors, whose sum is taken to be gamma, with at most a Gaussian's shape.

    A sample that has missed the tail has both a small mean and a small spread, so the shape is halved.
    """
    spread = (squares - errors.square() / counts).clamp_min(0)
    shape = torch.minimum(counts / 2, (errors.square() / spread).nan_to_num(math.inf)) / 2
    return torch.special.gammainc(shape, shape * errors / (counts * risk)).nan_to_num(1)


def sweep(confidence: Tensor, loss: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Thresholds, risks and coverages, in float64 on the CPU. No threshold can split a tie, so none does."""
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


def within(risks: Tensor, risk: float) -> Tensor:
    if not risk >= 0:
        raise ValueError(f"risk must be at least 0, got {risk}")
    return risks <= risk


# So that an exported program can return it.
torch_internals.register_container(RiskCurve, "uqkernels.RiskCurve")
