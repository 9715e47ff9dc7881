"""A softmax over many classes, cut down to its largest logits and a histogram of the others.

Only the search for the parameters sees this. What `calibrate` reports and stores comes from all classes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.precision import widened

# The number of classes that are kept, which include the target, and of bins for the others. The bins widen
# with the distance from the top: three of them cover each doubling of it.
TOP, BINS, _BINS_PER_OCTAVE = 16, 16, 3
_PIECE = 1 << 18


class Cut(NamedTuple):
    """For R rows of logits.

    Attributes:
        chosen: [R, TOP + BINS], the classes kept, and then a member of each bin, whose noise stands for all.
        logits: [R, TOP + BINS], those of the classes kept, and then the mean logit of each bin.
        targets: [R], among the `chosen`.
        tail: [R, 2, BINS], the number of logits in each bin, and their variance.
    """

    chosen: Tensor
    logits: Tensor
    targets: Tensor
    tail: Tensor


def cut(logits: Tensor, rows: Tensor, targets: Tensor) -> Cut:
    """Cuts these `rows` of the logits, which have these `targets`, a few at a time."""
    step = max(_PIECE // logits.shape[1], 1)
    pairs = zip(rows.split(step), targets[:, None].split(step), strict=True)
    pieces = [_cut_in_place(widened(logits[some]), target) for some, target in pairs]
    return Cut(*map(torch.cat, zip(*pieces, strict=True)))


def _cut_in_place(logits: Tensor, target: Tensor) -> Cut:
    top = logits.topk(TOP).indices
    has_target = (top == target).any(1, keepdim=True)
    top[:, -1:] = top[:, -1:].where(has_target, target)
    top_logits = logits.gather(1, top)

    # A class's depth is how far its logit lies below the largest in the tail.
    largest = logits.scatter_(1, top, -torch.inf).amax(1, keepdim=True).clamp_min(-1e4)
    depth = logits.neg_().add_(largest).clamp_max_(1e4)
    bins = depth.add(1).log2_().mul_(_BINS_PER_OCTAVE).clamp_(0, BINS - 1)
    # The top classes and the masked ones go to an extra bin, which is dropped.
    bins = bins.add_(depth > 1e3).nan_to_num_().long()

    def by_bin(values: Tensor) -> Tensor:
        return depth.new_zeros(len(depth), BINS + 1).scatter_add_(1, bins, values)[:, :-1]

    count = by_bin(depth.new_ones(()).expand_as(depth))
    mean = by_bin(depth) / count.clamp_min(1)
    var = (by_bin(depth.square()) / count.clamp_min(1) - mean.square()).clamp_min(0)
    classes = torch.arange(depth.shape[1], device=depth.device).expand_as(bins)
    members = top.new_zeros(len(top), BINS + 1).scatter_reduce_(1, bins, classes, "amax")[:, :-1]
    return Cut(
        chosen=torch.cat([top, members], 1),
        logits=torch.cat([top_logits, largest - mean], 1),
        targets=(top == target).byte().argmax(1),
        tail=torch.stack([count, var], 1),
    )


def centred(logits: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """From draws [S, R, TOP + BINS] of the noise: those of the top classes, and the variance of each bin's.

    Both are relative to the top classes together, since a shift that all share changes no probability.
    """
    noise = noise - (noise[..., :TOP] * logits[:, :TOP].softmax(1)).sum(-1, keepdim=True)
    return noise[..., :TOP], noise[..., TOP:].square().mean(0)


def tail_logit(logits: Tensor, tail: Tensor, var: Tensor, temperature: Tensor) -> Tensor:
    """[R, 1]: log Σ exp over all bins, whose members have independent noise of the variance `var`.

    The sum of n log-normals is near its expectation up to a variance of 2 log n, and near its largest term
    beyond (Derrida's random energy model, 1981).
    """
    count, spread = tail.unbind(1)
    var = (spread + var) / temperature.square()
    limit = 2 * count.clamp_min(2).log()
    gain = torch.where(var <= limit, var / 2, (var.maximum(limit) * limit).sqrt() - limit / 2)
    return (logits[:, TOP:] / temperature + gain + count.log().clamp_min(-1e4)).logsumexp(1, keepdim=True)
