"""A covariance with a Kronecker product of eigenvectors for each block."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uqkernels._core.memory import parts
from uqkernels.covariances import Blocks, Covariance, Factors, Independent
from uqkernels.engines.adjoint.covariance import covariance
from uqkernels.engines.adjoint.gradients import Gradient, Lookup, Outer, Stacked, factored, outers, whole
from uqkernels.forms.base import Form, under_prior
from uqkernels.forms.signs import Block
from uqkernels.jacobians.jacobian import Head, Jacobian
from uqkernels.ops.noise import normals
from uqkernels.structure.paths import LastProduct


@dataclass(frozen=True, eq=False)
class Kronecker(Form):
    """Each block is U Z Vᵀ, for independent Z. `blocks` has U, V and the variances of Z. None is I."""

    name, has_closed_form = "kronecker", True
    blocks: dict[str, list]
    precision: float | None = None

    def draw(self, seed: int, first: int, count: int) -> Tensor:
        draws = [
            rotated(normals(var, seed, stream, first, count).mul_(var.sqrt()), left, right, back=True)
            for stream, (left, right, var) in enumerate(self.blocks.values())
        ]
        return torch.cat([x.flatten(1) for x in draws], 1)

    def independent_blocks(self) -> Mapping[str, Block]:
        return {name: Block(var, left, right) for name, (left, right, var) in self.blocks.items()}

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

    def with_prior(self, precision: float) -> Form | None:
        if self.precision is None:
            return None
        blocks = {
            name: [u, v, under_prior(var, self.precision, precision)]
            for name, (u, v, var) in self.blocks.items()
        }
        return replace(self, blocks=blocks, precision=precision)

    def squared_features(self, head: Head) -> Tensor:
        """Those of each row, in the basis V."""
        _, right, var = self.blocks[head.name]
        return _times(head.features.flatten(0, 1).to(var), right).square()

    def factors(self, head: Head) -> Covariance:
        return self._of_rows(head.name, head.features[:, 0])

    def of_product(self, product: LastProduct) -> list[Covariance]:
        return [self._of_rows(*x) for x in product.features.items()]

    def _of_rows(self, name: str, features: Tensor) -> Covariance:
        left, right, var = self.blocks[name]
        table = _times(features.to(var), right).square() @ var.T
        return Independent(table) if left is None else Factors(table, left)

    def head_variances(self, head: Head) -> Tensor:
        return self.factors(head).variances()

    def by_prior(self, head: Head, chosen: Tensor, priors: Sequence[float]) -> list[Covariance]:
        left, _, var = self.blocks[head.name]
        squares, results = self.squared_features(head), []
        if left is None and chosen.shape[1] < len(var):
            # Of a vocabulary, only the chosen words are read.
            for part in parts(len(chosen), 16 * chosen.shape[1] * var.shape[1]):
                curvature = (1 / var[chosen[part]]).sub_(self.precision).clamp_min_(0)
                results.append(
                    torch.stack([(curvature + x).reciprocal_() @ squares[part, :, None] for x in priors])
                )
            return [Independent(x[..., 0]) for x in torch.cat(results, 1)]
        tables = [squares @ under_prior(var, self.precision, prior).T for prior in priors]
        if left is None:
            return [Independent(x.gather(1, chosen)) for x in tables]
        for part in parts(len(chosen), chosen.shape[1] * len(left)):
            rows = left[chosen[part]]
            results.append(torch.stack([(rows * x[part, None]) @ rows.mT for x in tables]))
        return [Blocks(x) for x in torch.cat(results, 1)]

    def of_head(self, head: Head, chosen: Tensor) -> Tensor:
        left, right, var = self.blocks[head.name]
        features = _times(head.features.to(var), right)
        tokens, classes = chosen // len(var), chosen % len(var)
        results = []
        for part in parts(chosen.shape[0], (chosen.shape[1] + 1) * sum(var.shape) * features.shape[1]):
            some, token, k = features[part], tokens[part], classes[part]
            examples = torch.arange(some.shape[0], device=k.device)[:, None]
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
        yield from (([turned(x)], x.inputs.shape[0]) for x in factors)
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
