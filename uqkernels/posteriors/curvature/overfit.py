"""Whether a model's errors on its real training targets can stand for its errors on new ones.

The optimism is the mean squared error on new data, over that on the training data. It is a property of the
whole model, whichever weights the posterior covers. The estimate comes from the linearized network, refitted
on a sample with each example left out in turn.
"""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels.engines.jacobians import terms
from uqkernels.engines.jacobians.subsets import chosen_parameters
from uqkernels.engines.jacobians.subspace import Subspace
from uqkernels.posteriors.curvature.linear_model import LinearModel
from uqkernels.posteriors.curvature.sample import Subsample, TrainingSample
from uqkernels.tracing.errors import UnsupportedOpError

# With this many targets for each weight, a model cannot overfit much, and nothing is run.
_TARGETS_PER_WEIGHT = 8
# The kernel is formed for at most this many weights, from gradients of about this many elements.
_MOST_WEIGHTS = 1 << 22
_MOST_ELEMENTS = 1 << 25
# The cost is cubic in the sample, so a small one is tried first. Its estimate errs on the high side, and
# stands if it is no more than _CLEARLY_LOW.
_FIRST_EXAMPLES = 256
_CLEARLY_LOW = 1.4
# New squared errors may be this many times the predicted variance. A 95% interval then covers 87%.
_TOLERATED = 1.7
# Beyond this optimism, the estimate can be several times too small.
_TRUSTED = 3.0
# The errors are compared in four bands of directions. White noise exceeds this χ² once in a hundred times.
_BANDS, _CHI_SQUARED = 4, 11.3


def is_overfitted(optimism: float | None, leverage: float, fits_noise: bool) -> bool:
    """Whether the predicted variance falls short of the new errors, or may. `leverage` is γ/N."""
    if optimism is None or optimism > _TRUSTED:
        return True
    # The posterior adds γ/N times the noise, and a fitted noise is the training error over 1 − γ/N.
    leverage = min(leverage, 0.9)
    predicted = (1 + leverage) / (1 - leverage) if fits_noise else 1 + leverage
    return optimism > _TOLERATED * predicted


def estimate_optimism(sample: TrainingSample, targets: int) -> float | None:
    """At least 1. None if the model is too large to tell, or has no derivative in some of its weights."""
    parameters = chosen_parameters(sample.model.module, "all")
    if Subspace.of(parameters).size > _MOST_WEIGHTS:
        # So large a model has mostly been pretrained on other data. Its frozen weights have not seen these.
        parameters = {name: x for name, x in parameters.items() if x.requires_grad} or parameters
    subspace = Subspace.of(parameters)
    if subspace.size * _TARGETS_PER_WEIGHT <= targets:
        return (1 - subspace.size / targets) ** -2
    if subspace.size > _MOST_WEIGHTS:
        return None
    network = copy.copy(sample.model)
    network.vary(subspace)
    selection = sample.selection
    small = selection.at_most(_FIRST_EXAMPLES)
    try:
        optimism = _leave_one_out(network, small, is_final=small is selection)
        if small is not selection and not (optimism and optimism <= _CLEARLY_LOW):
            optimism = _leave_one_out(network, selection, is_final=True)
    except UnsupportedOpError:
        optimism = None
    return sample.data.gathered(optimism)[0]


def _leave_one_out(model: LinearModel, selection: Subsample, is_final: bool) -> float | None:
    """The optimism, from the best of many ridge regressions on these examples. None if it is not finite."""
    kernel, fitted, errors = _kernel_regression(model, selection)
    if not kernel.isfinite().all():
        return None
    values, basis = torch.linalg.eigh(kernel)
    ridges = values.mean() * torch.logspace(-10, 2, 37, dtype=values.dtype, device=values.device)
    inverses = 1 / (values.clamp_min(0)[:, None] + ridges)
    # Example i's error, had it been left out of a ridge regression on z, is [A z]ᵢ / Aᵢᵢ for A = (K + τ)⁻¹.
    left_out = basis @ (inverses * ((fitted + errors) @ basis)[:, None]) / (basis.square() @ inverses)
    ratio = float(left_out.square().mean(0).min() / errors.square().mean())
    if not math.isfinite(ratio):
        return None
    share = selection.share * len(errors) / selection.size
    # A model that owes its accuracy to other data beats any refit, without having fitted these errors. But at
    # a ratio of 1,000 the errors are the rounding and the optimizer's noise that remain of an exact fit.
    if is_final and share > 0.5 and ratio < 1000 and _look_unfitted(errors @ basis):
        return 1.0
    # The kernel was trained on the example that is left out, which hides about half of the excess error. And
    # a refit on a share of the data has more excess than one on all of it.
    return 1 + max(ratio - 1, 0) * 2 * math.sqrt(max(share, 0.1))


def _kernel_regression(model: LinearModel, selection: Subsample) -> tuple[Tensor, Tensor, Tensor]:
    """The kernel JJᵀ, the fitted values Jθ and the errors, for one number per example.

    That number is a weighted sum of the example's outputs, each in units of its noise.
    """
    gradients, errors = [], []
    elements = 0
    for examples in selection.batches:
        batch = model.linearize(examples.batch, 0)
        output = widened(batch.jacobian.mean)
        is_counted = model.likelihood.counted(batch.targets)
        mean, noise = model.likelihood.split(output, model.noise(output))  # type: ignore[attr-defined]
        # Equal weights would leave nothing of outputs whose sum is constant.
        weights = torch.linspace(1, 2, mean[0].numel()).to(mean).view(mean.shape[1:])
        weights = (weights * noise.rsqrt()).where(is_counted, 0)
        errors.append((weights * (batch.targets - mean)).where(is_counted, 0).reshape(len(mean), -1).sum(1))
        cotangent = F.pad(weights, (0, output.shape[-1] - mean.shape[-1]))  # Zero for a predicted noise.
        rows = terms.rows_of(batch.jacobian, cotangent[None])
        gradients.append((rows, len(mean)))
        elements += sum(x.numel() for each in rows.values() for term in each for x in term if x is not None)
        if elements > _MOST_ELEMENTS:
            break
    rows, size = terms.joined(gradients, model.device)
    tiles = terms.tiled(rows)
    kernel = terms.gram(tiles, size, model.subspace, model.device, tiles)
    theta = torch.cat([x.detach().flatten().to(model.device).double() for x in model.parameters.values()])
    return kernel, terms.push(tiles, size, model.subspace, theta[None])[0], torch.cat(errors).double()


def _look_unfitted(projections: Tensor) -> bool:
    """Whether the errors are as large along the kernel's leading eigenvectors as along the others.

    Training removes the leading ones first. This is Bartlett's test for equal variances.
    """
    if len(projections) < 4 * _BANDS:
        return False
    bands = (projections.square() / projections.square().mean()).tensor_split(_BANDS)
    return -sum(len(band) * float(band.mean().log()) for band in bands) < _CHI_SQUARED
