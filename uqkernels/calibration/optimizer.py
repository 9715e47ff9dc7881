"""Minimizes a smooth function of a few unknowns, each evaluation of which is expensive."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

# No unknown moves further in one step. They are logarithms, so this is a factor of 4.5.
LONGEST_STEP = 1.5
# It gives up after so many steps in a row that hardly change the loss.
_PATIENCE = 3


class Evaluation(NamedTuple):
    """The function at `x`. `extra` is whatever else the caller wants to keep of the best evaluation."""

    x: Tensor
    loss: float
    grad: Tensor
    extra: Any = None


def minimize(
    evaluate: Callable[[Tensor], Evaluation],
    start: Tensor,
    steps: int,
    tolerance: float,
    inverse_hessian: Callable[[Evaluation], Tensor] | None = None,
) -> tuple[Evaluation, Tensor]:
    """The best of at most `steps` evaluations, and the inverse Hessian there.

    It takes Newton steps within a trust radius, because a line search would use up most of the evaluations.
    Without `inverse_hessian`, BFGS estimates that from all steps, also from those that fail.

    Args:
        tolerance: a change of the loss that is too small to matter.
    """
    best = evaluate(start)
    identity = torch.eye(len(start), dtype=start.dtype, device=start.device)
    # The first step of BFGS has length one, however flat the function is.
    inverse = inverse_hessian(best) if inverse_hessian else identity / best.grad.abs().sum()
    radius, stalls = LONGEST_STEP, 0
    for n in range(1, steps):
        step = -inverse @ best.grad
        if stalls == _PATIENCE or not step.isfinite().all() or not step.any():
            break
        if inverse_hessian and -float(step @ best.grad) < tolerance:
            # With the true curvature, so small a step needs no evaluation to confirm it.
            return best._replace(x=best.x + step), inverse
        step *= (radius / step.abs().max()).clamp_max(1)
        trial = evaluate(best.x + step)

        if inverse_hessian is None:
            inverse = _bfgs_update(inverse, step, trial.grad - best.grad, is_first=n == 1)
        elif trial.loss < best.loss:
            inverse = inverse_hessian(trial)
        stalls = stalls + 1 if abs(trial.loss - best.loss) < tolerance else 0
        if trial.loss < best.loss:
            best, radius = trial, min(2 * radius, LONGEST_STEP)
        else:
            radius = float(step.abs().max()) / 2
    return best, inverse


def _bfgs_update(inverse: Tensor, step: Tensor, change: Tensor, is_first: bool) -> Tensor:
    """The inverse Hessian after a `step` that has changed the gradient by `change`."""
    curvature = step @ change
    if not 0 < curvature < torch.inf:
        return inverse * 2
    identity = torch.eye(len(step), dtype=step.dtype, device=step.device)
    if is_first:
        inverse = identity * (curvature / (change @ change))
    projection = identity - torch.outer(step, change) / curvature
    return projection @ inverse @ projection.T + torch.outer(step, step) / curvature
