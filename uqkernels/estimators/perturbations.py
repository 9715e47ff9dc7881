"""Draws of a call's uncertain parameters and inputs, as the tangents of their means."""

from collections.abc import Iterator, Mapping
from functools import partial

from torch import Tensor

from uqkernels._core.precision import without_autocast
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS, LazyDual
from uqkernels.engines.tangents.signed import Signed
from uqkernels.ops.cache import weight_cache
from uqkernels.ops.tangents.signs import RANK, FixedSigns, Flipped, LowRank, SignNoise
from uqkernels.ops.variances import RankOne
from uqkernels.posteriors.forms.base import Block, Form
from uqkernels.tracing.call import Call

# A weight of up to this many elements is drawn as fast as signs would be applied.
_LARGEST_DRAWN = 1 << 16


def perturbations(
    form: Form, call: Call, seed: int, total: int, *, may_use_signs: bool = False
) -> Iterator[tuple[dict[str, LazyDual], dict[int, LazyDual], int]]:
    """For one pass after another: draws of the parameters by name, of the inputs by key, and their number.

    With `may_use_signs`, large weights get sign noise, which has the covariance of the Gaussian draws.
    """
    blocks = form.independent_blocks() or {}
    signed = _worth_signs(form, blocks) if may_use_signs else set()
    # Then a parameter is drawn only when its layer runs, and no draw is kept.
    is_by_block = bool(signed) or form.independent() is not None
    step = SAMPLES_PER_PASS if is_by_block else form.subspace.draws_at_once

    def of_block(name: str, mean: Tensor, first: int, count: int) -> LazyDual:
        options = seed, call.streams[id(mean)], first, count
        if name in signed:
            return Signed(mean, count, partial(_sign_noise, form, blocks[name], *options))
        return _gaussian(blocks[name], mean, *options)

    for first in range(0, total, step):
        count = min(step, total - first)
        if is_by_block:
            parameters = {name: of_block(name, x, first, count) for name, x in call.parameters.items()}
        else:
            parameters = _joint_draws(form, call, seed, first, count)
        inputs = {
            key: LazyDual.gaussian(x.mean, x.var, seed, call.streams[key], first, count)
            for key, x in call.inputs.items()
        }
        yield parameters, inputs, count


def _joint_draws(form: Form, call: Call, seed: int, first: int, count: int) -> dict[str, LazyDual]:
    device = next(iter(call.parameters.values())).device

    def draw() -> Tensor:
        with without_autocast(form.tensors()[0].device):
            return form.draw(seed, first, count).to(device)

    size = count * form.subspace.size
    draws = weight_cache.of_posterior(form, ("draws", first, count, device), draw, seed=seed, size=size)
    by_name = form.subspace.by_parameter(draws)
    return {name: LazyDual.of(x, by_name[name]) for name, x in call.parameters.items()}


def _gaussian(block: Block, mean: Tensor, seed: int, stream: int, first: int, count: int) -> LazyDual:
    z = LazyDual.gaussian(mean, block.var, seed, stream, first, count)
    if block.left is None and block.right is None and block.var.shape == mean.shape:
        return z

    def draw(start: int, some: int) -> Tensor:
        with without_autocast(mean.device):
            return block.from_bases(z.draw(start, some)).reshape(some, *mean.shape)

    return LazyDual(mean, count, draw)


def _worth_signs(form: Form, blocks: Mapping[str, Block]) -> set[str]:
    """The names of the parameters for which sign noise is cheaper than Gaussian draws."""
    if form.subspace.is_head:
        return set()
    large = [name for name, x in blocks.items() if x.var.shape.numel() > _LARGEST_DRAWN]
    # A convolution uses its weight at every pixel, so drawing it costs little, and only a low rank pays.
    return {x for x in large if len(form.subspace.shapes[x]) == 2 or isinstance(blocks[x].var, RankOne)}


def _sign_noise(form: Form, block: Block, seed: int, stream: int, first: int, count: int) -> SignNoise:
    var = block.var

    def draw() -> SignNoise:
        if isinstance(var, RankOne):
            return LowRank.drawn(var, seed, stream, first, count)
        return Flipped.drawn(FixedSigns(var, stream), (block.left, block.right), seed, stream, first, count)

    size = count * (RANK * (len(var.rows) + len(var.columns)) if isinstance(var, RankOne) else sum(var.shape))
    return weight_cache.of_posterior(form, ("signs", stream, first, count), draw, seed=seed, size=size)
