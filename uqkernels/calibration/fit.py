"""Fitting variance scales, the observation noise and an abstention rule to held-out data."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm.auto import tqdm

from uqkernels._core.data import Batch, Data
from uqkernels.calibration.descent import Point, descend
from uqkernels.calibration.result import Calibration
from uqkernels.engines.moments.scales import Fitted, Scales
from uqkernels.likelihoods import likelihood_named
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.prediction import Prediction
from uqkernels.prediction.risks import RiskCurve

# Each log-scale has a normal prior this wide. It only keeps one that the data leave open from running away.
_PRIOR_SD = 10.0
# A variance that is far too small or too large has no gradient, so the output's log-scale starts on a grid.
_GRID = range(-15, 16, 3)
# In nats per decision. A step for the output is cheap, and one for the layers runs the model.
_OUTPUT_TOLERANCE, _LAYER_TOLERANCE = 1e-6, 1e-4
_OUTPUT_STEPS = 60


@dataclass(frozen=True)
class Objective:
    """What to calibrate.

    Attributes:
        estimate: the uncalibrated estimate for a batch and its targets, given the layers' scales.
        knob: the argument of `adjusted` to fit.
        per_layer: whether to fit the layers' scales too.
    """

    estimate: Callable[[Batch, Scales | None], tuple[Estimate, Tensor]]
    likelihood: str
    seed: int
    knob: str
    per_layer: bool


def calibrate(objective: Objective, data: Data, max_steps: int) -> Calibration:
    with torch.inference_mode(False), torch.no_grad():
        fit = _Fit(objective, data)
        fit.fit_output()
        if fit.sites and max_steps:
            fit.fit_layers(max_steps)
        return fit.result()


_Example = tuple[Estimate, Tensor]


class _Fit:
    """Every step sees all the data, so the result depends on neither its order nor the number of ranks.

    The unknowns are one vector of logarithms: the output's knob, the noise, and then the layers' scales.
    """

    def __init__(self, objective: Objective, data: Data) -> None:
        self._objective, self._data = objective, data
        self._likelihood = likelihood_named(objective.likelihood)
        sites: dict[str, None] = {}
        recorder = sites.setdefault if objective.per_layer else None
        self._examples = [self._example(batch, recorder) for batch in data.batches("calibrate")]
        self.sites = list({site: None for each in data.gathered(sites) for site in each})
        self._count = sum(
            data.gathered(sum(int(self._likelihood.counted(y).sum()) for _, y in self._examples))
        )
        if not self._count:
            raise ValueError("loader holds no targets: every one is -100")
        self._noise_unit = self._half_residual() if self._likelihood.has_noise else None
        self._outputs = 1 + (0 if self._noise_unit is None else self._noise_unit.numel())
        self._logs = torch.zeros(self._outputs + len(self.sites), dtype=torch.float64, device="cpu")

    def fit_output(self) -> None:
        """On the estimates that are already there, so the model does not run."""
        grid = self._logs.repeat(len(_GRID), 1)
        grid[:, 0] = grid.new_tensor(_GRID)
        losses = grid.new_tensor([self._evaluate(logs, self._examples).loss for logs in grid])
        if not losses.isfinite().any():
            raise ValueError("the held-out log-likelihood is not finite, whatever the scale")
        self._logs = grid[losses.nan_to_num(torch.inf).argmin()]
        self._descend(lambda _: self._examples, _OUTPUT_STEPS, _OUTPUT_TOLERANCE)

    def fit_layers(self, max_steps: int) -> None:
        """Each step takes the data through the model and back."""

        def examples(logs: Tensor) -> Iterable[_Example]:
            for batch in self._data.batches():
                scales = logs[self._outputs :].exp().to(self._data.device)
                yield self._example(batch, Fitted(zip(self.sites, scales.unbind(), strict=True)))
            progress.update()

        is_quiet = None if self._data.rank == 0 else True
        with tqdm(total=max_steps, desc="calibrate layers", disable=is_quiet, leave=False) as progress:
            self._descend(examples, max_steps, _LAYER_TOLERANCE)

    def result(self) -> Calibration:
        confidences, losses = [], []
        for estimate, targets in self._examples:
            prediction, counted = self._prediction(estimate, self._logs), self._likelihood.counted(targets)
            confidences.append(prediction.confidence()[counted].cpu())
            losses.append(prediction.loss(targets)[counted].cpu())
        pooled = (
            torch.cat([x for own in self._data.gathered(xs) for x in own]) for xs in (confidences, losses)
        )
        values = self._logs.exp().tolist()
        return Calibration(
            **{self._objective.knob: values[0]},
            layer_scales=dict(zip(self.sites, values[self._outputs :], strict=True)),
            noise_var=self._noise_var(self._logs),
            risks=RiskCurve.fit(*pooled),
            nll=self._loss - self._penalty(self._logs),
        )

    def _example(self, batch: Batch, scales: Scales | None) -> _Example:
        estimate, targets = self._objective.estimate(batch, scales)
        is_partial = estimate.indices is not None and estimate.indices.shape != estimate.mean.shape
        if is_partial and not self._likelihood.couples_outputs:
            raise ValueError(
                f'top_k leaves outputs without a variance, which "{self._objective.likelihood}" needs. '
                "Calibrate a Predictor without top_k."
            )
        return estimate, self._likelihood.targets(estimate.mean, targets)

    def _half_residual(self) -> Tensor:
        """The noise to start from, which leaves the other half of the squared error to the posterior."""
        squares = [(x.mean - y).square() for x, y in self._examples]
        own = [x.reshape(-1, x.shape[-1] if x.dim() > 1 else 1).sum(0).cpu() for x in squares]
        totals = [x for each in self._data.gathered(own) for x in each]
        # Outputs whose last dimension varies, such as sequences, share one noise.
        if len({x.shape for x in totals}) > 1:
            totals = [x.sum(0, keepdim=True) for x in totals]
        total = torch.stack(totals).sum(0)
        return (
            (total * (len(total) / self._count / 2)).clamp_min(torch.finfo(total.dtype).tiny ** 0.5).squeeze()
        )

    def _noise_var(self, logs: Tensor) -> Tensor | None:
        unit = self._noise_unit
        return None if unit is None else unit * logs[1 : self._outputs].exp().view(unit.shape).to(unit)

    def _prediction(self, estimate: Estimate, logs: Tensor) -> Prediction:
        estimate = (estimate.scaled if self._objective.knob == "scale" else estimate.tempered)(
            logs[0].exp().to(estimate.var)
        )
        return Prediction(
            **estimate._asdict(),
            likelihood=self._objective.likelihood,
            noise_var=self._noise_var(logs),
            seed=self._objective.seed,
        )

    def _penalty(self, logs: Tensor) -> float:
        return float(logs.square().sum()) / (2 * _PRIOR_SD**2 * self._count)

    def _evaluate(self, logs: Tensor, examples: Iterable[_Example]) -> Point[list[_Example]]:
        """The loss, its gradient if `logs` requires one, and the examples without their graphs."""
        sums, kept = logs.new_zeros(1 + len(logs)), []
        with torch.set_grad_enabled(logs.requires_grad):
            for estimate, targets in examples:
                nll = -self._prediction(estimate, logs).log_likelihood(targets).sum(dtype=torch.float64)
                sums[0] += nll.item()
                if nll.requires_grad:
                    sums[1:] += torch.autograd.grad(nll, logs)[0]
                kept.append(
                    (Estimate._make(x.detach() if isinstance(x, Tensor) else x for x in estimate), targets)
                )
        sums, logs = self._data.total(sums) / self._count, logs.detach()
        grad = sums[1:] + logs / (_PRIOR_SD**2 * self._count)
        return Point(logs, float(sums[0]) + self._penalty(logs), grad, kept)

    def _descend(
        self, examples: Callable[[Tensor], Iterable[_Example]], steps: int, tolerance: float
    ) -> None:
        def evaluate(logs: Tensor) -> Point[list[_Example]]:
            logs = logs.clone().requires_grad_()
            return self._evaluate(logs, examples(logs))

        best = descend(evaluate, self._logs, steps, tolerance)
        if not best.grad.isfinite().all():
            warnings.warn("calibration stopped short: the gradient of the NLL is not finite", stacklevel=2)
        self._logs, self._examples, self._loss = best.x, best.extra, best.loss
