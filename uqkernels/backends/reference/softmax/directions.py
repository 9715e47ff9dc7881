"""The directions in which "margin" takes its backward passes, in the order in which they matter.

1. Ranked: the margin, and then the top class less the third likeliest, the fourth, and so on.
2. Random: each sums to zero, so that a shift of all logits does not show in it.
3. The shift: the mean of all logits. No probability depends on it, but the variance of each logit does.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.precision import without_autocast
from uqkernels.backends.interface.softmax import MarginDirections
from uqkernels.backends.reference.softmax import MASKED

# ρ over the mean diagonal of WWᵀ. It gives the template full rank, also with more classes than features.
RIDGE = 1e-3
# A class whose slope is below this share of the largest has no noise worth measuring.
LEAST_SLOPE = 1e-3
# A direction is dependent on others if they leave less than this share of its squared length.
LEAST_REMAINDER = 1e-5


class Directions(NamedTuple):
    """K directions for each example, [B, K, C].

    Attributes:
        cotangents: for the model's output.
        vectors: the same for the logits before the slopes, so times the slopes.
        images: the vectors times WWᵀ + ρI.
        ridge: ρ.
    """

    cotangents: Tensor
    vectors: Tensor
    images: Tensor
    ridge: Tensor


def margin_directions(a: MarginDirections) -> tuple[Tensor]:
    if a.passes <= a.ranked:
        cotangents = _ranked(a.logits, a.ranked)
    else:
        with without_autocast(a.logits.device):
            cotangents = directions(a.logits, a.slopes, a.weight.to(a.logits), a.draws, a.ranked).cotangents
    return (cotangents[:, : a.passes].transpose(0, 1).contiguous(),)


def directions(
    logits: Tensor, slopes: Tensor | None, weight: Tensor, draws: Tensor | None, ranked: int
) -> Directions:
    """The ranked directions, the random ones and the shift. None depends on another example.

    The standard normal `draws` are [random, C], or [B, random, C].
    """
    ridge = torch.linalg.vector_norm(weight).square() * (RIDGE / len(weight))
    ridge = ridge + (ridge == 0)  # Without a weight, the template is the identity.
    is_live = logits > MASKED
    if slopes is not None:
        sizes = slopes.abs().where(is_live, 0)
        is_live = sizes > LEAST_SLOPE * sizes.amax(1, keepdim=True)
    is_live = is_live[:, None]
    shift = is_live / is_live.sum(2, keepdim=True, dtype=logits.dtype).clamp_min(1)

    contrasts = _ranked(logits, ranked)
    vectors = [contrasts if slopes is None else contrasts * slopes[:, None], shift]
    if draws is not None:
        draws = draws / math.sqrt(logits.shape[1])
        vectors.insert(1, (draws - (shift * draws).sum(2, keepdim=True)) * is_live)
    joined = torch.cat(vectors, 1)
    pairs = torch.stack([joined, torch.addcmul((joined @ weight) @ weight.T, ridge, joined)])
    if draws is not None:
        pairs = _away_from_margin(pairs, slice(ranked, -1))

    others = pairs[0, :, ranked:]
    if slopes is not None:
        others = (others / slopes[:, None]).where(is_live, 0)
    return Directions(torch.cat([contrasts, others], 1), pairs[0], pairs[1], ridge)


def _ranked(logits: Tensor, count: int) -> Tensor:
    """[B, count, C]. The margin is the top class, less the softmax of the others."""
    top = logits.argmax(1, keepdim=True)
    # A tensor, as AOTInductor writes invalid C++ for a scatter of an infinite number.
    others = logits.scatter(1, top, logits.new_full(top.shape, -math.inf))
    margin = (-others.softmax(1).nan_to_num(0)).scatter(1, top, 1)[:, None]
    if count == 1:
        return margin
    # The margin leans on the second class, so the differences start at the third.
    values, classes = (x[:, 1:, None] for x in others.topk(count))
    numbers = torch.arange(logits.shape[1], device=logits.device)
    differences = (numbers == top[:, None]).to(logits.dtype) - (numbers == classes).to(logits.dtype)
    return torch.cat([margin, differences.where(values > MASKED, 0)], 1)


def _away_from_margin(pairs: Tensor, random: slice) -> Tensor:
    """Makes the random directions orthogonal to the margin, whose variance is often far above the others'.

    `pairs` holds the vectors and their images. Only the margin's part that sums to zero is taken off.
    """
    margin, draws, shift = pairs[:, :, :1], pairs[:, :, random], pairs[:, :, -1:]
    margin = torch.addcmul(margin, margin[0].sum(2, keepdim=True), shift, value=-1)
    norm = margin[0] @ margin[1].mT
    along_margin = (draws[0] @ margin[1].mT / norm).where(norm > 0, 0)
    rest = torch.addcmul(draws, along_margin, margin, value=-1)
    is_left = torch.linalg.vecdot(*rest) > LEAST_REMAINDER * torch.linalg.vecdot(*draws)
    return torch.cat([pairs[:, :, : random.start], rest.where(is_left[..., None], 0), shift], 2)
