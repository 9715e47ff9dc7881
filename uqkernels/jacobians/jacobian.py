"""The model's Jacobian in a subspace of its parameters, on one batch."""

import functools
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.precision import widened, without_autocast
from uqkernels.engines.adjoint.engine import Recording
from uqkernels.engines.adjoint.gradients import (
    Gradient,
    Outer,
    Stacked,
    total,
    whole,
)
from uqkernels.engines.tangents.dual import Dual
from uqkernels.engines.tangents.engine import push_forward
from uqkernels.jacobians.last_layer import HeadTracker, LastLayerSearch, Product
from uqkernels.jacobians.subsets import chosen_parameters
from uqkernels.jacobians.subspace import Subspace
from uqkernels.tracing.call import Call
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.names import canonical_parameters

# A block's name, the gradients from each of its uses, and the first and the number of examples they cover.
Piece = tuple[str, list[Gradient], int, int]


def find_last_layer(call: Call, name: str | None) -> tuple[Subspace, "Head | None"]:
    """The layer with this name, or else the last that the call computes. If a head, also its Jacobian."""
    search = LastLayerSearch(call)
    output, product = search.run(call)
    found = search.last_layer(output)
    names = {id(x): path for path, x in canonical_parameters(call.model).items() if x.is_floating_point()}
    if name is not None:
        found = frozenset(map(id, chosen_parameters(call.model, [name]).values()))
    if not found:
        raise ValueError("no parameter was seen to reach the output. Name the layer with last_layer=.")
    if product:
        own = [x for x in (product.weight, product.bias) if x is not None]
        is_plain = product.bias is None or product.bias.shape == product.weight.shape[:1]
        if is_plain and found == set(map(id, own)) and all(search.uses[key] == 1 for key in found):
            subspace = Subspace.of({names[id(x)]: x for x in own}, True, id(product.weight) in search.tables)
            if head := Head.of(subspace, output, product):
                return subspace, head
    return Subspace.of(chosen_parameters(call.model, [names[key] for key in found])), None


class Head:
    """The output is `features`, [B, T, D], times the block. No product here runs the model again."""

    def __init__(self, subspace: Subspace, mean: Tensor, features: Tensor) -> None:
        self.mean, self.features = mean, features
        ((self.name, self.shape),) = subspace.blocks.items()

    @classmethod
    def of(cls, subspace: Subspace, output: Tensor, product: Product) -> "Head | None":
        if (features := product.features(output)) is None:
            return None
        features = widened(features.detach())
        features = features.clone() if product.bias is None else F.pad(features, (0, 1), value=1)
        return cls(subspace, output.detach(), features)

    def push(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and J times each vector."""
        with without_autocast(self.mean.device):
            rows = vectors.reshape(-1, self.shape[1]).to(self.features) @ self.features.flatten(0, 1).T
        return self.mean, rows.unflatten(0, (len(vectors), -1)).mT.reshape(len(vectors), *self.mean.shape)

    def pull(self, cotangents: Tensor, out: Tensor) -> None:
        """Adds Jᵀ times each cotangent to `out`."""
        rows = cotangents.reshape(len(cotangents), -1, self.shape[0]).to(self.features)
        out += (rows.mT @ self.features.flatten(0, 1)).flatten(1)

    def gradients(self, cotangents: Tensor) -> Iterator[Piece]:
        """Jᵀ times each cotangent, for each example apart."""
        grads = cotangents.reshape(len(cotangents), *self.features.shape[:2], self.shape[0])
        yield self.name, [Outer(grads, self.features)], 0, len(self.features)


class Network:
    """Any parameters, through the tangents and adjoint engines. It has the methods of `Head`."""

    def __init__(self, subspace: Subspace, call: Call, parameters: Mapping[str, Tensor]) -> None:
        self._scope, self._call, self._parameters = subspace, call, parameters

    @functools.cached_property
    def _recording(self) -> Recording:
        return Recording(self._call, self._parameters)

    @property
    def mean(self) -> Tensor:
        return self._recording.mean

    def push(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        tangents = self._scope.by_parameter(vectors)
        duals = {id(x): Dual(x, tangents[name].contiguous()) for name, x in self._parameters.items()}
        mean, pushed = push_forward(self._call, duals, {}, len(vectors), repeats=True)
        return mean, widened(pushed)

    def pull(self, cotangents: Tensor, out: Tensor) -> None:
        sums = self._scope.by_parameter(out)
        for name, gradients, *_ in self._sweep(cotangents, apart=False):
            sums[name] += total(gradients, 0)

    def gradients(self, cotangents: Tensor) -> Iterator[Piece]:
        if not self._scope.is_head:
            yield from self._sweep(cotangents, apart=True)
            return
        # A head whose result is worked on further. Its weight and bias come apart, and must be joined.
        ((block, shape),), count, size = self._scope.blocks.items(), len(cotangents), len(self.mean)
        joined = widened(self.mean).new_zeros(count * size, self._scope.size)
        views = {name: x.unflatten(0, (count, size)) for name, x in self._scope.by_parameter(joined).items()}
        for name, gradients, first, examples in self._sweep(cotangents, apart=True):
            grads = torch.cat(list(whole(gradients, examples)), 1)
            views[name][:, first : first + examples] = grads.view(count, examples, *views[name].shape[2:])
        yield block, [Stacked(joined.view(count, size, *shape))], 0, size

    def _sweep(self, cotangents: Tensor, *, apart: bool) -> Iterator[Piece]:
        return self._recording.gradients(cotangents.to(self.mean.dtype), release=False, apart=apart)


Jacobian = Head | Network


def full_rows(subspace: Subspace, jacobian: Jacobian, cotangents: Tensor, dtype: torch.dtype) -> Tensor:
    """Jᵀ times each cotangent for each example, [K, B, P]."""
    count, size = cotangents.shape[:2]
    rows = cotangents.new_zeros(count * size, subspace.size, dtype=dtype)
    blocks = subspace.split(rows)
    for name, gradients, first, examples in jacobian.gradients(cotangents):
        block = blocks[name].view(count, size, -1)
        for grads in whole(gradients, examples):
            block[:, first : first + grads.shape[1]] = grads
            first += grads.shape[1]
    return rows.view(count, size, -1)


def jacobian_at(subspace: Subspace, call: Call, parameters: Mapping[str, Tensor]) -> Jacobian:
    if not subspace.is_head:
        return Network(subspace, call, parameters)
    weight, bias = (*parameters.values(), None)[:2]
    output, product = HeadTracker(weight).run(call)
    if product and product.bias is bias and (head := Head.of(subspace, output, product)):
        return head
    network = Network(subspace, call, parameters)
    if subspace.is_tied or not torch.allclose(network.mean, output, 1e-2, 1e-2, equal_nan=True):
        raise UnsupportedOpError(
            f"this output is not the result of {next(iter(parameters))!r}, as it was in the fit. "
            "Pass the same output= here as there."
        )
    return network
