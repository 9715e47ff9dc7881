"""The scales of Calibrated Variance Propagation: one on the variance that enters each activation and norm.

There are too many scales for a jackknife correction. So they are fitted to half of the examples, and the
other half is left for the bounds.
"""

import warnings

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from uqkernels._core.data import Data
from uqkernels._core.precision import has_float64, in_float64
from uqkernels.calibration.descent import Point, descend
from uqkernels.calibration.held_out import HeldOut
from uqkernels.calibration.search import PRIOR_WIDTH, Search, penalty
from uqkernels.engines.moments.scales import Fitted
from uqkernels.likelihoods import likelihood_named
from uqkernels.prediction.predictives import predictive

# In nats per decision.
_TOLERANCE = 1e-4


def fit_layers(
    first: HeldOut, search: Search, logs: Tensor, sites: list[str], model: nn.Module, data: Data, steps: int
) -> tuple[dict[str, float], Tensor, HeldOut]:
    """The scales, the output's logarithms beside them, and the pass that they gave. Each step is one pass."""
    pipeline, outputs = first.pipeline, len(logs)
    likelihood, count = likelihood_named(pipeline.likelihood), float(data.total(first.totals.clone())[0]) / 2
    widths = torch.cat([search.widths, logs.new_full((len(sites),), PRIOR_WIDTH)])

    @torch.enable_grad()
    def evaluate(logs: Tensor) -> Point[HeldOut]:
        logs, held_out, sums = (
            logs.clone().requires_grad_(),
            HeldOut(pipeline, model, data),
            logs.new_zeros(1 + len(logs)),
        )
        for batch in data.batches():
            scales = (logs.exp() if has_float64(data.device) else logs.exp().float()).to(data.device)
            kept = held_out.add(
                batch, Fitted(zip(sites, scales[outputs:].unbind(), strict=True)), with_plain=False
            )
            estimate, targets = kept.source.only(), kept.targets.values  # type: ignore[union-attr]
            scale, temperature = scales[:2].to(estimate.var)
            estimate = estimate.scaled(scale).tempered(temperature if likelihood.has_logits else None)
            found = predictive(
                likelihood.name, estimate, search.noise_var(logs[:outputs]), pipeline.estimator.seed
            )
            nll = -in_float64(found.log_likelihood(targets)[kept.is_seen]).sum()
            sums[0] += nll.item()
            sums[1:] += torch.autograd.grad(nll, logs)[0]
        progress.update()
        sums, prior = data.total(sums), penalty(logs, widths)
        gradient = sums[1:] + torch.autograd.grad(prior, logs)[0]
        return Point(logs.detach(), float(sums[0] + prior.detach()) / count, gradient / count, held_out)

    with tqdm(
        total=steps, desc="calibrate layers", disable=True if data.rank else None, leave=False
    ) as progress:
        best = descend(evaluate, torch.cat([logs, logs.new_zeros(len(sites))]), steps, _TOLERANCE)
    if not best.grad.isfinite().all():
        warnings.warn("calibration stopped short: the gradient of the NLL is not finite", stacklevel=4)
    return dict(zip(sites, best.x[outputs:].exp().tolist(), strict=True)), best.x[:outputs], best.extra
