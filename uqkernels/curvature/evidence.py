"""The prior precision λ and the noise σ² that maximize Laplace's approximation of the marginal likelihood.

With curvatures h, which are a Gauss-Newton matrix's diagonal or its eigenvalues, its logarithm is

    log p(data | θ, σ²) − λ‖θ‖²/2 − ½ Σ log(1 + h/(λσ²))

That is concave in log λ and log σ². At its top, λ‖θ‖² = γ and σ²(N − γ) is the squared error of the N
targets, where γ = Σ h/(h + λσ²) counts the parameters that the data determine (MacKay, 1992).
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

# Curvatures that share their float32 exponent and first 7 bits count as their mean. That moves γ by under
# 1e-5 of itself, and the search then costs the same for any number of parameters.
_DROPPED_BITS = 16
_BINS = 1 << (31 - _DROPPED_BITS)
_CHUNK = 1 << 20
_LOG_RANGE = 200.0


def maximize_evidence(
    curvatures: Iterable[Tensor],
    squared_norm: float,
    *,
    counts: Tensor | None = None,
    prior_precision: float | None = None,
    errors: tuple[float, int] | None = None,
) -> tuple[float, float]:
    """λ and σ². A `prior_precision` is kept, and σ² is 1 unless there are `errors` to fit it to.

    Args:
        curvatures: finite and not negative, in any shapes, at σ² = 1.
        squared_norm: ‖θ‖², the squared distance from the prior's mean.
        counts: how often each curvature occurs, if they are one vector. These may be fractions.
        errors: the sum of the squared errors, and their number.
    """
    if prior_precision is not None and errors is None:
        return prior_precision, 1.0
    spectrum = _histogram(curvatures) if counts is None else (*curvatures, counts)
    means, repeats = (x.cpu().double().numpy() for x in spectrum)
    weighted = means * repeats
    if prior_precision is None and not (squared_norm > 0 and means.any()):
        cause = "the output does not depend on them" if squared_norm > 0 else "they are all zero"
        raise ValueError(f"the parameters cannot decide their prior, as {cause}. Pass prior_precision.")
    if errors is not None and errors[0] == 0:
        raise ValueError("the model fits every target exactly, so the noise is unknown. Pass noise_var.")

    def best(product: float) -> tuple[float, float]:
        """The λ and σ² that the conditions give if λσ² is `product`. Both fall as it rises."""
        determined = float((weighted / (means + product)).sum())
        precision = determined / squared_norm if prior_precision is None else prior_precision
        if errors is None:
            return precision, 1.0
        return precision, errors[0] / (errors[1] - determined) if determined < errors[1] else math.inf

    low, high = -_LOG_RANGE, _LOG_RANGE
    for _ in range(56):
        middle = (low + high) / 2
        low, high = (middle, high) if math.prod(best(math.exp(middle))) > math.exp(middle) else (low, middle)
    precision, _ = best(math.exp(high))
    # N − γ cancels when the model has many more parameters than targets. The product does not.
    return precision, 1.0 if errors is None else math.exp(high) / precision


def _histogram(curvatures: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    sums, counts = torch.zeros(2, _BINS, dtype=torch.float64, device="cpu")
    for chunk in (chunk.cpu() for x in curvatures for chunk in x.flatten().split(_CHUNK)):
        bins = chunk.float().abs().view(torch.int32) >> _DROPPED_BITS
        sums += bins.bincount(chunk.double(), _BINS)
        counts += bins.bincount(minlength=_BINS)
    return (sums / counts)[counts > 0], counts[counts > 0]
