"""Attention moments on torch's products, a block of queries at a time, so that memory is linear in length.

This is a GPU's backward pass, which recomputes each block, and serves the calls that the CPU's kernels do not
take. The formula and the two ways in which it cancels are in `reference/moments/attention.py`. Nothing here
is differentiable.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.precision import without_autocast
from uqkernels.backends.interface.moments import Attention
from uqkernels.backends.interface.types import Wanted
from uqkernels.backends.reference.moments.attention import score_scale
from uqkernels.backends.reference.moments.linear import second_moment

# The queries in a block, and the scores that it aims to hold: a CPU thread's share fits its own cache, and
# a GPU's block is large enough to hide the launches.
CPU_QUERIES, SCORES_PER_THREAD = 128, 2**17
GPU_QUERIES, GPU_SCORES = 1024, 2**25


class _Block:
    """Some heads' queries, and the softmax over the keys that they may see. Tensors are [heads, ., .]."""

    def __init__(self, a: Attention, shared: Sequence[Any], at: tuple[slice, ...]) -> None:
        """`at` picks examples, heads and queries. `shared` has their k, k_var, k² + k_var, v, v_var."""
        self.at = at
        self.scale = score_scale(a.q, a.scale)
        self.keys = slice(at[2].stop if a.is_causal else None)
        if a.is_causal and at[2].stop < shared[0].shape[1]:
            shared = [x if x is None else x[:, self.keys] for x in shared]
        self.q = _part(a.q, at).float()
        self.q_var: Any = None if a.q_var is None else _part(a.q_var, at).float()
        self.k, self.k_var, self.k_second, self.v, self.v_var = shared
        scores = _product(self.q, self.k.mT, self.scale)
        self.shape = (*(span.stop - span.start for span in at), scores.shape[2])
        self.blind: Tensor | None = None  # The queries that may see no key.
        if a.is_causal:
            diagonal = scores[:, :, at[2].start :]
            diagonal += scores.new_full(diagonal.shape[1:], -torch.inf).triu_(1)
        elif a.mask is not None:
            mask = self.part_of_mask(a.mask)
            bias = torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask
            scores.view(self.shape).add_(bias)
            blind = bias.amax(-1, keepdim=True).isneginf()
            # On a CPU, this test costs less than the masking that it saves. On a GPU it would be a wait.
            if not blind.is_cpu or blind.any():
                self.blind = blind.expand(*self.shape[:3], 1).flatten(0, 1)
        self.weights = self.unless_blind(scores.softmax(-1))

    def part_of_mask(self, mask: Tensor) -> Tensor:
        spans = zip(self.at, mask.shape, strict=False)
        return mask[tuple(at if size > 1 else slice(None) for at, size in spans)]

    def unless_blind(self, x: Tensor) -> Tensor:
        return x if self.blind is None else x.masked_fill_(self.blind, 0)

    def score_var(self) -> Tensor:
        factor = self.scale**2
        if self.q_var is None:
            return _product(self.q.square(), self.k_var.mT, factor)
        var = _product(self.q_var, self.k_second.mT, factor)
        return var if self.k_var is None else var.baddbmm_(self.q.square(), self.k_var.mT, alpha=factor)

    def split(self) -> tuple[Tensor, ...]:
        """Terms in which nothing cancels: a centre, the values less it, the mean less it, each query's top
        key, and the mean less that key's value.

        Only a weight above a half must be taken out. Rounding the weights finds it in vectorised passes,
        which `argmax` lacks. A query without one gets key 0, for which the algebra holds just as well.
        """
        weights = self.weights
        heads, keys, width = self.v.shape
        # A NaN query must not reach the others.
        shares = weights.nansum(1, keepdim=True)
        centre = (shares @ self.v).div_(shares.sum(2, keepdim=True).clamp_min_(1))
        centred = torch.sub(self.v, centre, out=self.v.new_empty(self.v.shape))

        places = torch.arange(keys, dtype=torch.float32, device=weights.device)
        top = weights.round().flatten(0, 1).mv(places).long().clamp_(0, keys - 1).view(heads, -1, 1)
        rows = top + torch.arange(0, heads * keys, keys, device=top.device).view(-1, 1, 1)
        top_value = centred.flatten(0, 1).index_select(0, rows.flatten()).view(heads, -1, width)
        top_weight = weights.gather(2, top)

        others = weights.scatter_(2, top, 0.0) @ centred
        gap = torch.addcmul(others, weights.sum(2, keepdim=True), top_value, value=-1)
        weights.scatter_(2, top, top_weight)
        return centre, centred, others.addcmul_(top_weight, top_value), top, gap


