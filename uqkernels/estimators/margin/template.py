"""A covariance of class logits that was measured along a few directions, and follows a template elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels._core.memory import parts, require
from uqkernels.backends.reference.softmax.factors import deviation
from uqkernels.backends.reference.softmax.template import template_blocks
from uqkernels.ops.cache import weight_cache
from uqkernels.prediction.covariances import Blocks, Covariance, Sampler


@dataclass(frozen=True, eq=False)
class TemplateCovariance(Covariance):
    """The factors of Σ in backends/reference/softmax/template.py. Nothing has the size C².

    Attributes:
        table: M, [R, K, K].
        bulk: s, [R].
        shift: τ, [R], for a shift of all logits that is larger than W explains.
        directions, images: U and A = UT, [R, K, C].
        weight, ridge: W, [C, features], and ρ.
        head: the terms of Σ_head, the share of the last layer's own parameters.
        is_live: [R, C], false for the logits that are masked, which have no variance.
        slopes: the diagonal of D, [R, C], or None for the identity.
    """

    bulk: Tensor
    shift: Tensor
    directions: Tensor
    images: Tensor
    weight: Tensor
    ridge: Tensor
    head: tuple[Covariance, ...]
    is_live: Tensor
    slopes: Tensor | None = None

    def variances(self) -> Tensor:
        template = torch.linalg.vector_norm(self.weight, dim=1).square() + self.ridge + self.shift[:, None]
        rest = (template - self.images.square().sum(1)).clamp_min(0)
        measured = ((self.table @ self.images) * self.images).sum(1).clamp_min(0)
        var = sum((x.variances() for x in self.head), torch.addcmul(measured, rest, self.bulk[:, None]))
        return (var if self.slopes is None else var * self.slopes.square()).where(self.is_live, 0)

    def select(self, rows: Tensor, chosen: Tensor) -> Covariance:
        size, blocks = chosen.shape[1], []
        for part in parts(torch.sym_max(rows.shape[0], 1), size * (size + self.weight.shape[1]), rows.device):
            some, own = rows[part], chosen[part]
            images = self.images[some].gather(2, own[:, None].expand(-1, self.images.shape[1], -1))
            fit = self.table[some], self.bulk[some], self.shift[some], images
            cov = template_blocks(*fit, self.weight[own], self.ridge)
            for term in self.head:
                cov += term.select(some, own).whole()
            if self.slopes is not None:
                slopes = self.slopes[some[:, None], own]
                cov *= slopes[:, :, None] * slopes[:, None]
            blocks.append(Blocks(cov).where(self.is_live[some[:, None], own]).table)
        return Blocks(torch.cat(blocks))

    def whole(self) -> Tensor:
        count, _, classes = self.images.shape
        # The blocks and their concatenation exist together, and forming one block takes three more.
        size = (2 * count + 3) * classes**2 * self.table.element_size()
        require(size, self.table.device, f"the covariance of {count} x {classes} logits")
        rows, chosen = (torch.arange(n, device=self.table.device) for n in (count, classes))
        return self.select(rows, chosen.expand(count, -1)).table

    def times(self, factor: Tensor | float) -> Covariance:
        scaled = super().times(factor).table
        bulk = self.bulk * (factor.flatten() if isinstance(factor, Tensor) else factor)
        return replace(self, table=scaled, bulk=bulk, head=tuple(x.times(factor) for x in self.head))

    def sampler(self, normals: Callable[[int], Tensor], is_live: Tensor) -> Sampler:
        """All rows share the draws of WWᵀ + ρI, so that W multiplies them once."""
        sizes = [*self.weight.shape[::-1], self.table.shape[1], *(x.table.shape[1] for x in self.head), 1]
        of_features, of_ridge, of_table, *of_head, of_shift = normals(sum(sizes)).split(sizes)
        # This product is most of the work for a small batch, and it is the same in every call.
        through_weight = weight_cache.of_weights(
            [self.weight, of_features], "template draws", lambda: self.weight.to(of_features) @ of_features
        )
        shared = torch.addcmul(through_weight, self.ridge.sqrt(), of_ridge)

        def noise(
            root: Tensor, bulk: Tensor, shift: Tensor, directions: Tensor, images: Tensor, *rest: Tensor
        ) -> Tensor:
            sd = deviation(bulk)[:, None, None]
            offset = deviation(shift)[:, None, None] * of_shift
            # Along the directions, the measured covariance replaces that of the template's draw.
            drawn = torch.addcmul(directions @ shared, directions.sum(2, keepdim=True), offset)
            weights = torch.cat([torch.addcmul(root @ of_table, sd, drawn, value=-1), sd * offset], 1)
            basis = torch.cat([images, torch.ones_like(images[:, :1])], 1)
            total = (sd * shared).baddbmm_(basis.mT, weights)
            for term, term_root, draws in zip(self.head, rest, of_head, strict=False):
                total = total + term.noise(term_root, draws)
            return total if self.slopes is None else total * rest[-1][..., None]

        tables = [Blocks(self.table).root(), self.bulk, self.shift, self.directions, self.images]
        tables += [x.root() for x in self.head]
        tables += [] if self.slopes is None else [self.slopes]
        return tuple(tables), noise


# So that a graph can return it.
torch_internals.register_container(TemplateCovariance, "uqkernels.TemplateCovariance")
