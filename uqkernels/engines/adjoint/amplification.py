"""Whether the rounding errors of a backward pass could show in the variances that it gives.

A rounded product leaves each gradient with an independent error, of a few percent at most. A variance
Σ S·(Σₜ gₜxₜᵀ)² averages those errors out, except in two cases:

- The terms cancel over the tokens, and their errors do not. Then the variance is far below its gross value
  Σ S·Σₜ gₜ²(xₜ²)ᵀ, which has no cross terms.
- A few channels of the gradient hold most of the variance.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from uqkernels._core.precision import widened
from uqkernels._core.sizes import numel, surely
from uqkernels.engines.adjoint.gradients import (
    Gradient,
    Lookup,
    Outer,
    Patches,
    PerExampleGrad,
    Stacked,
    factored,
    stacked,
)
from uqkernels.ops.backward import Flag
from uqkernels.ops.covariance import checked_covariance, gross_variance, marginals, may_round_covariance
from uqkernels.ops.rounded import Rounding
from uqkernels.ops.variances import RankOne, Variance, as_matrix, expanded, rows_of

# With errors of 3% in the gradients, each limit lets an sd move by about 0.7%.
_LARGEST_GROSS_RATIO, _FEWEST_CHANNELS = 16, 16


class _Term(NamedTuple):
    """One tensor's sums, each [K, B]. They are only kept here, and all are combined at the end."""

    gross: Tensor
    norm: (
        Tensor  # The Euclidean norm of the channels' gross variances, in float64, as it takes their squares.
    )
    variance: Tensor  # Of the gradients that have errors.


class RoundedSweep:
    """One sweep whose products may be rounded, with the sums that show whether it must be redone.

    Attributes:
        is_rounded: whether any product so far has run in 8 bits. In a graph it may be a tensor.
    """

    def __init__(self, rounding: Rounding, cotangents: Tensor) -> None:
        self.rounding = rounding
        self.is_rounded: Flag = False
        self._examples = cotangents.shape[1]
        self._rounded_before = WeakIdKeyDictionary()
        self._terms: list[_Term] = []

    def passed(self, is_rounded: Flag, own: Sequence[Gradient | None] = ()) -> None:
        """The sweep has passed a product. The gradients of that layer's `own` parameters lie before it.

        Such gradients matter for a wide last layer, whose top classes hold nearly all of the variance.
        """
        if self.is_rounded is not True:
            self._rounded_before.update((x, self.is_rounded) for x in own if x is not None)
            self.is_rounded = _either(self.is_rounded, is_rounded)

    def covariance(self, gradients: Sequence[Gradient], var: Variance, examples: slice) -> Tensor | None:
        """Gives and counts a weight's share of the covariance, if one kernel can do both. Else None."""
        is_rounded, inexact = self._with_errors(gradients)
        outer = _as_outer(gradients, var) if len(inexact) == len(gradients) else None
        if outer is None:
            return None
        matrix = as_matrix(var, transposed=outer.transposed)
        cov, channels = checked_covariance(outer.grads, outer.inputs, outer.spans, matrix, is_rounded)
        self._count(channels, cov, examples)
        return cov

    def add(self, gradients: Sequence[Gradient], var: Variance, cov: Tensor, examples: slice) -> None:
        """Counts one tensor, whose share of the covariance is `cov`."""
        is_rounded, inexact = self._with_errors(gradients)
        channels = _gross_by_channel(inexact, var, is_rounded) if inexact else None
        if channels is None:
            return
        if isinstance(is_rounded, Tensor):
            channels = channels * is_rounded
        self._count(channels, cov if len(inexact) == len(gradients) else None, examples)

    def must_be_redone(self, cov: Tensor) -> Tensor | None:
        """A boolean, given the whole covariance [B, K, K]. It is None if no gradient has any error."""
        if not self._terms:
            return None
        gross, norms, variances = map(torch.stack, zip(*self._terms, strict=True))
        concentrated = torch.linalg.vector_norm((norms / gross).nan_to_num(0) * variances, dim=0)
        least = torch.maximum(gross.sum(0) / _LARGEST_GROSS_RATIO, concentrated * _FEWEST_CHANNELS**0.5)
        return (least > _variances(cov)).any()

    def _with_errors(self, gradients: Sequence[Gradient]) -> tuple[Flag, list[Gradient]]:
        """Whether any of the gradients has passed a rounded product, and those that may have."""
        if self.is_rounded is False:
            return False, []
        flags = [self._rounded_before.get(x, self.is_rounded) for x in gradients]
        inexact = [x for x, flag in zip(gradients, flags, strict=True) if flag is not False]
        none: Flag = False
        return functools.reduce(_either, flags, none), inexact

    def _count(self, channels: Tensor, cov: Tensor | None, examples: slice) -> None:
        gross, norm = channels.sum(2), torch.linalg.vector_norm(channels, dim=2, dtype=torch.float64)
        term = _Term(gross, norm, gross if cov is None else _variances(cov))
        if not surely(gross.shape[1] == self._examples):
            term = _Term(*(F.pad(x, (examples.start, self._examples - examples.stop)) for x in term))
        self._terms.append(term)


def _variances(cov: Tensor) -> Tensor:
    return cov.diagonal(dim1=1, dim2=2).T


def _as_outer(gradients: Sequence[Gradient], var: Variance) -> Outer | None:
    """The gradients of a linear layer, or of a pointwise convolution that is large enough to be rounded."""
    match gradients:
        case [Outer() as x]:
            return x
        case [Patches(is_pointwise=True) as x] if isinstance(var, Tensor):
            pixels = x.by_pixel()
            return pixels if may_round_covariance(pixels.grads, pixels.inputs, var.flatten(1)) else None
    return None


def _either(a: Flag, b: Flag) -> Flag:
    if a is False or a is b:
        return b
    return a if b is False else a | b


def _gross_by_channel(gradients: Sequence[Gradient], var: Variance, is_needed: Flag) -> Tensor | None:
    """[K, B, channels]. A weight's variances are taken to have rank one."""
    match gradients:
        case [Stacked(), *others] if all(isinstance(x, Stacked) for x in others):
            grad = next(stacked(gradients, 0))
            return (widened(grad).square() * expanded(var)).reshape(*grad.shape[:2], -1)
        case [PerExampleGrad() as x]:
            terms = widened(x.grad).square() * expanded(var)
            return x.by_example(terms.reshape(x.count, -1), 1, x.block)
        case [Lookup() as x]:
            return (widened(x.grads).square() * rows_of(var, x.ids)).flatten(2)
        case [Patches() as x]:
            return _of_patches(x, marginals(var))
    outer, _ = factored(gradients)
    if outer is None:
        return None
    matrix = as_matrix(var, transposed=outer.transposed)
    return gross_variance(outer.grads, outer.inputs, outer.spans, matrix, is_needed)


def _of_patches(x: Patches, var: RankOne) -> Tensor:
    """Every patch is taken to have the mean square of its image's channels."""
    grads = torch.linalg.vector_norm(widened(x.grads).flatten(4), dim=(2, 4)).square()
    images = torch.linalg.vector_norm(widened(x.images).flatten(3), dim=(1, 3)).square()
    by_channel = var.columns.view(x.shape[1], -1).sum(1).to(images)
    by_group = images.unflatten(1, (x.groups, -1)) @ by_channel / numel(x.images.shape[3:])
    return grads * var.rows * by_group.repeat_interleave(x.shape[0] // x.groups, 1)
