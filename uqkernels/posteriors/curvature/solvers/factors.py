"""The sums that make up a block's two Kronecker factors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels.engines.adjoint.gradients import Gradient, factored, outers, whole
from uqkernels.ops.matmul import sum_of_outer_products


class Factor:
    """A sum of outer products, or its diagonal."""

    def __init__(self, size: int, is_diagonal: bool, device: torch.device) -> None:
        self.sum = torch.zeros((size,) * (1 if is_diagonal else 2), dtype=torch.float64, device=device)
        self.diagonal = self.sum if is_diagonal else self.sum.diagonal()

    def add(self, vectors: Tensor, scales: Tensor | None = None) -> None:
        """Adds the outer products of the scaled vectors, [..., size], formed in their own precision."""
        rows = widened(vectors) if scales is None else vectors * scales[..., None]
        if self.sum.dim() == 2 and rows.dim() > 2 and rows.shape[-2] > len(self.sum) and rows.stride(-2) == 1:
            # These are an image's few channels. One tall product would need a transpose, and run far slower.
            self.sum += (rows.mT @ rows).flatten(0, -3).sum(0)
            return
        rows = rows.reshape(-1, len(self.sum))
        if self.sum.dim() == 1:
            self.sum += rows.square().sum(0)
        elif rows.dtype == self.sum.dtype:
            self.sum.addmm_(rows.T, rows)
        else:
            self.sum += sum_of_outer_products(rows, rows)

    def eigen(self, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        if self.sum.dim() == 1:
            return self.sum, None
        values, basis = torch.linalg.eigh(self.sum)
        return values.clamp_min_(0), basis.to(dtype).contiguous()


def add_gradients(left: Factor, right: Factor, gradients: Sequence[Gradient], examples: int) -> None:
    """Adds one sweep's gradients of a block to its two factors."""
    outer, lookup = factored(gradients)
    if lookup:  # An embedding table, which may be tied to a linear layer.
        squares = lookup.grads.double().square().sum((0, 3))
        left.diagonal.index_add_(0, lookup.ids.flatten(), squares.flatten())
        right.add(lookup.grads)
    products = ([outer] if outer else []) if lookup else outers(gradients, any_strides=True)
    if products is None:
        for grads in whole(gradients, examples):
            matrices = grads.unflatten(-1, (len(left.sum), len(right.sum)))
            left.add(matrices.mT)
            right.add(matrices)
        return
    for product in products:
        grads, inputs = widened(product.grads), widened(product.inputs)
        of_grads, of_inputs = (right, left) if product.transposed else (left, right)
        of_grads.add(grads, torch.linalg.vector_norm(inputs, dim=-1))
        of_inputs.add(inputs, grads.square().sum((0, 3)).sqrt())


def add_softmax(factor: Factor, logits: Tensor, weights: Tensor) -> Tensor:
    """Adds each row's diag(p) − ppᵀ times its weight. Returns the traces of those matrices, in float64."""
    is_whole = factor.sum.dim() == 2
    probs = (logits.double() if is_whole else widened(logits)).softmax(1)
    probs[weights == 0] = 0  # A row without a target may hold anything.
    weights = weights.to(probs.dtype)
    diagonal = factor.diagonal.clone()
    if is_whole:
        factor.sum.addmm_(probs.T * weights, probs, alpha=-1)
    # For the likeliest class, 1 − p would cancel. It is the sum of the other probabilities.
    largest, top = probs.max(1, keepdim=True)
    others = probs.scatter_(1, top, 0).sum(1, keepdim=True)
    variances = probs.addcmul_(probs, probs, value=-1).scatter_(1, top, largest * others)
    factor.diagonal.copy_(diagonal + weights @ variances)
    return variances.sum(1).double()
