"""A covariance of class logits that was measured along a few directions, and follows a template elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uqkernels._core.memory import parts
from uqkernels.covariances import Blocks, Covariance, Independent, Sampler, deviation


@dataclass(frozen=True, eq=False)
class Templated(Covariance):
    """Σ = Σ_head + AᵀMA + s(T − AᵀA), with the template T = WWᵀ + ρI. Nothing here has the size C².

    The K `directions` U of each row are orthonormal under T. Along them, Σ − Σ_head is exactly M.

    Attributes:
        table: M, [R, K, K].
        bulk: s, [R].
        directions, images: U and A = UT, [R, K, C].
        weight, ridge: W, [C, D], and ρ.
        head: the terms of Σ_head.
    """

    bulk: Tensor
    directions: Tensor
    images: Tensor
    weight: Tensor
    ridge: Tensor
    head: tuple[Covariance, ...]

    def variances(self) -> Tensor:
        template = torch.linalg.vector_norm(self.weight, dim=1).square() + self.ridge
        rest = (template - self.images.square().sum(1)).clamp_min(0) * self.bulk[:, None]
        measured = ((self.table @ self.images) * self.images).sum(1).clamp_min(0)
        return sum((x.variances() for x in self.head), measured + rest)

    def select(self, rows: Tensor, chosen: Tensor) -> Covariance:
        size, blocks = chosen.shape[1], []
        eye = torch.eye(size, dtype=self.table.dtype, device=chosen.device)
        for part in parts(max(len(rows), 1), size * (size + self.weight.shape[1])):
            some, own = rows[part], chosen[part]
            weight, images = self.weight[own], self.images[some].take_along_dim(own[:, None], 2)
            rest = weight @ weight.mT + self.ridge * eye - images.mT @ images
            cov = images.mT @ self.table[some] @ images + self.bulk[some, None, None] * rest
            for term in (x.select(some, own) for x in self.head):
                cov += term.table.diag_embed() if isinstance(term, Independent) else term.table
            blocks.append(cov)
        return Blocks(torch.cat(blocks))

    def whole(self) -> Tensor:
        """[R, C, C]."""
        rows, classes = (torch.arange(n, device=self.table.device) for n in self.images.shape[::2])
        return self.select(rows, classes.expand(len(rows), -1)).table

    def times(self, factor: Tensor | float) -> Covariance:
        scaled = super().times(factor).table
        bulk = self.bulk * (factor.flatten() if isinstance(factor, Tensor) else factor)
        return replace(self, table=scaled, bulk=bulk, head=tuple(x.times(factor) for x in self.head))

    def sampler(self, normals: Callable[[int], Tensor], is_live: Tensor) -> Sampler:
        """All rows share the template's draws, so that W multiplies them once."""
        sizes = [*self.weight.shape[::-1], self.table.shape[1], *(x.table.shape[1] for x in self.head)]
        features, classes, measured, *own = normals(sum(sizes)).split(sizes)
        shared = torch.addmm(self.ridge.sqrt() * classes, self.weight.to(classes), features)

        def noise(root: Tensor, bulk: Tensor, directions: Tensor, images: Tensor, *head: Tensor) -> Tensor:
            sd = deviation(bulk)[:, None, None]
            along = root @ measured - sd * (directions @ shared)
            terms = (x.noise(y, z) for x, y, z in zip(self.head, head, own, strict=True))
            return sum(terms, (sd * shared).baddbmm_(images.mT, along))

        return (
            Blocks(self.table).root(),
            self.bulk,
            self.directions,
            self.images,
            *(x.root() for x in self.head),
        ), noise
