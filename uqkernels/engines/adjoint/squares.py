"""One tensor's share of the Gauss-Newton diagonal: ΣG², over examples and outputs.

As in `covariance`, G is one example's gradient, summed over all uses of the tensor before it is squared.
"""

from collections.abc import Sequence

from torch import Tensor

from uqkernels.backends.buffers import transposed
from uqkernels.engines.adjoint.gradients import Gradient, Outer, Patches, PerExampleGrad, factored, stacked
from uqkernels.ops.adjoint import gradient_squares


def add_squares(sums: Tensor, gradients: Sequence[Gradient], examples: int) -> None:
    """Adds to the contiguous `sums`, which has the tensor's shape. A tied table's can round to below zero."""
    outer, lookup = factored(gradients)
    if outer:
        _add_outer(sums.T if outer.transposed else sums, outer)
    if lookup:
        rows = lookup.distinct(sums.dtype)
        # (a + b)² = a² + b(b + 2a), and only the rows in use have a b.
        others = rows.add(outer.rows(lookup.ids, sums.dtype), alpha=2) if outer else rows
        sums.index_add_(0, lookup.ids.flatten(), (rows * others).sum(0).flatten(0, 1))
    if outer or lookup:
        return
    match gradients:
        case [Patches(are_worth_unfolding=True) as x]:
            own = sums.new_zeros(len(sums), sums.shape[2:].numel(), sums.shape[1])
            for outer in x.outers(channels_last=True):
                _add_outer(own.flatten(1), outer)
            sums += transposed(own).view_as(sums)
        case [PerExampleGrad() as x]:
            sums += x.grad.to(sums).square().sum(0)
        case _:
            for grads in stacked(gradients, examples):
                sums += grads.to(sums).square().sum((0, 1))


def _add_outer(sums: Tensor, outer: Outer) -> None:
    if outer.inputs.shape[1] == 1:
        # G² = g²(x²)ᵀ, so the whole batch and all outputs are one product.
        sums.addmm_(outer.grads[:, :, 0].to(sums).square().sum(0).T, outer.inputs[:, 0].to(sums).square())
    else:
        sums += gradient_squares(outer.grads, outer.inputs, outer.spans)
