"""The curvature of an earlier fit, read back from its form, for `update` to add to that of new data.

A posterior's precision is H + λ, where H is in units of the noise that the fit ended with.
"""

import torch
from torch import Tensor

from uqkernels.engines.jacobians import terms
from uqkernels.posteriors.curvature.solvers.factors import Factor
from uqkernels.posteriors.forms.base import Form
from uqkernels.posteriors.forms.dense import Dense
from uqkernels.posteriors.forms.kernel import Kernel
from uqkernels.posteriors.forms.kronecker import Kronecker


def _eigenvalues(variances: Tensor, precision: float) -> Tensor:
    """Those of H, from the variances along its eigenvectors."""
    return (1 / variances - precision).clamp_min_(0)


def earlier_rows(form: Kernel, device: torch.device) -> tuple[terms.Rows, int]:
    """The rows of G, and their number."""
    weight = (form.precision / form.ridge) ** 0.5

    def weighted(x: terms.Terms) -> terms.Terms:
        return x._replace(left=x.left * weight) if x.right is None else x._replace(right=x.right * weight)

    rows = {name: [weighted(terms.Terms(*x)) for x in each] for name, each in form.terms.items()}
    return terms.joined([(rows, len(form.lower))], device)


def earlier_matrix(form: Form, span: Tensor | None, device: torch.device) -> Tensor:
    """H in float64. With a `span` of a head's features that contains the form's own, it is in that basis."""
    if isinstance(form, Kernel):
        rows, size = earlier_rows(form, device)
        units = torch.eye(size, dtype=torch.float64, device=device)
        dense = terms.pull(terms.tiled(rows), form.subspace, units, units.new_zeros(size, form.subspace.size))
        return dense.T @ dense
    form = form.mapped(lambda x: x.to(device, torch.float64))
    if isinstance(form, Kronecker):  # A regression's head, whose outputs are independent.
        ((_, basis, variances),) = form.blocks.values()
        values = _eigenvalues(variances, form.precision or 0)
        return torch.block_diag(*(x.diag() if basis is None else (basis * x) @ basis.T for x in values))
    assert isinstance(form, Dense)
    inverse = form.root.inverse()
    matrix = inverse.T @ inverse
    matrix.diagonal().sub_(form.precision or 0)
    if form.span is None:
        return matrix
    change = form.span if span is None else span.T @ form.span
    classes = len(matrix) // change.shape[1]
    blocks = matrix.view(classes, -1, classes, change.shape[1])
    return torch.einsum("ia,cadb,jb->cidj", change, blocks, change).reshape(classes * len(change), -1)


def add_earlier_factors(form: Kronecker, name: str, left: Factor, right: Factor) -> None:
    """A block's factors are the partial traces of its H, so they add up as if one pass had seen all data."""
    *bases, variances = (x if x is None else x.to(left.sum.device).double() for x in form.blocks[name])
    assert variances is not None
    values = _eigenvalues(variances, form.precision or 0)
    for factor, basis, sums in zip((left, right), bases, (values.sum(1), values.sum(0)), strict=True):
        if basis is None:
            factor.diagonal += sums
        else:
            factor.add(basis.T, sums.sqrt())
