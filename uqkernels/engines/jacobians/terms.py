"""Rows of G = Λ^½J, kept as each layer's inputs and output gradients, so that G itself is never formed.

A linear layer's share of a row is Σₜ gₜxₜᵀ, and its share of the product of two rows is Σₜₛ (gₜ·gₛ)(xₜ·xₛ).
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.memory import parts
from uqkernels._core.precision import widened
from uqkernels._core.sizes import numel
from uqkernels._core.torch_internals import concrete, is_fake
from uqkernels.engines.adjoint.gradients import Gradient, Outer, factored, outers, whole
from uqkernels.engines.jacobians.jacobian import Jacobian
from uqkernels.engines.jacobians.subspace import Subspace

# Products of rows are formed in tiles of this many terms each way.
TILE = 512
# A block of up to this size is stored whole where that takes fewer operations, even if it takes more memory.
_SMALL_BLOCK = 1 << 16


class Terms(NamedTuple):
    """Term m adds left[m] right[m]ᵀ to one block of row `row[m]`. Rows never decrease.

    An integer `left` stands for a unit vector. Without `right`, `left` is the whole block.
    """

    left: Tensor
    right: Tensor | None
    row: Tensor

    def part(self, which: slice | Tensor, shift: int = 0) -> "Terms":
        right = None if self.right is None else self.right[which]
        return Terms(self.left[which], right, self.row[which] + shift)


Rows = dict[str, list[Terms]]


def rows_of(jacobian: Jacobian, cotangents: Tensor) -> Rows:
    """Row b·K + k is Jᵀ times example b's cotangent k."""
    rows: Rows = {}
    for name, gradients, first, examples in jacobian.gradients(cotangents):
        rows.setdefault(name, []).extend(terms_of(gradients, first * len(cotangents), examples))
    return rows


def joined(batches: Iterable[tuple[Rows, int]], device: torch.device) -> tuple[Rows, int]:
    """Several sets of rows, each with its number of rows, as one. They are emptied, to save memory."""
    kinds: dict[str, dict[tuple, list[Terms]]] = {}
    size = 0
    for rows, count in batches:
        while rows:
            name, each = rows.popitem()
            for x in each:
                right = None if x.right is None else x.right.to(device)
                moved = Terms(x.left.to(device), right, x.row.to(device) + size)
                kinds.setdefault(name, {}).setdefault((x.left.dim(), right is None), []).append(moved)
        size += count
    return {name: [_concatenated(x) for x in kinds.pop(name).values()] for name in sorted(kinds)}, size


def window(rows: Rows, start: int, stop: int) -> Rows:
    """The rows from `start` to `stop`, numbered from 0."""

    def cut(x: Terms) -> Terms:
        first, last = torch.searchsorted(x.row, x.row.new_tensor([start, stop])).tolist()
        return x.part(slice(first, last), -start)

    return {name: list(map(cut, each)) for name, each in rows.items()}


class Tile(NamedTuple):
    """Some terms, and the `span` of rows that they add to.

    Attributes:
        places: each term's row within the span. None if there is one term for each row.
    """

    terms: Terms
    span: slice
    places: Tensor | None

    def summed(self, x: Tensor, dim: int) -> Tensor:
        """`x`, which has an entry for each term along `dim`, with one for each row of the span."""
        if self.places is None:
            return x
        rows = x.movedim(dim, 0)
        sums = x.new_zeros(self.span.stop - self.span.start, rows.shape[1])
        return sums.index_add_(0, self.places, rows.contiguous()).movedim(0, dim)


Tiles = dict[str, list[Tile]]


def tiled(rows: Rows, size: int | None = None) -> Tiles:
    """A graph cannot read which rows a tile spans, so there each spans all `size` rows."""

    def tile(x: Terms) -> Tile:
        if is_fake(x.row):
            return Tile(x, slice(0, size), x.row)
        row = x.row.tolist()
        is_one_to_one = row == list(range(row[0], row[0] + len(row)))
        return Tile(x, slice(row[0], row[-1] + 1), None if is_one_to_one else x.row - row[0])

    def tiles(x: Terms) -> list[Tile]:
        count = x.row.shape[0]
        if not isinstance(count, int):
            return [tile(x)]
        return [tile(x.part(slice(first, first + TILE))) for first in range(0, count, TILE)]

    return {name: [y for x in each for y in tiles(x)] for name, each in rows.items()}


def within_examples(each: list[Terms], examples: int, count: int) -> Tensor:
    """One block's share of the products among each example's `count` rows, [B, K, K].

    All rows must have equally many terms, as they have in a graph.
    """

    def by_example(x: Tensor) -> Tensor:
        x = x.unflatten(0, (examples, -1))
        return x.double() if x.is_floating_point() else x

    shares = []
    for x, y in itertools.product(each, repeat=2):
        products = _inner(by_example(x.left), by_example(y.left))
        if x.right is not None and y.right is not None:
            products = products * (by_example(x.right) @ by_example(y.right).mT)
        shares.append(products.unflatten(2, (count, -1)).sum(3).unflatten(1, (count, -1)).sum(2))
    return torch.stack(shares).sum(0)


def add_products(out: Tensor, a: Tiles, b: Tiles, subspace: Subspace) -> Tensor:
    """Adds ABᵀ to `out`."""
    for name in a.keys() & b.keys():
        for x, y in itertools.product(a[name], b[name]):
            out[x.span, y.span] += _product(x, y, subspace.blocks[name])
    return out


