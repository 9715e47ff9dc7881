"""Draws of a weight matrix's noise, δW, that multiply a row without ever being formed.

A linearized model's covariance depends only on the second moments of δW. Random signs have exactly those of
a Gaussian with the variances S, at a fraction of the cost:

    low rank, for S = abᵀ:   δW = diag(√a)·R·Tᵀ·diag(√b)/√8, with 8 columns of signs in R and in T
    flipped, for any S:      δW = diag(r)·(√S ∘ E)·diag(t), with one matrix E of signs for all draws

The second is Flipout (Wen et al., 2018).
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels.backends.interface.adjoint import Epilogue, SignProduct
from uqkernels.ops import rounded
from uqkernels.ops.adaptive import AdaptiveOp
from uqkernels.ops.cache import weight_cache
from uqkernels.ops.fused import Outputs, is_observed
from uqkernels.ops.noise import gaussian_noise, noise_of_rows, normals
from uqkernels.ops.product import Weight
from uqkernels.ops.rounded import DerivedMatrix
from uqkernels.ops.variances import RankOne

RANK = 8


@dataclass(frozen=True, eq=False)
class SignNoise(ABC):
    """S draws of a matrix [out, in]. `left` and `right` hold each draw's signs for its rows and columns."""

    left: Tensor
    right: Tensor

    def samples(self, first: int, count: int) -> "SignNoise":
        return replace(self, left=self.left[first : first + count], right=self.right[first : first + count])

    def transpose(self) -> "SignNoise":
        return replace(self, left=self.right, right=self.left)

    @abstractmethod
    def whole(self) -> Tensor:
        """[S, out, in]."""

    def rows(self, index: Tensor) -> Tensor:
        """[S, len(index), in]."""
        return torch.cat([self.samples(n, 1).whole()[:, index] for n in range(len(self.left))])

    @abstractmethod
    def tangents(self, x: Tensor, x_dot: Tensor | None, weight: Weight) -> Tensor:
        """x_dot·Wᵀ + x·δWᵀ in a new tensor, from [rows, in] and [S, rows, in]."""


class LowRank(SignNoise):
    """`left` is [S, 8, out] and `right` [S, 8, in], with the scales in them."""

    @classmethod
    def drawn(cls, var: RankOne, seed: int, stream: int, first: int, count: int) -> "LowRank":
        scales = torch.cat([var.rows, var.columns / RANK]).sqrt().expand(RANK, -1)
        both = scales.copysign(normals(scales, seed, stream, first, count))
        return cls(*(x.contiguous() for x in both.split([len(var.rows), len(var.columns)], 2)))

    def whole(self) -> Tensor:
        return self.left.mT @ self.right

    def rows(self, index: Tensor) -> Tensor:
        return self.left[:, :, index].mT @ self.right

    def tangents(self, x: Tensor, x_dot: Tensor | None, weight: Weight) -> Tensor:
        shares = (x.to(self.right) @ self.right.flatten(0, 1).T).unflatten(1, (-1, RANK)).transpose(0, 1)
        if x_dot is None:
            return shares @ self.left
        return weight.times(x_dot, low_rank=(shares, self.left))


class FixedSigns(NamedTuple):
    """√S ∘ E, for the variances S of a posterior. The cache holds the matrix, or only its packed copy."""

    var: Tensor
    stream: int

    def matrix(self) -> Tensor:
        return weight_cache.of_weights([self.var], ("signs", self.stream), self.made)

    def rows(self, index: Tensor) -> Tensor:
        var = self.var[index]
        return var.sqrt().copysign(noise_of_rows(var, index, _FIXED_SEED, self.stream, 0, 1)[0])

    def made(self) -> Tensor:
        return self.var.sqrt().copysign_(gaussian_noise(self.var, _FIXED_SEED, self.stream, 0, 1)[0])


# Any E gives exact second moments, so all seeds share one.
_FIXED_SEED = 0x5167_6E73


@dataclass(frozen=True, eq=False)
class Flipped(SignNoise):
    """`left` is [S, out] and `right` [S, in]. With the bases U and V, a draw is U·δW·Vᵀ."""

    fixed: FixedSigns
    bases: tuple[Tensor | None, Tensor | None] = (None, None)
    is_transposed: bool = False

    @classmethod
    def drawn(
        cls, fixed: FixedSigns, bases: tuple, seed: int, stream: int, first: int, count: int
    ) -> "Flipped":
        if not is_observed([fixed.var]):
            weight_cache.declare_constant([fixed.var])
        ones = fixed.var.new_ones(sum(fixed.var.shape))
        both = ones.copysign(normals(ones, seed, stream, first, count))
        left, right = (x.contiguous() for x in both.split(list(fixed.var.shape), 1))
        return cls(left, right, fixed, bases)

    def transpose(self) -> "Flipped":
        return Flipped(self.right, self.left, self.fixed, self.bases[::-1], not self.is_transposed)

    def whole(self) -> Tensor:
        (u, v), draws = self.bases, self.left[:, :, None] * self._matrix() * self.right[:, None]
        return _times(draws if u is None else u @ draws, v, back=True)

    def rows(self, index: Tensor) -> Tensor:
        if self.is_transposed or self.bases[0] is not None:
            return super().rows(index)
        rows = self.left[:, index, None] * self.fixed.rows(index) * self.right[:, None]
        return _times(rows, self.bases[1], back=True)

    def tangents(self, x: Tensor, x_dot: Tensor | None, weight: Weight) -> Tensor:
        u, v = self.bases
        out = None if x_dot is None else weight.times(x_dot)
        flipped = _times(x.to(self.right), v) * self.right[:, None]
        may_round = weight.rounding is not None and u is None
        compares_rows = weight.rounding is not None and weight.rounding.of_weights
        options = self.fixed.stream, self.is_transposed, may_round, compares_rows
        if u is None:
            return _SIGNS(SignProduct(flipped, self.fixed.var, self.left, out, *options))[0]
        noise = _SIGNS(SignProduct(flipped, self.fixed.var, self.left, None, *options))[0] @ u.T
        return noise if out is None else out.add_(noise)

    def _matrix(self) -> Tensor:
        return self.fixed.matrix().T if self.is_transposed else self.fixed.matrix()


def _sign_product(a: SignProduct) -> Outputs:
    fixed = FixedSigns(a.var, a.stream)

    def as_operand(matrix: Tensor) -> Tensor:
        return matrix if a.is_transposed else matrix.T

    backend = rounded.backend_for(a.x, a.var) if a.may_round else None
    if backend is None:
        noise = (a.x @ as_operand(fixed.matrix())) * a.flips[:, None]
        return (noise if a.addend is None else noise.add_(a.addend).to(a.addend.dtype),)
    derived = DerivedMatrix(("signs", a.stream, a.is_transposed), [a.var], lambda: as_operand(fixed.made()))
    packed = derived.packed(backend, is_cached=True)
    epilogue = Epilogue(a.addend, a.flips)
    return (backend.product(a.x, packed, lambda: as_operand(fixed.matrix()), epilogue, a.compares_rows),)


def _blank(a: SignProduct) -> Outputs:
    like = a.x if a.addend is None else a.addend
    return (like.new_empty(*a.x.shape[:-1], a.flips.shape[1]),)


_SIGNS = AdaptiveOp("sign_product", SignProduct, 1, _sign_product, _blank)


def _times(x: Tensor, basis: Tensor | None, back: bool = False) -> Tensor:
    return x if basis is None else x @ (basis.T if back else basis)
