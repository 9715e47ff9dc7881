"""The covariance of all logits, from that along a few directions and a template for the others.

Σ = D(Σ_head + AᵀMA + s(T − AᵀA))D, with the template T = WWᵀ + ρI + τ11ᵀ and the slopes D. The directions U
are orthonormal under T, and A = UT. So the covariance along them is exactly M, beside the last layer's own
share Σ_head. In all other directions it is s times the template.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import has_float64, without_autocast
from uqkernels.backends.interface.softmax import MarginCovariance
from uqkernels.backends.reference.softmax import MASKED
from uqkernels.backends.reference.softmax.directions import LEAST_REMAINDER, Directions, directions
from uqkernels.backends.reference.softmax.factors import without_masked

# The bulk is at least this share of the shift, so that their ratio stays within float32's digits.
LEAST_BULK = 1e-6


class TemplateFit(NamedTuple):
    """M [B, K, K], s [B], τ [B], and U and A [B, K, C]."""

    table: Tensor
    bulk: Tensor
    shift: Tensor
    directions: Tensor
    images: Tensor


def margin_covariance(a: MarginCovariance) -> tuple[Tensor, Tensor]:
    lines = [x for x in (a.bulk_offset, a.bulk_slope, a.shift_offset, a.shift_slope) if x is not None]
    with without_autocast(a.logits.device):
        weight = a.weight.to(a.logits)
        found = directions(a.logits, a.slopes, weight, a.draws, a.ranked)
        head = a.head.diag_embed() if a.head is not None and a.head.dim() == 2 else a.head
        vectors = found.vectors[:, : a.table.shape[1]]
        table = without_head(a.table, 0 if head is None else vectors @ head @ vectors.mT)
        table, bulk, shift, _, images = fit_template(table, found, a.ranked, lines)
        cov = template_blocks(table, bulk, shift, images, weight, found.ridge)
    if head is not None:
        cov = cov + head
    if a.slopes is not None:
        cov = cov * (a.slopes[:, :, None] * a.slopes[:, None])
    cov = without_masked(cov, ~(a.logits <= MASKED))
    return cov.diagonal(dim1=1, dim2=2).clamp_min(0), cov


def without_head(total: Tensor, of_head: Tensor | float) -> Tensor:
    """Rounding, or a weight that is also an embedding, may leave a variance below zero. It becomes zero."""
    table = total - of_head
    if table.shape[1] == 1:
        return table.clamp_min(0)
    return table.clamp_min(0).where(torch.eye(table.shape[1], dtype=torch.bool, device=table.device), table)


def fit_template(table: Tensor, found: Directions, ranked: int, lines: Sequence[float]) -> TemplateFit:
    """`table` is of the first directions. A calibration's `lines` stand in for those that got no pass."""
    count, vectors, images = table.shape[1], found.vectors, found.images
    norms = torch.linalg.vecdot(vectors, images)
    _, bulk, of_shift = levels(table, norms, ranked, lines)
    bulk = torch.maximum(bulk, LEAST_BULK * of_shift)
    # A shift that is larger than the template expects becomes part of the template.
    shift = ((of_shift / bulk - 1) * norms[:, -1]).where(of_shift > bulk, 0)

    is_shift_fitted = len(lines) > 2 and count < norms.shape[1]
    wide = torch.float64 if has_float64(vectors.device) else vectors.dtype
    vectors, images = (
        (torch.cat([x[:, :count], x[:, -1:]], 1) if is_shift_fitted else x[:, :count]).to(wide)
        for x in (vectors, images)
    )
    images = torch.addcmul(images, shift[:, None, None], vectors.sum(2, keepdim=True))
    turn = _whitening(vectors @ images.mT)
    table = turn[:, :count, :count] @ table.to(wide) @ turn[:, :count, :count].mT
    if is_shift_fitted:  # One that is smaller counts as measured.
        table = F.pad(table, (0, 1, 0, 1))
        table[:, -1, -1] = torch.minimum(of_shift, bulk)
    table, vectors, images = (x.to(bulk.dtype) for x in (table, turn @ vectors, turn @ images))
    return TemplateFit(table, bulk, shift, vectors, images)


def levels(
    table: Tensor, norms: Tensor, ranked: int, lines: Sequence[float]
) -> tuple[Tensor, Tensor, Tensor]:
    """The variance over the template's, [B]: along the margin, in the bulk, and along the shift."""
    count, random = table.shape[1], norms.shape[1] - ranked - 1
    is_used = norms[:, :count] > 0
    each = (table.diagonal(dim1=1, dim2=2) / norms[:, :count]).where(is_used, 0)
    margin = each[:, 0]
    fitted = [_on_line(margin, *line) for line in zip(lines[::2], lines[1::2], strict=True)]

    bulk = fitted[0] if fitted else margin
    if random and count > ranked:
        used = is_used[:, ranked : ranked + random].sum(1)
        bulk = (each[:, ranked : ranked + random].sum(1) / used).where(used > 0, bulk)
    if count > ranked + random:
        # Without random directions the ranked ones cover all differences, and only the shift is left.
        return margin, bulk if random else each[:, -1], each[:, -1]
    return margin, bulk, fitted[1] if len(fitted) > 1 else bulk


def template_blocks(
    table: Tensor, bulk: Tensor, shift: Tensor, images: Tensor, weight: Tensor, ridge: Tensor
) -> Tensor:
    """AᵀMA + s(T − AᵀA), for the classes that `images` and `weight` hold. Each row may have its own."""
    eye = torch.eye(images.shape[2], dtype=table.dtype, device=table.device)
    rest = weight @ weight.mT + ridge * eye + shift[:, None, None] - images.mT @ images
    return images.mT @ table @ images + bulk[:, None, None] * rest


def _whitening(gram: Tensor) -> Tensor:
    """R with R·gram·Rᵀ = I, by Gram-Schmidt on [B, K, K]. A dependent direction gets a row of zeros."""
    count = gram.shape[1]
    if count == 1:
        return gram.rsqrt().where(gram > 0, 0)
    floors, zero = LEAST_REMAINDER * gram.diagonal(dim1=1, dim2=2), gram.new_zeros(())
    eye = torch.eye(count, dtype=gram.dtype, device=gram.device).expand_as(gram)
    # The steps that take one direction off the others in `gram` also turn the identity into R.
    both = torch.cat([gram, eye], 2)
    rows = []
    for k in range(count):
        norm = both[:, 0, k]
        row = both[:, :1] * norm.rsqrt().where(norm > floors[:, k], zero)[:, None, None]
        rows.append(row[:, :, count:])
        if k + 1 < count:
            both = torch.addcmul(both[:, 1:], row[:, :, k + 1 : count].mT, row, value=-1)
    return torch.cat(rows, 1)


def _on_line(margin: Tensor, offset: float, slope: float) -> Tensor:
    return (offset + slope * margin.log()).exp().where(margin != 0, 0)
