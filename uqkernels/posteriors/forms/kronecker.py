"""A covariance with a Kronecker product of eigenvectors for each block."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from uqkernels._core.memory import parts
from uqkernels.engines.adjoint.covariance import covariance
from uqkernels.engines.adjoint.gradients import Gradient, Lookup, Outer, Stacked, factored, outers, whole
from uqkernels.engines.jacobians.jacobian import Jacobian
from uqkernels.ops.noise import normals
from uqkernels.posteriors.forms.base import Block, ClosedForm, Form, in_basis, rotated, under_prior
from uqkernels.prediction.covariances import Blocks, Covariance, Independent


class _KroneckerHead(ClosedForm):
    form: "Kronecker"

    def among(self, chosen: Tensor) -> Tensor:
        left, right, var = self.form.blocks[self.head.name]
        all_features = in_basis(self.head.features.to(var), right)
        length = all_features.shape[1]
        results = []
        for part in parts(chosen.shape[0], (chosen.shape[1] + 1) * sum(var.shape) * length, var.device):
            features = all_features[part]
            tokens, classes = chosen[part] // len(var), chosen[part] % len(var)
            examples = torch.arange(features.shape[0], device=chosen.device)[:, None]
            if left is None:
                own = features[examples, tokens]
                results.append(((own * var[classes]) @ own.mT) * (classes[:, :, None] == classes[:, None]))
                continue
            # For each pair of tokens, the covariance is diagonal in the basis of the classes.
            rows = left[classes]
            cov = features.new_zeros(*classes.shape, classes.shape[1])
            for token in range(length):
                diagonal = ((features * features[:, token, None]) @ var.T)[examples, tokens]
                cov += ((rows * diagonal) @ rows.mT) * (tokens == token)[:, None]
            results.append(cov)
        return torch.cat(results)

    def joint(self) -> Tensor:
        if (factors := self.factors()) is None:
            return super().joint()
        left = self.form.blocks[self.head.name][0]
        return factors.table.diag_embed() if left is None else (left * factors.table[:, None]) @ left.T

    def variances(self) -> Tensor:
        return self._of_rows().variances()

    def factors(self) -> Covariance | None:
        return self._of_rows() if self.head.features.shape[1] == 1 else None

    def by_prior(self, rows: Tensor, chosen: Tensor, priors: Sequence[float]) -> list[Covariance]:
        left, right, var = self.form.blocks[self.head.name]
        squares = in_basis(self.head.features[rows, 0].to(var), right).square()
        results = []
        if left is None and chosen.shape[1] < len(var):
            # Of a vocabulary, only the chosen words are read.
            for part in parts(len(chosen), 16 * chosen.shape[1] * var.shape[1], var.device):
                curvature = (1 / var[chosen[part]]).sub_(self.form.precision).clamp_min_(0)
                each = [(curvature + prior).reciprocal_() @ squares[part, :, None] for prior in priors]
                results.append(torch.stack(each))
            return [Independent(x[..., 0]) for x in torch.cat(results, 1)]
        tables = [squares @ under_prior(var, self.form.precision, prior).T for prior in priors]
        if left is None:
            return [Independent(x.gather(1, chosen)) for x in tables]
        for part in parts(len(chosen), chosen.shape[1] * len(left), var.device):
            loadings = left[chosen[part]]
            results.append(torch.stack([(loadings * x[part, None]) @ loadings.mT for x in tables]))
        return [Blocks(x) for x in torch.cat(results, 1)]

    def _of_rows(self) -> Covariance:
        return self.form.independent_blocks()[self.head.name].of_product(self.head.features[:, 0])


@dataclass(frozen=True, eq=False)
class Kronecker(Form):
    """Each block is U Z Vᵀ, for independent Z. `blocks` has U, V and the variances of Z. None is I."""

    name = "kronecker"
    closed_form_type = _KroneckerHead
    blocks: dict[str, list]
    precision: float | None = None

    def draw(self, seed: int, first: int, count: int) -> Tensor:
        draws = []
        for stream, (left, right, var) in enumerate(self.blocks.values()):
            z = normals(var, seed, stream, first, count).mul_(var.sqrt())
            draws.append(Block(var, left, right).from_bases(z).flatten(1))
        return torch.cat(draws, 1)

    def independent_blocks(self) -> Mapping[str, Block]:
        return {name: Block(var, left, right) for name, (left, right, var) in self.blocks.items()}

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


def _in_bases(
    gradients: Sequence[Gradient], examples: int, left: Tensor | None, right: Tensor | None, var: Tensor
) -> Iterator[tuple[Sequence[Gradient], int]]:
    """UᵀGV for some examples at a time, and their number. It stays in factors where G has them."""

    def turned(x: Outer) -> Outer:
        first, second = (right, left) if x.transposed else (left, right)
        return Outer(
            in_basis(x.grads.to(var), first), in_basis(x.inputs.to(var), second), x.transposed, x.spans
        )

    outer, lookup = factored(gradients)
    if lookup and left is None:
        table = Lookup(in_basis(lookup.grads.to(var), right), lookup.ids, lookup.rows)
        yield [table, turned(outer)] if outer else [table], examples
    elif (factors := outers(gradients)) is not None:
        yield from (([turned(x)], x.inputs.shape[0]) for x in factors)
    else:
        for grads in whole(gradients, examples):
            matrices = grads.to(var).unflatten(-1, var.shape)
            yield [Stacked(rotated(matrices, left, right))], grads.shape[1]
