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
from uqkernels.engines.adjoint.gradients import Gradient, Outer, factored, outers, whole
from uqkernels.jacobians.jacobian import Jacobian
from uqkernels.jacobians.subspace import Subspace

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
    """Sets of so many rows, one after another. They are emptied on the way."""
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
    def cut(x: Terms) -> Terms:
        return x.part(slice(*torch.searchsorted(x.row, x.row.new_tensor([start, stop])).tolist()), -start)

    return {name: list(map(cut, each)) for name, each in rows.items()}


class Tile(NamedTuple):
    """Some terms, the rows that they span, and each one's place there, or None if they go one to a row."""

    terms: Terms
    span: slice
    places: Tensor | None

    def summed(self, x: Tensor, dim: int) -> Tensor:
        if self.places is None:
            return x
        rows = x.movedim(dim, 0)
        sums = x.new_zeros(self.span.stop - self.span.start, rows.shape[1])
        return sums.index_add_(0, self.places, rows.contiguous()).movedim(0, dim)


Tiles = dict[str, list[Tile]]


def tiled(rows: Rows) -> Tiles:
    def tile(x: Terms) -> Tile:
        row = x.row.tolist()
        is_plain = row == list(range(row[0], row[0] + len(row)))
        return Tile(x, slice(row[0], row[-1] + 1), None if is_plain else x.row - row[0])

    return {
        name: [tile(x.part(slice(first, first + TILE))) for x in each for first in range(0, len(x.row), TILE)]
        for name, each in rows.items()
    }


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
    x, y = a.terms, b.terms
    if y.right is None:
        products = _applied(x, y.left.double().unflatten(1, shape)).T
    elif x.right is None:
        products = _applied(y, x.left.double().unflatten(1, shape))
    else:
        products = (x.right.double() @ y.right.double().T).mul_(_inner(x.left, y.left))
    return b.summed(a.summed(products, 0), 1)


def _inner(a: Tensor, b: Tensor) -> Tensor:
    if a.dim() == 1:
        return a[:, None] == b if b.dim() == 1 else b[:, a].T
    return a[:, b] if b.dim() == 1 else a.double() @ b.double().T


def _applied(x: Terms, blocks: Tensor) -> Tensor:
    """The product of each of the [S, rows, columns] blocks with each term, [S, terms]."""
    if x.right is None:
        return (x.left.double() @ blocks.flatten(1).T).T
    results = []
    for part in parts(len(blocks), x.right.numel()):
        rows = blocks[part, x.left] if x.left.dim() == 1 else x.left.double() @ blocks[part]
        results.append(rows.mul_(x.right).sum(-1))
    return torch.cat(results)


def terms_of(gradients: Sequence[Gradient], first: int, examples: int) -> Iterator[Terms]:
    """Those of one block, whose rows are numbered from `first`."""
    outer, lookup = factored(gradients)
    if lookup:
        ids = lookup.ids.expand(lookup.grads.shape[:3])
        yield _live(ids, lookup.grads, lookup.grads, first)
    factors = [outer] * bool(outer) if lookup else outers(gradients)
    if factors is None:
        for grads in whole(gradients, examples):
            yield _whole_terms(grads, first)
            first += grads.shape[:2].numel()
        return
    for x in factors:
        assert x is not None
        if not lookup and _is_cheaper_whole(x):
            yield _whole_terms(torch.cat(list(whole([x], len(x.inputs))), 1), first)
        else:
            left, right = x.grads, x.inputs.expand(len(x.grads), -1, -1, -1)
            yield _live(*((right, left) if x.transposed else (left, right)), x.grads, first)
        first += x.grads.shape[:2].numel()


def _is_cheaper_whole(x: Outer) -> bool:
    tokens, rows, columns = *x.grads.shape[2:], x.inputs.shape[-1]
    size, terms = rows * columns, tokens * (rows + columns)
    return size <= terms or size <= min(_SMALL_BLOCK, tokens * terms)


def _whole_terms(grads: Tensor, first: int) -> Terms:
    left = widened(grads).transpose(0, 1).flatten(0, 1)
    return Terms(left, None, torch.arange(first, first + len(left), device=left.device))


def _live(left: Tensor, right: Tensor, grads: Tensor, first: int) -> Terms:
    """From [K, B, T, ...], without the tokens that have no gradient, such as padding."""
    b, k, t = grads.any(-1).transpose(0, 1).nonzero().unbind(1)
    left, row = left[k, b, t], first + b * len(grads) + k
    return Terms(left if left.dim() == 1 else widened(left), widened(right[k, b, t]), row)


def _concatenated(each: list[Terms]) -> Terms:
    if len(each) == 1:
        return each[0]
    left, right, row = zip(*each, strict=True)
    return Terms(torch.cat(left), None if right[0] is None else torch.cat(right), torch.cat(row))
