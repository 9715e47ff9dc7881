"""One tensor's share of the output covariance, Σ S·Gₖ·Gₗ, by the cheapest exact route.

G is one example's gradient, summed over all uses of the tensor before anything is squared. No route holds
it for a whole batch, unless it fits the workspace, or the tensor was broadcast over that batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.memory import parts
from uqkernels._core.torch_internals import concrete
from uqkernels.engines.adjoint.amplification import Amplification
from uqkernels.engines.adjoint.gradients import (
    Gradient,
    Lookup,
    Outer,
    Patches,
    PerExampleGrad,
    factored,
    stacked,
)
from uqkernels.engines.adjoint.grams import InputGrams, by_grams, multiplications
from uqkernels.engines.adjoint.transposing import transposed
from uqkernels.ops import rounded
from uqkernels.ops.adjoint import gradient_covariance
from uqkernels.ops.variances import RankOne, Variance, as_matrix, expanded, rows_of


def summed_covariance(jacobian: Any, cotangents: Tensor, variances: Mapping[Any, Variance]) -> Tensor:
    """[B, K, K], over all tensors of a `Jacobian`. If rounding could show in it, it is redone without."""
    (count, size), grams = cotangents.shape[:2], InputGrams()
    total, amplification = cotangents.new_zeros(size, count, count), None
    rounded.restart_count()
    # A sweep that may be redone must not free the record.
    may_be_redone = rounded.is_allowed() and cotangents.is_cpu
    swept = jacobian.releasing(False) if may_be_redone else jacobian
    for name, gradients, first, examples in swept.gradients(cotangents):
        cov, own = covariance(gradients, variances[name], examples, grams), slice(first, first + examples)
        total[own] += cov.to(total)
        if rounded.products_in_bytes() and cov.is_cpu:
            amplification = amplification or Amplification(cotangents)
            amplification.add(gradients, variances[name], cov, own)
    if amplification and amplification.is_too_large(total):
        with rounded.allowed(None):
            return summed_covariance(jacobian, cotangents, variances)
    return total


def covariance(
    gradients: Sequence[Gradient], var: Variance, examples: int, grams: InputGrams | None = None
) -> Tensor:
    """[B, K, K], in the dtype of `var`. Calls that are given the same `grams` may share work."""
    grams = grams or InputGrams()
    outer, lookup = factored(gradients)
    if lookup:
        return _of_rows(lookup, outer, var, grams)
    if outer:
        return _of_outer(outer, as_matrix(var, transposed=outer.transposed), grams)
    match gradients:
        case [Patches(is_pointwise=True) as x] if (found := _of_pixels(x, var)) is not None:
            return found
        case [Patches(are_worth_unfolding=True) as x]:
            # The variances are reordered to suit the patches, unless they are the larger of the two.
            reorders = isinstance(var, RankOne) or concrete(examples * x.tokens) > x.shape[0]
            var = _channels_last(var) if reorders else as_matrix(var)
            return torch.cat([_of_outer(outer, var, grams) for outer in x.outers(channels_last=reorders)])
        case [PerExampleGrad() as x]:
            weights = x.by_example(expanded(var).flatten(), 0, x.block)
            return _weighted(x.by_example(x.grad.reshape(x.count, -1), 1, x.block), weights)
    weights = expanded(var).flatten()
    return torch.cat([_weighted(grads, weights) for grads in stacked(gradients, examples)])


def _of_pixels(x: Patches, var: Variance) -> Tensor | None:
    """The kernel for bytes rounds its operands in either layout, so nothing is transposed for it."""
    if not (isinstance(var, Tensor) and var.is_cpu and rounded.backend_for(x.grads, x.images, var)):
        return None
    outer = x.by_pixel()
    return rounded.covariance(outer.grads, outer.inputs, var.flatten(1), None)


def _channels_last(var: Variance) -> Variance:
    """A convolution's variances, [O, C, *window], as the matrix [O, window·C]."""
    if isinstance(var, Tensor):
        return transposed(var.flatten(2)).flatten(1)
    return as_matrix(replace(var, columns=var.columns.reshape(var.shape[1], -1).T.flatten()))


def _weighted(grads: Tensor, weights: Tensor, others: Tensor | None = None) -> Tensor:
    """Σ weights·gradsₖ·othersₗ, from [K, B, ...] and [n] or [B, n]. The others default to the same."""

    def rows(x: Tensor) -> Tensor:
        return x.to(weights).reshape(*x.shape[:2], -1).transpose(0, 1)

    left = rows(grads)
    return (left * weights.unsqueeze(-2)) @ (left if others is None else rows(others)).mT


def _of_outer(outer: Outer, var: Variance, grams: InputGrams) -> Tensor:
    count, examples, tokens, outputs = outer.grads.shape
    width = outer.inputs.shape[-1]
    if tokens == 1:
        # Gₖ·Gₗ = gₖgₗ(x²)ᵀ, so the whole batch is one product.
        if isinstance(var, RankOne):
            sums = outer.inputs[:, 0].to(var.columns).square() @ var.columns
            return _weighted(outer.grads, var.rows) * sums[:, None, None]
        return _weighted(outer.grads, outer.inputs[:, 0].to(var).square() @ var.T)
    if isinstance(var, RankOne):
        # The other route forms G, and then its K(K + 1)/2 products.
        if multiplications(count, tokens, outputs, width) <= count * outputs * width * (
            tokens + (count + 1) / 2
        ):
            runs = parts(examples, count * tokens * (tokens + outputs) + tokens * (tokens + width))
            found = [cov for run in runs if (cov := by_grams(outer.of(run), var, grams)) is not None]
            if sum(map(len, found)) == examples:
                return torch.cat(found)
        var = expanded(var)
    if count == 1 and not var.is_contiguous():
        # G's transpose has the same sum, and its variances lie in rows as they are stored.
        return gradient_covariance(outer.inputs[None], outer.grads[0], var.T, outer.spans).to(var)
    return gradient_covariance(outer.grads, outer.inputs, var, outer.spans).to(var)


def _of_rows(lookup: Lookup, outer: Outer | None, var: Variance, grams: InputGrams) -> Tensor:
    """For an embedding table, which may also be the weight of a linear layer. Only rows in use are read."""
    weights = rows_of(var, lookup.ids).flatten(1)
    rows = lookup.distinct(weights.dtype)
    if outer is None:
        return _weighted(rows, weights)
    cross = _weighted(rows, weights, outer.rows(lookup.ids, weights.dtype))
    return _of_outer(outer, var, grams) + _weighted(rows, weights) + cross + cross.mT
