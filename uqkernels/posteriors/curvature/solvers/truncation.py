"""How few directions of its features a classifier's last layer needs, by a test on the training sample."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels.engines.jacobians.jacobian import Head
from uqkernels.ops.noise import normals
from uqkernels.posteriors.curvature.evidence import Evidence
from uqkernels.posteriors.curvature.sample import TrainingSample
from uqkernels.posteriors.curvature.solvers.base import Solver
from uqkernels.posteriors.curvature.solvers.direct import Direct, InParameterSpace
from uqkernels.posteriors.forms.base import Form
from uqkernels.posteriors.forms.dense import Dense
from uqkernels.posteriors.forms.truncation import LeadingFeatures
from uqkernels.prediction.covariances import Blocks

# The numbers of directions that are tried. With more than this share of the features, too little is saved.
_WIDTHS = 3, 7, 11, 15, 19, 23, 27, 31, 39, 47, 63, 79, 95, 127
_MOST_SHARE = 0.7
# A calibration may move a prior that the fit has chosen, so these multiples of its precision are tested.
_PRIOR_FACTORS = 10**0.5, 1, 10**-0.5, 0.1, 0.01
# With up to this many weights, the exact covariance costs no more than the calls around it.
_FEW_WEIGHTS = 256
# Against the exact posterior: the least rank correlation of the mutual information, the root mean square of
# the log of its ratio, and the mean divergence of the probabilities in nats.
_RANK_CORRELATION = 0.99
_LOG_RATIO = 0.25
_DIVERGENCE = 1e-3
# A smaller sample cannot show those. It may still confirm an earlier fit's widths, by the last two.
_FEWEST_ROWS = 64
# The pairs of opposite draws of each row's logits.
_DRAWS = 16


class _Statistics(NamedTuple):
    """The logs of each row's expected probabilities, [R, C], and of its mutual information, [R]."""

    probs: Tensor
    information: Tensor

    @classmethod
    def of(cls, form: Form, rows: list[Head]) -> "_Statistics":
        cov = torch.cat([x.joint() for x in map(form.closed_form, rows) if x])
        mean = torch.cat([head.mean for head in rows]).double()
        noise = Blocks(cov.double()).root() @ normals(mean[0], 0, 0, 0, _DRAWS).T
        log_probs = (mean[..., None] + torch.cat([noise, -noise], 2)).log_softmax(1)
        expected = log_probs.logsumexp(2) - math.log(2 * _DRAWS)
        # No term is negative, so the tiny information of a confident row does not cancel.
        ratios = log_probs - expected[..., None]
        information = (expected.exp() * (ratios * ratios.exp() - ratios.expm1()).mean(2)).sum(1)
        return cls(expected, information.clamp_min(1e-30).log())

    def agree_with(self, exact: "_Statistics") -> bool:
        ranks = torch.stack([self.information, exact.information]).argsort(stable=True).argsort()
        return bool(
            (ranks.shape[1] < _FEWEST_ROWS or ranks.double().corrcoef()[0, 1] >= _RANK_CORRELATION)
            and (self.information - exact.information).square().mean() <= _LOG_RATIO**2
            and (exact.probs.exp() * (exact.probs - self.probs)).sum(1).mean() <= _DIVERGENCE
        )


def may_truncate(solver: Solver) -> bool:
    """For a softmax head whose exact covariance, with weights² multiplications, costs more than its model."""
    operator, weights = solver.operator, solver.operator.subspace.size
    is_whole_head = type(solver) is InParameterSpace and operator.subspace.is_head
    if not (is_whole_head and operator.likelihood.couples_outputs and weights > _FEW_WEIGHTS):
        return False
    return weights**2 > sum(x.numel() for x in operator.training.model.module.parameters())


def with_truncation(form: Dense, solver: Direct, evidence: Evidence, sample: TrainingSample) -> Dense:
    """The solver's `form`, with the `widths` that pass under its prior and under some others.

    An update's sample has only the new data. So it keeps at least the widths that passed on the old data.
    """
    rows, earlier = sample.head_rows(), solver.settings.earlier
    fewest_rows = _FEWEST_ROWS if earlier is None else 1
    if form.precision is None or sum(len(head.mean) for head in rows) < fewest_rows:
        return form
    factors = _PRIOR_FACTORS if evidence.precision is None else [1]
    least_widths = [(form.precision * x, 0) for x in factors] if earlier is None else earlier.widths
    leading = LeadingFeatures(solver.curvature(evidence), rows[0].shape)
    untried = [x for x in _WIDTHS if x <= _MOST_SHARE * rows[0].shape[1]]
    widths = []
    for prior, least_width in least_widths:
        untried = [x for x in untried if x >= least_width]
        try:
            exact = form if prior == form.precision else solver.solve(evidence._replace(precision=prior)).form
        except ValueError:  # So low a precision is lost in the curvature's rounding.
            break
        expected = _Statistics.of(exact, rows)
        # A wider prior needs more directions, so the search goes on from the last that passed.
        while untried:
            truncated = replace(form, truncation=leading.truncation(untried[0], prior, form.root))
            if _Statistics.of(truncated.approximation(), rows).agree_with(expected):
                break
            del untried[0]
        if not untried:
            break
        widths.append((prior, untried[0]))
    # The first rank decides, so that rounding cannot give the ranks different posteriors.
    tested = replace(form, widths=sample.data.gathered(widths)[0])
    if tested.width is None:
        return tested
    return replace(tested, truncation=leading.truncation(tested.width, form.precision, form.root))
