"""Raising a prior precision until the error bars no longer spoil the model's own predictions.

The marginal likelihood takes ‖θ‖² as a measure of what the data have taught. A pretrained network owes most
of that to other data, and the prior then comes out far too wide. The harm is the rise in NLL on a probe of
the training data, against its labels and against the model's own probabilities.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.memory import parts
from uqkernels._core.precision import widened
from uqkernels.curvature.linear_model import LinearBatch
from uqkernels.curvature.probe import Probe, as_rows, wanted_rows
from uqkernels.forms.base import Form
from uqkernels.forms.kronecker import Kronecker
from uqkernels.jacobians.jacobian import Head
from uqkernels.likelihoods import Likelihood
from uqkernels.ops.noise import normals

# Held-out NLL may rise by the larger of so many nats and this share.
_NATS, _SHARE = 0.02, 0.05
# On the probe, the evidence's choice may use the first part of that, and a raised one the second.
_KEPT, _RAISED = 0.9, 0.75
# A row's variance, had it been left out of the curvature, is 1/(1 − leverage) times as large.
_MOST_LEVERAGE = 0.9
# Weights are drawn so often, unless an example has no more outputs. Outputs are drawn up to four times that.
_DRAWS = 16
# The search ends once the variances could grow by no more than e^_SLACK, or after so many forms.
_SLACK, _TRIALS = 0.5, 10


def harmless_precision(start: float, form_at: Callable[[float], Form], probe: Probe) -> float:
    """`start`, or else about the least precision above it that does no harm."""
    low, high, x, previous = math.log(start), math.inf, math.log(start), None
    kept: dict[int, Tensor] = {}
    for trial in range(_TRIALS):
        precision = math.exp(x) if trial else start
        room = probe.agreed(_room(list(_samples(form_at(precision), probe, kept)), is_raised=trial > 0))
        if room >= 0 and (not trial or room <= _SLACK):
            return precision
        low, high = (low, x) if room >= 0 else (x, high)
        if high - low <= _SLACK:
            break
        # No variance falls faster than 1/λ, and those that the data determine do not fall at all.
        slope = 1.0 if previous is None or room >= 0 else (room - previous[1]) / (x - previous[0])
        previous, x = (x, room), x + (_SLACK / 2 - room) / min(max(slope, 0.2), 1)
        x = x if low + _SLACK / 4 < x < high - _SLACK / 4 else min((low + high) / 2, low + _SLACK * 4)
    return math.exp(high) if high < math.inf else precision


class _Sample(NamedTuple):
    """Rows of the output, their targets, and draws of their deviations, [S, rows, C]."""

    likelihood: Likelihood
    mean: Tensor
    targets: Tensor
    deviations: Tensor
    leverage: Tensor

    def losses(self, scale: float) -> Tensor:
        """The summed NLL of the labels and of the model's own probabilities, with `scale` on the variance."""
        likelihood, mean, targets, deviations, leverage = self
        factor = (scale / (1 - (scale * leverage).clamp_max(_MOST_LEVERAGE))).sqrt()[:, None]
        deviations, sums = deviations if scale else deviations[:1], list[Tensor]()
        for part, sign in itertools.product(parts(len(deviations), 8 * mean.numel()), (1, -1)):
            logs = self._log_probs(mean.addcmul(deviations[part], factor, value=sign))
            sums = [torch.cat([logs, *sums]).logsumexp(0, keepdim=True)]
        logs = sums[0][0] - math.log(2 * len(deviations))
        if not likelihood.has_logits:
            return -logs.double().sum().expand(2)
        own = (self._log_probs(mean).exp() * logs.clamp_min(-1e30)).sum(-1) * likelihood.counted(targets)
        logits = logs if likelihood.couples_outputs else logs[..., 1] - logs[..., 0]
        return -torch.stack([likelihood.log_prob(logits, targets).double().sum(), own.double().sum()])

    def _log_probs(self, outputs: Tensor) -> Tensor:
        """Of every class, of each label's no and yes, or of the real targets."""
        if not self.likelihood.has_logits:
            return self.likelihood.log_prob(outputs, self.targets)
        is_softmax = self.likelihood.couples_outputs
        return outputs.log_softmax(-1) if is_softmax else F.logsigmoid(torch.stack([-outputs, outputs], -1))


def _room(samples: list[_Sample], *, is_raised: bool) -> float:
    """The log of the largest harmless factor on the variance: at most zero, unless the prior `is_raised`."""
    rows = sum(len(x.mean) for x in samples)

    def losses(scale: float) -> Tensor:
        return torch.stack([x.losses(scale) for x in samples]).sum(0) / rows

    plain = losses(0)
    limit = plain + (_RAISED if is_raised else _KEPT) * (_SHARE * plain.abs()).clamp_min(_NATS)

    def is_harmless(log: float) -> bool:
        return bool((losses(math.exp(log)) <= limit).all())

    if (is_safe := is_harmless(0)) and not is_raised:
        return 0.0
    near, far = 0.0, _SLACK if is_safe else -_SLACK
    while abs(far) < 30 and is_harmless(far) == is_safe:
        near, far = far, 4 * far
    while abs(far - near) > max(_SLACK, abs(near) / 8):
        middle = (near + far) / 2
        near, far = (middle, far) if is_harmless(middle) == is_safe else (near, middle)
    return (near + far) / 2


