"""One batch's share of the curvature: in general from backward passes, and for a head from its features."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.data import Batch
from uqkernels._core.locks import cached_property
from uqkernels._core.memory import parts
from uqkernels._core.precision import widened
from uqkernels.engines.jacobians.jacobian import Head, Jacobian, full_rows
from uqkernels.engines.jacobians.subspace import Subspace
from uqkernels.engines.jacobians.terms import terms_of
from uqkernels.ops.noise import normals
from uqkernels.posteriors.curvature.solvers.factors import Factor, add_gradients, add_softmax
from uqkernels.prediction.likelihoods import HessianRoot, Likelihood
from uqkernels.structure.features import FeatureTap

# The cotangents of one backward pass hold about this many elements of the Jacobian, or of its factors.
SWEEP_ELEMENTS = 1 << 24


class GradientRows(NamedTuple):
    """Some rows of G."""

    vectors: Tensor

    def add_to(self, curvature: Tensor) -> None:
        """Adds their share of H, at least to the lower triangle."""
        vectors = self.vectors.double()
        curvature.addmm_(vectors.T, vectors)


class FeatureRows(NamedTuple):
    """A head's features, which stand for rows of G together with Λ^½ on an output of this `shape`."""

    vectors: Tensor
    root: HessianRoot
    shape: torch.Size

    def add_to(self, curvature: Tensor) -> None:
        """Adds Σ Λ ⊗ φφᵀ, one class at a time. From the rows of G it would cost C times as much."""
        features = self.vectors.double()
        blocks = curvature.unflatten(0, (-1, features.shape[1]))
        units = torch.eye(len(blocks), dtype=features.dtype, device=features.device)
        for count, (block, unit) in enumerate(zip(blocks, units, strict=True), 1):
            hessian = self.root.apply(self.root.transpose(unit.expand(self.shape)))
            hessian = hessian.reshape(-1, len(blocks), 1)[:, :count]
            lower = block[:, : count * features.shape[1]]
            for part in parts(len(features), len(curvature)):
                lower.addmm_(features[part].T, (hessian[part] * features[part, None]).flatten(1))


@dataclass(eq=False)
class LinearBatch:
    """J and Λ^½ on the batch `source`. Its `number` counts the batches of all ranks.

    On the first pass, its `tap` has the last layer's features.
    """

    jacobian: Jacobian
    targets: Tensor
    likelihood: Likelihood
    noise: Tensor | None
    source: Batch
    number: int
    tap: FeatureTap | None = None

    @cached_property
    def root(self) -> HessianRoot:
        return self.likelihood.root(self.jacobian.mean, self.targets, self.noise)

    @property
    def held_elements(self) -> float:
        """What it takes to keep the Jacobian. A recorded pass is too large to keep."""
        return math.inf

    def errors(self) -> Tensor:
        """A regression's targets less its output, in float64. A missing target has none."""
        return (self.targets.double() - self.jacobian.mean).where(~self.targets.isnan(), 0)

    def keys(self, seed: int) -> list[int]:
        """A hash of each example."""
        return self.source._replace(targets=self.likelihood.hard(self.targets)).keys(len(self.targets), seed)

    def columns(self, per_sweep: int) -> Iterator[Tensor]:
        """The columns of Λ^½, `per_sweep` at a time."""
        return (self.root.columns(first, first + per_sweep) for first in range(0, self.root.rank, per_sweep))

    def random_columns(self, per_sweep: int, count: int, keys: list[int]) -> Iterator[Tensor]:
        """`count` sums of the columns with random signs. Sampled labels would estimate Λ with more noise."""
        output = widened(self.jacobian.mean)
        generators = [torch.Generator(output.device).manual_seed(key) for key in keys]
        for first in range(0, count, per_sweep):
            bits = output.new_empty(min(per_sweep, count - first), *output.shape)
            for row, generator in zip(bits.flatten(0, 1), generators * len(bits), strict=True):
                row.random_(2, generator=generator)
            yield self.root.apply(bits.mul_(2).sub_(1)) / count**0.5

    def gradient_sizes(self) -> tuple[int, int]:
        """The elements of one cotangent's factored gradients, and the most outer products in one layer."""
        elements, tokens = 0, Counter[str]()
        cotangent = normals(widened(self.jacobian.mean), 0, 0, 0, 1)
        for name, gradients, _, examples in self.jacobian.gradients(cotangent):
            for terms in terms_of(gradients, 0, examples):
                elements += sum(x.numel() for x in terms if x is not None)
                tokens[name] += len(terms.row)
        return elements, max(tokens.values(), default=0)

    def rows(
        self, subspace: Subspace, per_sweep: int, dtype: torch.dtype
    ) -> Iterator[GradientRows | FeatureRows]:
        affordable = SWEEP_ELEMENTS // (len(self.targets) * subspace.size)
        for columns in self.columns(max(min(per_sweep, affordable), 1)):
            rows = full_rows(subspace, self.jacobian, columns, dtype).flatten(0, 1)
            yield from map(GradientRows, rows.split(1024))

    def add_factors(self, factors: Mapping[str, tuple[Factor, Factor]], sweeps: Iterable[Tensor]) -> None:
        """Adds to each block's two Kronecker factors. `sweeps` are cotangents that stand for Λ^½."""
        for columns in sweeps:
            for name, gradients, _, examples in self.jacobian.gradients(columns):
                add_gradients(*factors[name], gradients, examples)


class HeadBatch(LinearBatch):
    """Its Jacobian is a last layer's features, so nothing takes a backward pass."""

    jacobian: Head

    @property
    def held_elements(self) -> float:
        return self.jacobian.features.numel()

    def gradient_sizes(self) -> tuple[int, int]:
        return self.jacobian.features.numel() + self.jacobian.mean.numel(), 0

    def rows(
        self, subspace: Subspace, per_sweep: int, dtype: torch.dtype
    ) -> Iterator[GradientRows | FeatureRows]:
        mean = self.jacobian.mean
        root = self.likelihood.root(mean.double(), self.targets, self.noise)
        yield FeatureRows(self.jacobian.features.flatten(0, 1), root, mean.shape)

    def add_factors(self, factors: Mapping[str, tuple[Factor, Factor]], sweeps: Iterable[Tensor]) -> None:
        """From Λ itself, which is diagonal or that of a softmax."""
        head = self.jacobian
        (left, right), classes = factors[head.name], head.shape[0]
        features = head.features.flatten(0, 1).double()
        if self.likelihood.couples_outputs:
            is_counted = self.likelihood.counted(self.targets).flatten()
            norms, logits = features.square().sum(1).where(is_counted, 0), head.mean.reshape(-1, classes)
            for part in parts(len(features), classes):
                traces = add_softmax(left, logits[part], norms[part])
                right.add(features[part], traces.sqrt())
            return
        scales = self.root.apply(torch.ones_like(head.mean)).reshape(-1, classes)
        for part in parts(len(features), classes):
            diagonal = scales[part].double().square()
            left.diagonal += features[part].square().sum(1) @ diagonal
            right.add(features[part], diagonal.sum(1).sqrt())
