"""Whether the rounding errors of a backward pass could show in the variances that it gives.

A rounded product leaves each gradient with an independent error, of a few percent at most. A variance
Σ S·(Σₜ gₜxₜᵀ)² averages those errors out, except in two cases:

- The terms cancel over the tokens, and their errors do not. Then the variance is far below its gross value
  Σ S·Σₜ gₜ²(xₜ²)ᵀ, which has no cross terms.
- A few channels of the gradient hold most of the variance.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from uqkernels._core.precision import widened
from uqkernels.backends.selection import kernels
from uqkernels.engines.adjoint.gradients import (
    Gradient,
    Lookup,
    Patches,
    PerExampleGrad,
    Stacked,
    factored,
    stacked,
)
from uqkernels.ops.variances import RankOne, Variance, as_matrix, expanded, rows_of

# With errors of 3% in the gradients, each limit lets an sd move by about 0.7%.
_LARGEST_GROSS_RATIO, _FEWEST_CHANNELS = 16, 16

# The row and column sums of each weight's variances, for as long as those exist.
_MARGINALS = WeakIdKeyDictionary()
_EXACT = WeakIdKeyDictionary()


def mark_exact(gradients: Sequence[Gradient | None]) -> None:
    """No rounded product lies before these gradients, although one may run before they are summed.

    That matters for a wide last layer, where the top classes hold nearly all of the variance.
    """
    _EXACT.update((x, True) for x in gradients if x is not None)


class Amplification:
    """Sums, [K, B], over the tensors whose gradients have passed through a rounded product."""

    def __init__(self, cotangents: Tensor) -> None:
        self._gross = widened(cotangents.new_zeros(cotangents.shape[:2], device="cpu"))
        # The Euclidean norm of the channels' shares of the variance.
        self._concentrated = torch.zeros_like(self._gross)

    def add(self, gradients: Sequence[Gradient], var: Variance, cov: Tensor, examples: slice) -> None:
        """One tensor, whose share of the covariance is `cov`."""
        inexact = [x for x in gradients if x not in _EXACT]
        if not inexact or (channels := _gross_by_channel(inexact, var)) is None:
            return
        gross = channels.sum(2)
        variance = cov.diagonal(dim1=1, dim2=2).T if len(inexact) == len(gradients) else gross
        shares = torch.linalg.vector_norm(channels / gross[..., None], dim=2).nan_to_num_(0)
        self._gross[:, examples] += gross
        self._concentrated[:, examples].hypot_(shares * variance)

    def is_too_large(self, cov: Tensor) -> bool:
        """Beside the whole covariance, [B, K, K]."""
        least = torch.maximum(self._gross / _LARGEST_GROSS_RATIO, self._concentrated * _FEWEST_CHANNELS**0.5)
        return bool((cov.diagonal(dim1=1, dim2=2).T.cpu() < least).any())


def _gross_by_channel(gradients: Sequence[Gradient], var: Variance) -> Tensor | None:
    """[K, B, channels]. A weight's variances are taken to have rank one."""
    match gradients:
        case [Stacked(), *others] if all(isinstance(x, Stacked) for x in others):
            grad = next(stacked(gradients, 0))
            return (widened(grad).square() * expanded(var)).reshape(*grad.shape[:2], -1)
        case [PerExampleGrad() as x]:
            terms = widened(x.grad).square() * expanded(var)
            return x.by_example(terms.reshape(len(terms), -1), 1, x.block)
        case [Lookup() as x]:
            return (widened(x.grads).square() * rows_of(var, x.ids)).flatten(2)
        case [Patches() as x]:
            return _of_patches(x, _marginals(var))
    outer, _ = factored(gradients)
    if outer is None:
        return None
    rank_one = as_matrix(_marginals(var), transposed=outer.transposed)
    assert isinstance(rank_one, RankOne)
    int8: Any = kernels("int8")
    by_token = int8.square_sums(outer.inputs, rank_one.columns[None])
    by_channel = int8.square_sums(outer.grads.flatten(0, 1).mT, by_token)
    return by_channel.unflatten(0, outer.grads.shape[:2]) * rank_one.rows


def _of_patches(x: Patches, var: RankOne) -> Tensor:
    """Every patch is taken to have the mean square of its image's channels."""
    grads = torch.linalg.vector_norm(widened(x.grads).flatten(4), dim=(2, 4)).square()
    images = torch.linalg.vector_norm(widened(x.images).flatten(3), dim=(1, 3)).square()
    pixels = x.images[0, :, 0].numel()
    by_group = (
        images.unflatten(1, (x.groups, -1)) @ var.columns.view(x.shape[1], -1).sum(1).to(images) / pixels
    )
    return grads * var.rows * by_group.repeat_interleave(x.shape[0] // x.groups, 1)


def _marginals(var: Variance) -> RankOne:
    if isinstance(var, RankOne):
        return var
    if var not in _MARGINALS:
        _MARGINALS[var] = RankOne.fit(var)
    return _MARGINALS[var]
