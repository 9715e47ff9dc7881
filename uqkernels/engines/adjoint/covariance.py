"""Each tensor's share of the output covariance, Σ S·Gₖ·Gₗ, from whichever form its gradients have.

G is one example's gradient, summed over all uses of the tensor before anything is squared. No route holds
it for a whole batch, unless it fits the workspace, or the tensor was broadcast over that batch.

A linear weight with one token per example has G² = g²(x²)ᵀ, so the whole batch is one product. With more
tokens, a kernel forms G a tile at a time, or at rank one two Gram matrices stand in for it. A convolution
takes the same routes on its patches, and an embedding only the rows in use.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.graphs import is_in_graph
from uqkernels._core.torch_internals import concrete
from uqkernels.backends.buffers import transposed
from uqkernels.engines.adjoint.amplification import RoundedSweep
from uqkernels.engines.adjoint.chains.sums import CovarianceSum
from uqkernels.engines.adjoint.gradients import (
    Gradient,
    Lookup,
    Outer,
    Patches,
    PerExampleGrad,
    factored,
    joined,
    stacked,
)
from uqkernels.ops.cache import weight_cache
from uqkernels.ops.covariance import may_round_covariance, outer_covariance, weighted_products
from uqkernels.ops.fused import is_observed
from uqkernels.ops.variances import RankOne, Variance, as_matrix, expanded, rows_of


def summed_covariance(jacobian: Any, cotangents: Tensor, variances: Mapping[Any, Variance]) -> Tensor:
    """[B, K, K], over all tensors of a `Jacobian`. If rounding could show in it, it is redone without."""
    if jacobian.rounding is None:
        return _sweep(jacobian, cotangents, variances, None)
    rounded = RoundedSweep(jacobian.rounding, cotangents)
    # A sweep that may be redone must not free the record. Only a CPU's can be.
    first_try = jacobian.releasing(False) if cotangents.is_cpu else jacobian
    total = _sweep(first_try, cotangents, variances, rounded)

    verdict = rounded.must_be_redone(total)
    if verdict is not None and is_in_graph(verdict):
        jacobian.rounding.verdicts.append(verdict)
    elif verdict:
        return _sweep(jacobian, cotangents, variances, None)
    return total


def _sweep(
    jacobian: Any, cotangents: Tensor, variances: Mapping[Any, Variance], rounded: RoundedSweep | None
) -> Tensor:
    sums = CovarianceSum(cotangents, variances)
    for name, gradients, first, examples in jacobian.gradients(cotangents, rounded, sums):
        own = slice(first, first + examples)
        cov = None if rounded is None else rounded.covariance(gradients, variances[name], own)
        if cov is None:
            cov = covariance(gradients, variances[name], examples, may_round=rounded is not None)
            if rounded is not None:
                rounded.add(gradients, variances[name], cov, own)
        sums.add(cov, own)
    return sums.total()


def covariance(
    gradients: Sequence[Gradient], var: Variance, examples: int, may_round: bool = False
) -> Tensor:
    """[B, K, K], in the dtype of `var`."""
    outer, lookup = factored(gradients)
    if lookup:
        return _of_table(lookup, outer, var, may_round)
    if outer:
        return _of_outer(outer, as_matrix(var, transposed=outer.transposed), may_round)
    match gradients:
        case [Patches(is_pointwise=True) as patches] if may_round and isinstance(var, Tensor):
            # The kernel for bytes reads either layout, so nothing is transposed for it.
            pixels, matrix = patches.by_pixel(), var.flatten(1)
            if may_round_covariance(pixels.grads, pixels.inputs, matrix):
                return _of_outer(pixels, matrix, may_round)
    match gradients:
        case [Patches(are_worth_unfolding=True) as x]:
            # A CPU reorders the variances to suit the patches, unless they are the larger of the two.
            is_smaller = isinstance(var, RankOne) or concrete(examples * x.tokens) > x.shape[0]
            reorders = is_smaller and x.grads.is_cpu
            var = _channels_last(var) if reorders else as_matrix(var)
            return joined([_of_outer(outer, var, may_round) for outer in x.outers(channels_last=reorders)], 0)
        case [PerExampleGrad() as x]:
            weights = x.by_example(expanded(var).flatten(), 0, x.block)
            return weighted_products(x.by_example(x.grad.reshape(x.count, -1), 1, x.block), weights)
    weights = expanded(var).flatten()
    return joined([weighted_products(grads, weights) for grads in stacked(gradients, examples)], 0)


def _channels_last(var: Variance) -> Variance:
    """A convolution's variances, [O, C, *window], as the matrix [O, window·C]."""
    if isinstance(var, RankOne):
        return as_matrix(replace(var, columns=var.columns.reshape(var.shape[1], -1).T.flatten()))
    if not weight_cache.is_constant(var) or 1 in var.flatten(2).shape[1:]:
        return transposed(var.flatten(2)).flatten(1)

    def kept() -> Tensor:
        matrix = var.flatten(2).mT.clone(memory_format=torch.contiguous_format).flatten(1)
        if not is_observed([matrix]):
            weight_cache.declare_constant([matrix])  # So that it is packed once, too.
        return matrix

    return weight_cache.of_weights([var], "channels last", kept)


def _of_outer(outer: Outer, var: Variance, may_round: bool) -> Tensor:
    return outer_covariance(outer.grads, outer.inputs, outer.spans, var, may_round)


def _of_table(lookup: Lookup, outer: Outer | None, var: Variance, may_round: bool) -> Tensor:
    """For an embedding table, which may also be the weight of a linear layer. Only rows in use are read."""
    weights = rows_of(var, lookup.ids).flatten(1)
    rows = lookup.distinct(weights.dtype)
    of_rows = weighted_products(rows, weights)
    if outer is None:
        return of_rows
    cross = weighted_products(rows, weights, outer.rows(lookup.ids, weights.dtype))
    return _of_outer(outer, var, may_round) + of_rows + cross + cross.mT
