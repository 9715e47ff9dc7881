"""Minimising a smooth function of a few unknowns when each evaluation is a pass over the data."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")

# No unknown moves further in one step. They are logarithms, so this is a factor of 4.5.
_LONGEST_STEP = 1.5
_PATIENCE = 3


@dataclass(frozen=True)
class Point(Generic[_T]):
    x: Tensor
    loss: float
    grad: Tensor
    extra: _T


def descend(
    evaluate: Callable[[Tensor], Point[_T]], start: Tensor, steps: int, tolerance: float
) -> Point[_T]:
    """The best of at most `steps` evaluations. It stops once several in a row change less than `tolerance`.

    This is BFGS with a bounded step in place of a line search, whose trial points would use up most of
    the evaluations. A step that fails still teaches the curvature.
    """
    best, radius, stalls = evaluate(start), _LONGEST_STEP, 0
    identity = torch.eye(len(start), dtype=start.dtype, device=start.device)
    # The first step has length one, however flat the function is.
    inverse = identity / best.grad.abs().sum()
    for n in range(1, steps):
        step = -inverse @ best.grad
        if stalls == _PATIENCE or not step.isfinite().all() or not step.any():
            break
        step *= (radius / step.abs().max()).clamp_max(1)
        trial = evaluate(best.x + step)
        change = trial.grad - best.grad
        if 0 < (curvature := step @ change) < torch.inf:
            inverse = identity * (curvature / (change @ change)) if n == 1 else inverse
            projection = identity - torch.outer(step, change) / curvature
            inverse = projection @ inverse @ projection.T + torch.outer(step, step) / curvature
        else:
            inverse = inverse * 2
        stalls = stalls + 1 if abs(trial.loss - best.loss) < tolerance else 0
        if trial.loss < best.loss:
            best, radius = trial, min(2 * radius, _LONGEST_STEP)
        else:
            radius = float(step.abs().max()) / 2
    return best