def _samples(form: Form, probe: Probe, kept: dict[int, Tensor]) -> Iterator[_Sample]:
    """`kept` has each batch's squared features in a Kronecker form's basis, which no prior changes."""
    likelihood, draws = probe.model.likelihood, _Draws(form)
    examples = sum(len(batch.targets) for batch, _ in probe.batches)
    for n, batch in enumerate(probe):
        mean, targets = as_rows(widened(batch.jacobian.mean), batch.targets)
        rows = likelihood.counted(targets).reshape(len(mean), -1).any(1).nonzero()[:, 0]
        rows = rows[:: max(len(rows) * examples // (len(batch.targets) * wanted_rows(mean.shape[1])), 1)]
        mean, targets = mean[rows], targets[rows]
        if isinstance(head := batch.jacobian, Head) and isinstance(form, Kronecker) and n not in kept:
            kept[n] = form.squared_features(head.of_rows(rows))
        deviations = _deviations(form, draws, batch, rows, mean, kept.get(n)).to(mean).nan_to_num_()
        root = likelihood.root(mean, targets)
        whitened = torch.cat(
            [root.transpose(deviations[x]) for x in parts(len(deviations), mean.numel())]
        ).transpose(0, 1)
        gram, count = whitened @ whitened.mT, len(deviations)
        # The eigenvalues of Λ^½ V Λ^½, averaged with themselves as weights: tr(M²)/tr(M).
        squares = gram.diagonal(dim1=1, dim2=2)
        pairs = (gram.square().sum((1, 2)) - squares.square().sum(1)) / max(count - 1, 1)
        yield _Sample(
            likelihood, mean, targets, deviations, (pairs / squares.sum(1)).nan_to_num().clamp_min(0)
        )


def _deviations(
    form: Form, draws: "_Draws", batch: LinearBatch, rows: Tensor, mean: Tensor, squares: Tensor | None
) -> Tensor:
    """By the cheapest way: from a head's factors, from a backward pass per output, or from drawn weights."""
    jacobian, shape, width = batch.jacobian, batch.jacobian.mean.shape, mean.shape[1]
    noise = normals(mean[0], 0, 0, 0, min(max((1 << 22) // mean.numel(), _DRAWS // 2), 4 * _DRAWS))
    noise *= noise.square().mean(0).rsqrt()
    if squares is not None and isinstance(form, Kronecker):
        ((left, _, var),) = form.blocks.values()
        sd = (squares @ var.T).sqrt_().view_as(mean)
        return sd * noise[:, None] if left is None else (sd * (noise.to(sd) @ left)[:, None]) @ left.T
    if not isinstance(jacobian, Head) and form.has_covariance and (outputs := shape[1:].numel()) <= _DRAWS:
        units = torch.eye(outputs, dtype=mean.dtype, device=mean.device)[:, None].repeat(1, shape[0], 1)
        cov = form.covariance(jacobian, units.view(outputs, *shape)).double().nan_to_num()
        blocks = cov.view(len(cov), -1, width, outputs // width, width).diagonal(dim1=1, dim2=3)
        values, basis = torch.linalg.eigh(blocks.permute(0, 3, 1, 2).flatten(0, 1)[rows])
        return ((basis * values.clamp_min(0).sqrt()[:, None]) @ basis.mT @ noise.T.double()).permute(2, 0, 1)
    count = 4 * _DRAWS if isinstance(jacobian, Head) and len(noise) == 4 * _DRAWS else _DRAWS
    each = draws.take(count, max(min((1 << 22) // max(shape.numel(), form.subspace.size), _DRAWS), 1))
    return torch.cat([jacobian.push(x)[1].reshape(len(x), -1, width)[:, rows] for x in each])


class _Draws:
    """A form's draws, which are kept for the next batch as far as they are small."""

    def __init__(self, form: Form) -> None:
        self._form, self._kept = form, dict[tuple[int, int], Tensor]()

    def take(self, count: int, step: int) -> Iterator[Tensor]:
        count = count if self._form.has_covariance else min(count, len(self._form.tensors()[0]))
        for place in ((first, min(step, count - first)) for first in range(0, count, step)):
            draws = self._kept[place] if place in self._kept else self._form.draw(0, *place)
            if count * draws.shape[1] <= 1 << 24:
                self._kept[place] = draws
            yield draws
