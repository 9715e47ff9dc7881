"""The scales of Calibrated Variance Propagation: one on the variance that enters each activation and norm.

There are too many scales for a jackknife correction. So they are fitted to half of the examples, and the
other half is left for the bounds.
"""

import warnings

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from uqkernels._core.data import Batch, Data
from uqkernels._core.precision import has_float64, in_float64
from uqkernels.calibration.held_out import HeldOut
from uqkernels.calibration.optimizer import Evaluation, minimize
from uqkernels.calibration.search import PRIOR_WIDTH, Search, penalty
from uqkernels.engines.moments.scales import Fitted
from uqkernels.estimators.base import EstimatesByPrior
from uqkernels.prediction.likelihoods import likelihood_named
from uqkernels.prediction.predictives.choice import predictive

# In nats per decision.
_TOLERANCE = 1e-4


def fit_layers(
    first: HeldOut, search: Search, sites: list[str], model: nn.Module, data: Data, steps: int
) -> tuple[dict[str, float], Tensor, HeldOut]:
    """The layers' scales, the unknowns of `search` that were fitted with them, and the pass that they gave.

    Each of the `steps` is one pass over the data, forward and backward.
    """
    pipeline = first.pipeline
    likelihood, seed = likelihood_named(pipeline.likelihood), pipeline.estimator.seed
    count = float(data.total(first.totals.clone())[0]) / 2
    # The unknowns are the logarithms of `search`, and then that of each layer's scale.
    of_search = len(search.logs)
    start = torch.cat([search.logs, search.logs.new_zeros(len(sites))])
    widths = torch.cat([search.widths, start.new_full((len(sites),), PRIOR_WIDTH)])

    def batch_nll(held_out: HeldOut, batch: Batch, logs: Tensor) -> Tensor:
        scales = logs.exp() if has_float64(data.device) else logs.exp().float()
        scales = scales.to(data.device)
        of_layers = Fitted(zip(sites, scales[of_search:].unbind(), strict=True))
        held = held_out.add(batch, of_layers, with_plain=False)
        assert isinstance(held.source, EstimatesByPrior)
        estimate = held.source.only()
        scale, temperature = scales[:2].to(estimate.var)
        estimate = estimate.scaled(scale).tempered(temperature if likelihood.has_logits else None)
        found = predictive(likelihood.name, estimate, search.noise_var(logs[:of_search]), seed)
        return -in_float64(found.log_likelihood(held.targets.values)[held.is_seen]).sum()

    @torch.enable_grad()
    def evaluate(logs: Tensor) -> Evaluation:
        logs = logs.clone().requires_grad_()
        held_out = HeldOut(pipeline, model, data)
        sums = logs.new_zeros(1 + len(logs))  # The NLL and its gradient.
        for batch in data.batches():
            nll = batch_nll(held_out, batch, logs)
            sums[0] += nll.item()
            sums[1:] += torch.autograd.grad(nll, logs)[0]
        progress.update()
        sums = data.total(sums)
        prior = penalty(logs, widths)
        loss = float(sums[0] + prior.detach())
        gradient = sums[1:] + torch.autograd.grad(prior, logs)[0]
        return Evaluation(logs.detach(), loss / count, gradient / count, held_out)

    is_hidden = True if data.rank else None
    with tqdm(total=steps, desc="calibrate layers", disable=is_hidden, leave=False) as progress:
        best, _ = minimize(evaluate, start, steps, _TOLERANCE)
    if not best.grad.isfinite().all():
        warnings.warn("calibration stopped short: the gradient of the NLL is not finite", stacklevel=4)
    layer_scales = dict(zip(sites, best.x[of_search:].exp().tolist(), strict=True))
    return layer_scales, best.x[:of_search], best.extra
