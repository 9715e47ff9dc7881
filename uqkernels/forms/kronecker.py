"""A covariance with a Kronecker product of eigenvectors for each block."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from uqkernels._core.memory import parts
from uqkernels.engines.adjoint.covariance import covariance
from uqkernels.engines.adjoint.gradients import Gradient, Lookup, Outer, Stacked, factored, outers, whole
from uqkernels.forms.base import Form
from uqkernels.jacobians.jacobian import Head, Jacobian
from uqkernels.ops.noise import normals


@dataclass(frozen=True, eq=False)
class Kronecker(Form):
    """Each block is U Z Vᵀ, for independent Z. `blocks` has U, V and the variances of Z. None is I."""

    name = "kronecker"
    blocks: dict[str, list]

    def draw(self, seed: int, first: int, count: int) -> Tensor:
        draws = [
            rotated(normals(var, seed, stream, first, count).mul_(var.sqrt()), left, right, back=True)
            for stream, (left, right, var) in enumerate(self.blocks.values())
        ]
        return torch.cat([x.flatten(1) for x in draws], 1)

    def times(self, vectors: Tensor) -> Tensor:
        """The covariance times each vector."""
        out = torch.empty_like(vectors)
        for (name, x), block in zip(
            self.subspace.split(vectors).items(), self.subspace.split(out).values(), strict=True
        ):
            left, right, var = self.blocks[name]
            block.copy_(rotated(rotated(x, left, right) * var, left, right, back=True))
        return out

    def covariance(self, jacobian: Jacobian, cotangents: Tensor) -> Tensor:
        count, size = cotangents.shape[:2]
        cov = next(iter(self.blocks.values()))[2].new_zeros(size, count, count)
        for name, gradients, first, examples in jacobian.gradients(cotangents):
            left, right, var = self.blocks[name]
            for turned, some in _in_bases(gradients, examples, left, right, var):
                cov[first : first + some] += covariance(turned, var, some)
                first += some
        return cov

    def of_head(self, head: Head, chosen: Tensor | None) -> Tensor:
        left, right, var = self.blocks[head.name]
        features = _times(head.features.to(var), right)
        if chosen is None:
            return _times(features.square() @ var.T, self._squared_left).flatten(1)
        tokens, classes = chosen // len(var), chosen % len(var)
        results = []
        for part in parts(len(chosen), (chosen.shape[1] + 1) * sum(var.shape) * features.shape[1]):
            some, token, k = features[part], tokens[part], classes[part]
            examples = torch.arange(len(some), device=k.device)[:, None]
            if left is None:
                own = some[examples, token]
                results.append(((own * var[k]) @ own.mT) * (k[:, :, None] == k[:, None]))
                continue
            # For each pair of tokens, the covariance is diagonal in the basis of the classes.
            rows, cov = left[k], some.new_zeros(*k.shape, k.shape[1])
            for t in range(some.shape[1]):
                shared = ((some * some[:, t, None]) @ var.T)[examples, token]
                cov += ((rows * shared) @ rows.mT) * (token == t)[:, None]
            results.append(cov)
        return torch.cat(results)

    @functools.cached_property
    def _squared_left(self) -> Tensor | None:
        left = next(iter(self.blocks.values()))[0]
        return None if left is None else left.square().T


def _in_bases(
    gradients: Sequence[Gradient], examples: int, left: Tensor | None, right: Tensor | None, var: Tensor
) -> Iterator[tuple[Sequence[Gradient], int]]:
    """UᵀGV for so many examples at a time, in factors where G has them."""

    def turned(x: Outer) -> Outer:
        first, second = (right, left) if x.transposed else (left, right)
        return Outer(_times(x.grads.to(var), first), _times(x.inputs.to(var), second), x.transposed, x.spans)

    outer, lookup = factored(gradients)
    if lookup and left is None:
        table = Lookup(_times(lookup.grads.to(var), right), lookup.ids, lookup.rows)
        yield [table, turned(outer)] if outer else [table], examples
    elif (factors := outers(gradients)) is not None:
        yield from (([turned(x)], len(x.inputs)) for x in factors)
    else:
        for grads in whole(gradients, examples):
            yield [Stacked(rotated(grads.to(var).unflatten(-1, var.shape), left, right))], grads.shape[1]


def _times(x: Tensor, basis: Tensor | None) -> Tensor:
    return x if basis is None else x @ basis


def rotated(x: Tensor, left: Tensor | None, right: Tensor | None, *, back: bool = False) -> Tensor:
    """UᵀXV, or on the way `back`, UXVᵀ."""
    if back:
        left, right = (None if basis is None else basis.T for basis in (left, right))
    return _times(_times(x, right).mT, left).mT