def attention_forward(a: Attention, mean: Tensor, var: Tensor) -> None:
    q_var, k_var, v_var = map(_nan_if_negative, (a.q_var, a.k_var, a.v_var))
    with without_autocast(mean.device):
        for block in _blocks(a._replace(q_var=q_var, k_var=k_var, v_var=v_var)):
            out_mean, out_var = (_part(x, block.at) for x in (mean, var))
            if block.q_var is not None or block.k_var is not None:
                attend = _one_query if mean.shape[2] == 1 else _many_queries
                attend(block, out_mean, out_var)
            else:
                out_mean.copy_(block.weights @ block.v)
                out_var[:] = 0 if block.v_var is None else block.weights.square_() @ block.v_var
            block.unless_blind(out_mean)
            block.unless_blind(out_var)
            del block  # The next one can then reuse its memory, which is in cache.


def _one_query(block: _Block, out_mean: Tensor, out_var: Tensor) -> None:
    """As in generation. The deviations μⱼ − mean then take no more memory than the values."""
    mean = block.weights @ block.v
    deviations = block.v - mean
    # The rounding of the mean may be as large as the deviation of a key that has nearly all the weight.
    deviations -= block.weights @ deviations
    squares = block.weights.square_()
    var = block.score_var().mul_(squares) @ deviations.square_()
    out_mean.copy_(mean)
    out_var.copy_(var if block.v_var is None else var.baddbmm_(squares, block.v_var))


def _many_queries(block: _Block, out_mean: Tensor, out_var: Tensor) -> None:
    centre, centred, mean, top, gap = block.split()
    torch.add(mean, centre, out=out_mean)
    squares = block.weights.square_()
    w = block.score_var().mul_(squares)
    top_w = w.gather(2, top)
    w.scatter_(2, top, 0.0)
    cross = (mean * w.sum(2, keepdim=True).mul_(-0.5)).baddbmm_(w, centred)
    var = cross.mul_(mean).baddbmm_(w, centred.square_(), beta=-2).clamp_min_(0)
    if block.v_var is not None:
        var.baddbmm_(squares, block.v_var)
    torch.addcmul(var, top_w, gap.square_(), out=out_var)


def attention_backward(a: Attention, grad_mean: Tensor, grad_var: Tensor, grads: Wanted) -> None:
    """Adds to `grads`: float32 or None for each operand. Those of keys and values have the queries' heads."""
    with without_autocast(grad_mean.device):
        for block in _blocks(a):
            places = [block.at] * 2 + [(*block.at[:2], block.keys)] * 4
            own = [x if x is None else _part(x, at) for x, at in zip(grads, places, strict=False)]
            gm, gv = (_part(x, block.at).float() for x in (grad_mean, grad_var))
            by_score = _block_backward(block, gm, gv, own)
            if grads[6] is not None:
                by_mask = block.part_of_mask(grads[6])
                by_mask += by_score.view(block.shape).sum_to_size(by_mask.shape)


