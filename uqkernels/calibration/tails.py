"""A softmax over many classes, cut down to its largest logits and a histogram of the others.

Only the search for the parameters sees this. What `calibrate` reports and stores comes from all classes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.precision import widened

# The classes that are kept, with the target. The bins of the others widen, three to a doubling of depth.
TOP, BINS, _BINS_PER_OCTAVE = 16, 16, 3
_PIECE = 1 << 18


class Cut(NamedTuple):
    """For R rows of logits.

    Attributes:
        chosen: [R, TOP + BINS], the classes kept, and then one that has the noise of each bin.
        logits: theirs, with the mean logit of each bin.
        targets: [R], among the `chosen`.
        tail: [R, 2, BINS], the number of logits in each bin, and their variance.
    """

    chosen: Tensor
    logits: Tensor
    targets: Tensor
    tail: Tensor


def cut(logits: Tensor, rows: Tensor, targets: Tensor) -> Cut:
    """Of these `rows`, which have these `targets`."""

    def pieces() -> Iterator[Cut]:
        step = max(_PIECE // logits.shape[1], 1)
        for some, target in zip(rows.split(step), targets[:, None].split(step), strict=True):
            x = widened(logits[some])
            top = x.topk(TOP).indices
            top[:, -1:] = top[:, -1:].where((top == target).any(1, keepdim=True), target)
            kept = x.gather(1, top)
            edge = x.scatter_(1, top, -torch.inf).amax(1, keepdim=True).clamp_min(-1e4)
            # A last, extra bin takes the classes that are kept or masked.
            depth = x.neg_().add_(edge).clamp_max_(1e4)
            bins = (
                depth.add(1)
                .log2_()
                .mul_(_BINS_PER_OCTAVE)
                .clamp_(0, BINS - 1)
                .add_(depth > 1e3)
                .nan_to_num_()
                .long()
            )
            count, first, second = (
                x.new_zeros(len(x), BINS + 1).scatter_add_(1, bins, y)[:, :-1]
                for y in (x.new_ones(()).expand_as(x), depth, depth.square())
            )
            classes = torch.arange(x.shape[1], device=x.device).expand_as(bins)
            members = top.new_zeros(len(x), BINS + 1).scatter_reduce_(1, bins, classes, "amax")[:, :-1]
            mean = first / count.clamp_min(1)
            tail = torch.stack([count, (second / count.clamp_min(1) - mean.square()).clamp_min(0)], 1)
            yield Cut(
                torch.cat([top, members], 1),
                torch.cat([kept, edge - mean], 1),
                (top == target).byte().argmax(1),
                tail,
            )

    return Cut(*map(torch.cat, zip(*pieces(), strict=True)))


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
    var, limit = (spread + var) / temperature.square(), 2 * count.clamp_min(2).log()
    gain = torch.where(var <= limit, var / 2, (var.maximum(limit) * limit).sqrt() - limit / 2)
    return (logits[:, TOP:] / temperature + gain + count.log().clamp_min(-1e4)).logsumexp(1, keepdim=True)