def gram(tiles: Tiles, size: int, subspace: Subspace, device: torch.device, names: Iterable[str]) -> Tensor:
    """The share of GGᵀ that comes from the blocks with these names, from half of the pairs of tiles."""
    half = torch.zeros(size, size, dtype=torch.float64, device=device)
    for name in names:
        for x, y in itertools.combinations_with_replacement(tiles[name], 2):
            half[x.span, y.span].add_(_product(x, y, subspace.blocks[name]), alpha=0.5 if x is y else 1)
    return half + half.T


def push(tiles: Tiles, size: int, subspace: Subspace, vectors: Tensor) -> Tensor:
    """G times each vector, [S, size]."""
    out = vectors.new_zeros(len(vectors), size, dtype=torch.float64)
    for name, block in subspace.split(vectors).items():
        block = block.double()
        for x in tiles.get(name, ()):
            out[:, x.span] += x.summed(_applied(x.terms, block), 1)
    return out


def pull(tiles: Tiles, subspace: Subspace, weights: Tensor, out: Tensor) -> Tensor:
    """Adds Gᵀ times each row of `weights` to `out`."""
    for name, block in subspace.split(out).items():
        sums = block.to(torch.float64, copy=True, memory_format=torch.contiguous_format)
        for (left, right, row), *_ in tiles.get(name, ()):
            if right is None:
                sums.flatten(1).addmm_(weights[:, row], left.double())
            elif left.dim() == 1:
                sums.index_add_(1, left, weights[:, row, None] * right)
            else:
                sums.flatten(0, 1).addmm_((weights[:, None, row] * left.T).flatten(0, 1), right.double())
        block.copy_(sums)
    return out


def _product(a: Tile, b: Tile, shape: tuple[int, int]) -> Tensor:
    """What two tiles add to the products of their rows."""
    x, y = a.terms, b.terms
    if y.right is None:
        products = _applied(x, y.left.double().unflatten(1, shape)).T
    elif x.right is None:
        products = _applied(y, x.left.double().unflatten(1, shape))
    else:
        products = (x.right.double() @ y.right.double().T).mul_(_inner(x.left, y.left))
    return b.summed(a.summed(products, 0), 1)


def _inner(a: Tensor, b: Tensor) -> Tensor:
    """[..., m, n]: the inner products of m with n vectors. An integer stands for a unit vector."""
    if a.is_floating_point() and b.is_floating_point():
        return a.double() @ b.double().mT
    if a.is_floating_point():
        return a.gather(-1, b.long().unsqueeze(-2).expand(*a.shape[:-1], -1))
    return _inner(b, a).mT if b.is_floating_point() else a.unsqueeze(-1) == b.unsqueeze(-2)


def _applied(x: Terms, blocks: Tensor) -> Tensor:
    """The product of each of the [S, rows, columns] blocks with each term, [S, terms]."""
    if x.right is None:
        return (x.left.double() @ blocks.flatten(1).T).T
    results = []
    for part in parts(blocks.shape[0], x.right.numel()):
        rows = blocks[part, x.left] if x.left.dim() == 1 else x.left.double() @ blocks[part]
        results.append(rows.mul_(x.right).sum(-1))
    return torch.cat(results)


def terms_of(gradients: Sequence[Gradient], first: int, examples: int) -> Iterator[Terms]:
    """The terms of one block's gradients, whose rows are numbered from `first`."""
    outer, lookup = factored(gradients)
    if lookup:
        ids = lookup.ids.expand(lookup.grads.shape[:3])
        yield _live(ids, lookup.grads, lookup.grads, first)
        if outer:
            yield _factored_terms(outer, first)
        return
    factors = outers(gradients)
    if factors is None:
        for grads in whole(gradients, examples):
            yield _whole_terms(grads, first)
            first += numel(grads.shape[:2])
        return
    for x in factors:
        if _is_cheaper_whole(x):
            yield _whole_terms(torch.cat(list(whole([x], x.inputs.shape[0])), 1), first)
        else:
            yield _factored_terms(x, first)
        first += numel(x.grads.shape[:2])


def _is_cheaper_whole(x: Outer) -> bool:
    tokens, rows = map(concrete, x.grads.shape[2:])
    columns = x.inputs.shape[-1]
    size, size_of_factors = rows * columns, tokens * (rows + columns)
    return size <= size_of_factors or size <= min(_SMALL_BLOCK, tokens * size_of_factors)


def _factored_terms(x: Outer, first: int) -> Terms:
    inputs = x.inputs.expand(len(x.grads), -1, -1, -1)
    left, right = (inputs, x.grads) if x.transposed else (x.grads, inputs)
    return _live(left, right, x.grads, first)


def _whole_terms(grads: Tensor, first: int) -> Terms:
    left = widened(grads).transpose(0, 1).flatten(0, 1)
    return Terms(left, None, torch.arange(first, first + left.shape[0], device=left.device))


def _live(left: Tensor, right: Tensor, grads: Tensor, first: int) -> Terms:
    """From [K, B, T, ...]. Tokens that have no gradient, such as padding, are left out, except in a graph."""
    if is_fake(grads):
        left, right = (x.transpose(0, 1).flatten(0, 2) for x in (left, right))
        row = first + torch.arange(left.shape[0], device=left.device) // grads.shape[2]
    else:
        b, k, t = grads.any(-1).transpose(0, 1).nonzero().unbind(1)
        left, right = left[k, b, t], right[k, b, t]
        row = first + b * len(grads) + k
    return Terms(left if left.dim() == 1 else widened(left), widened(right), row)


def _concatenated(each: list[Terms]) -> Terms:
    if len(each) == 1:
        return each[0]
    left, right, row = zip(*each, strict=True)
    return Terms(torch.cat(left), None if right[0] is None else torch.cat(right), torch.cat(row))