def _block_backward(block: _Block, gm: Tensor, gv: Tensor, grads: Sequence[Any]) -> Tensor:
    """Adds a block's share to the gradients, and returns the gradient of its scores."""
    by_q, by_q_var, by_k, by_k_var, by_v, by_v_var = grads
    weights, values = block.weights, block.v
    squares = weights.square()
    by_squares = None if block.v_var is None else gv @ block.v_var.mT
    _add(by_v_var, squares.mT, gv)

    if block.q_var is None and block.k_var is None:
        by_weights = gm @ values.mT
        _add(by_v, weights.mT, gm)
    else:
        _, values, mean, top, gap = block.split()
        score_var = block.score_var()
        gv_mean, gv_gap = gv * mean, gv * gap
        # The gradient of w = A²s is Σ gv·(μⱼ − mean)².
        by_w = (gv @ values.square().mT).baddbmm_(gv_mean, values.mT, alpha=-2)
        by_w.add_((gv_mean * mean).sum(2, keepdim=True))
        by_w.scatter_(2, top, (gv_gap * gap).sum(2, keepdim=True))
        by_squares = by_w * score_var if by_squares is None else by_squares.addcmul_(by_w, score_var)
        w = score_var.mul_(squares)
        top_w = w.gather(2, top)
        w.scatter_(2, top, 0.0)
        # Σⱼ 2·gv·wⱼ(μⱼ − mean), without the top key and with it. The mean's gradient is less by the latter.
        of_others = (w @ values).addcmul_(w.sum(2, keepdim=True), mean, value=-1).mul_(gv).mul_(2)
        of_all = torch.addcmul(of_others, top_w, gv_gap, value=-2)
        given, gm = gm, gm - of_all
        if by_v is not None:
            by_v.addcmul_(values, w.mT @ gv, value=2).baddbmm_(w.mT, gv_mean, alpha=-2)
            others = weights.scatter(2, top, 0.0)
            # The top key's own two terms would cancel. The variance's gradients add up to zero over the keys,
            # so it takes the opposite of the others'.
            to_top = weights.gather(2, top) * given + others.sum(2, keepdim=True) * of_all - of_others
            by_v.baddbmm_(others.mT, gm).baddbmm_(w.zero_().scatter_(2, top, 1.0).mT, to_top)
        # A softmax ignores a shift, so μⱼ − mean may stand for μⱼ.
        by_weights = (gm @ values.mT).sub_((gm * mean).sum(2, keepdim=True))
        by_weights.scatter_(2, top, -(gm * gap).sum(2, keepdim=True))

        by_s = by_w.mul_(squares)
        factor = block.scale**2
        _add(by_q_var, by_s, block.k_second, factor)
        if by_k_var is not None:
            _add(by_k_var, by_s.mT, second_moment(block.q, block.q_var), factor)
        if by_q is not None and block.k_var is not None:
            by_q.addcmul_(block.q, by_s @ block.k_var, value=2 * factor)
        if by_k is not None and block.q_var is not None:
            by_k.addcmul_(block.k, by_s.mT @ block.q_var, value=2 * factor)

    by_score = by_weights.mul_(weights)
    if by_squares is not None:
        by_score.addcmul_(squares, by_squares, value=2)
    by_score.addcmul_(weights, by_score.sum(2, keepdim=True), value=-1)
    _add(by_q, by_score, block.k, block.scale)
    _add(by_k, by_score.mT, block.q, block.scale)
    return by_score


def _blocks(a: Attention) -> Iterator[_Block]:
    """A block spans several examples only with all their heads, so that its part of a result is a view."""
    batch, heads, queries, features = a.q.shape
    height, room = CPU_QUERIES, SCORES_PER_THREAD * torch.get_num_threads()
    if not a.q.is_cpu:
        height, room = GPU_QUERIES, GPU_SCORES
    # The heads in a block. Even with few queries, each head needs room for copies of its keys.
    count = max(room // (max(min(height, queries), features) * max(a.k.shape[2], features)), 1)
    for examples, some in itertools.product(_spans(batch, max(count // heads, 1)), _spans(heads, count)):
        k, k_var, v, v_var = (_heads_of(x, examples, some, heads) for x in (a.k, a.k_var, a.v, a.v_var))
        shared = k, k_var, None if a.q_var is None else second_moment(k, k_var), v, v_var
        for rows in _spans(queries, height):
            yield _Block(a, shared, (examples, some, rows))


def _spans(size: int, longest: int) -> list[slice]:
    """The fewest slices that cover `size`, all of nearly the same length."""
    count = -(-size // longest)
    return [slice(size * i // count, size * (i + 1) // count) for i in range(count)]


def _heads_of(x: Any, examples: slice, some: slice, heads: int) -> Any:
    if x is None:
        return None
    group = heads // x.shape[1]
    index = some if group == 1 else torch.arange(some.start, some.stop, device=x.device) // group
    return _part(x, (examples, index)).float()


def _part(x: Tensor, at: tuple[Any, ...]) -> Tensor:
    """x[at], with examples and heads in one dimension."""
    return x[at].flatten(0, 1)


def _product(a: Tensor, b: Tensor, factor: float) -> Tensor:
    return a.new_empty(*a.shape[:2], b.shape[2]).baddbmm_(a, b, beta=0, alpha=factor)


def _add(total: Tensor | None, a: Tensor, b: Tensor, factor: float = 1) -> None:
    if total is not None:
        total.baddbmm_(a, b, alpha=factor)


def _nan_if_negative(var: Tensor | None) -> Tensor | None:
    """A sum would hide a negative term behind positive ones."""
    return var if var is None or var.amin().item() >= 0 else var.masked_fill(var < 0, torch.nan)
