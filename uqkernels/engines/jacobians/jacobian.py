"""The model's Jacobian in a subspace of its parameters, on one batch."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.locks import cached_property
from uqkernels._core.precision import widened, without_autocast
from uqkernels._core.sizes import numel
from uqkernels._core.torch_internals import is_fake
from uqkernels.engines.adjoint.amplification import RoundedSweep
from uqkernels.engines.adjoint.chains.sums import CovarianceSum
from uqkernels.engines.adjoint.engine import Recording
from uqkernels.engines.adjoint.gradients import (
    Gradient,
    Lookup,
    OnDemand,
    Outer,
    Patches,
    Stacked,
    total,
    whole,
)
from uqkernels.engines.jacobians.subsets import chosen_parameters
from uqkernels.engines.jacobians.subspace import Subspace
from uqkernels.engines.tangents.dual import Dual, LazyDual
from uqkernels.engines.tangents.engine import push_forward
from uqkernels.moments import Moments
from uqkernels.ops.rounded import Rounding
from uqkernels.structure import last_layer
from uqkernels.structure.paths import LastSteps
from uqkernels.tracing.call import Call
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.names import canonical_parameters

# A block's name, the gradients from each of its uses, and the first and the number of examples they cover.
Piece = tuple[str, list[Gradient], int, int]


def find_last_layer(call: Call, name: str | None) -> tuple[Subspace, "Head | None"]:
    """The layer with this name, or else the last that the call computes, and its Jacobian if it is a head."""
    named = None if name is None else chosen_parameters(call.model, [name]).values()
    output, found, linear = last_layer.search(call, named)
    names = {id(x): path for path, x in canonical_parameters(call.model).items() if x.is_floating_point()}
    if linear is None:
        return Subspace.of(chosen_parameters(call.model, [names[key] for key in found])), None
    product = linear.product
    own = {names[id(x)]: x for x in (product.weight, product.bias) if x is not None}
    subspace = Subspace.of(own, True, linear.is_tied, product.is_transposed)
    return subspace, Head.of(subspace, output, linear)


class Jacobian(ABC):
    """The derivative of a call's output, its `mean`, in the vectors of a subspace.

    Attributes:
        inputs: the call's uncertain inputs. `gradients` gives theirs too, under their keys.
        rounding: that of its tangents, and of its covariance under independent weights.
    """

    mean: Tensor
    inputs: Mapping[int, Moments] = MappingProxyType({})
    rounding: Rounding | None = None

    @property
    def widest(self) -> int:
        """The elements of the largest tensor that a backward pass goes through."""
        return self.mean.numel()

    def releasing(self, releases: bool = True) -> "Jacobian":
        """This Jacobian for its last backward pass, which then frees the recorded pass as it goes."""
        return self

    def by_decision(self) -> "Jacobian":
        """This Jacobian with each row of its output as an example, if it can tell the rows apart."""
        return self

    def last_steps(self) -> LastSteps:
        """How an output of one row per example follows from the product that all parameters pass through."""
        return LastSteps()

    def scaled(self, scales: Mapping[str, float]) -> "Jacobian":
        """This Jacobian times each parameter's scale, in `push`, `pull` and `gradients`."""
        raise NotImplementedError

    @abstractmethod
    def tangents(
        self, parameters: Mapping[str, LazyDual], inputs: Mapping[int, LazyDual], count: int, *, repeats: bool
    ) -> Dual:
        """The output and its tangents, from those of parameters and inputs."""

    @abstractmethod
    def push(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and J times each vector."""

    @abstractmethod
    def pull(self, cotangents: Tensor, out: Tensor) -> None:
        """Adds Jᵀ times each cotangent to `out`."""

    @abstractmethod
    def gradients(
        self, cotangents: Tensor, rounded: RoundedSweep | None = None, sums: CovarianceSum | None = None
    ) -> Iterator[Piece]:
        """Jᵀ times each cotangent, for each example apart.

        With `sums`, a tensor's share of the covariance may be added there instead.
        """


class Head(Jacobian):
    """A last layer whose product is the output: `features`, [B, T, D], times its weight and bias.

    None of its methods runs the model again. `own_features` are those that the model gave, before `scaled`.
    """

    def __init__(self, subspace: Subspace, mean: Tensor, features: Tensor) -> None:
        self.mean = mean
        self.features = self.own_features = features
        self._names = list(subspace.shapes)
        self._is_transposed = subspace.is_transposed
        ((self.name, self.shape),) = subspace.blocks.items()

    @classmethod
    def of(cls, subspace: Subspace, output: Tensor, linear: last_layer.LinearOutput) -> "Head":
        product, features = linear.product, linear.features
        features = features.clone() if product.bias is None else F.pad(features, (0, 1), value=1)
        return cls(subspace, output if torch.is_grad_enabled() else output.detach(), features)

    def tangents(
        self, parameters: Mapping[str, LazyDual], inputs: Mapping[int, LazyDual], count: int, *, repeats: bool
    ) -> Dual:
        def draw(first: int, some: int) -> Tensor:
            weight, *bias = (x.draw(first, some) for x in parameters.values())
            weight = weight.mT if self._is_transposed else weight
            pieces = [x.reshape(some, self.shape[0], -1) for x in (weight, *bias)]
            return self.push(torch.cat(pieces, 2) if len(pieces) > 1 else pieces[0])[1]

        return LazyDual(self.mean, count, draw)

    def by_decision(self) -> "Head":
        return self._with(self.mean.reshape(-1, self.shape[0]), self.features.flatten(0, 1)[:, None])

    def scaled(self, scales: Mapping[str, float]) -> "Head":
        of_weight, *of_bias = (scales[name] for name in self._names)
        if not of_bias:
            return self._with(self.mean, self.features * of_weight)
        return self._with(self.mean, F.pad(self.features[..., :-1] * of_weight, (0, 1), value=of_bias[0]))

    def on_host(self) -> "Head":
        return self._with(self.mean.cpu(), self.features.cpu())

    def _with(self, mean: Tensor, features: Tensor) -> "Head":
        head = copy.copy(self)
        head.mean, head.features = mean, features
        return head

    def push(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        with without_autocast(self.mean.device):
            rows = vectors.reshape(-1, self.shape[1]).to(self.features) @ self.features.flatten(0, 1).T
        return self.mean, rows.unflatten(0, (len(vectors), -1)).mT.reshape(len(vectors), *self.mean.shape)

    def pull(self, cotangents: Tensor, out: Tensor) -> None:
        rows = cotangents.reshape(len(cotangents), -1, self.shape[0]).to(self.features)
        out += (rows.mT @ self.features.flatten(0, 1)).flatten(1)

    def gradients(
        self, cotangents: Tensor, rounded: RoundedSweep | None = None, sums: CovarianceSum | None = None
    ) -> Iterator[Piece]:
        grads = cotangents.reshape(len(cotangents), *self.features.shape[:2], self.shape[0])
        yield self.name, [Outer(grads, self.features)], 0, self.features.shape[0]


class Network(Jacobian):
    """Any parameters, through the tangents and adjoint engines."""

    def __init__(
        self, subspace: Subspace, call: Call, recording: Recording | None = None, has_graph: bool = False
    ) -> None:
        self.inputs = call.inputs
        self._subspace = subspace
        self._call = call
        self._given = recording
        self._has_graph = has_graph
        self._releases = False
        self._scales: Mapping[str, float] = {}

    @cached_property
    def _recording(self) -> Recording:
        return self._given or Recording(self._call, repeats=self._has_graph, has_graph=self._has_graph)

    def releasing(self, releases: bool = True) -> "Network":
        network = Network(self._subspace, self._call, self._recording)
        network._releases, network._scales = releases, self._scales
        network.rounding = self.rounding
        return network

    def scaled(self, scales: Mapping[str, float]) -> "Network":
        network = self.releasing(self._releases)
        network._scales, network._has_graph = scales, self._has_graph
        return network

    def last_steps(self) -> LastSteps:
        return self._recording.last_steps()

    @property
    def mean(self) -> Tensor:  # type: ignore[override]
        return self._recording.mean

    @property
    def widest(self) -> int:
        return self._recording.widest()

    def tangents(
        self, parameters: Mapping[str, LazyDual], inputs: Mapping[int, LazyDual], count: int, *, repeats: bool
    ) -> Dual:
        by_id = {id(x.mean): x for x in parameters.values()}
        return push_forward(self._call, by_id, inputs, count, repeats=repeats, rounding=self.rounding)

    def push(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        by_name = self._subspace.by_parameter(vectors)
        by_name |= {name: by_name[name] * scale for name, scale in self._scales.items()}
        duals = {name: LazyDual.of(x, by_name[name]) for name, x in self._call.parameters.items()}
        output = self.tangents(duals, {}, len(vectors), repeats=True)
        return output.mean.detach(), widened(output.tangent)

    def pull(self, cotangents: Tensor, out: Tensor) -> None:
        sums = self._subspace.by_parameter(out)
        for name, gradients, *_ in self._sweep(cotangents, apart=False):
            sums[name] += total(gradients)[:, 0]

    def gradients(
        self, cotangents: Tensor, rounded: RoundedSweep | None = None, sums: CovarianceSum | None = None
    ) -> Iterator[Piece]:
        if not self._subspace.is_head:
            yield from self._sweep(cotangents, apart=True, rounded=rounded, sums=sums)
            return
        # The model works on the head's result, so its weight and bias come apart, and must be joined.
        ((block, shape),) = self._subspace.blocks.items()
        count, size = len(cotangents), numel(self.mean.shape[:1])
        joined = widened(self.mean).new_zeros(count * size, self._subspace.size)
        for name, gradients, first, examples in self._sweep(cotangents, apart=True):
            grads = torch.cat(list(whole(gradients, examples)), 1)
            view = self._subspace.by_parameter(joined)[name].unflatten(0, (count, size))
            view[:, first : first + examples] = grads.view(count, examples, *view.shape[2:])
        yield block, [Stacked(joined.view(count, size, *shape))], 0, size

    def _sweep(self, cotangents: Tensor, **options: Any) -> Iterator[Piece]:
        pieces = self._recording.gradients(cotangents.to(self.mean.dtype), release=self._releases, **options)
        if not self._scales:
            return pieces
        return (
            (name, [_times(x, self._scales[name]) for x in gradients], first, examples)
            for name, gradients, first, examples in pieces
        )


def _times(gradient: Any, factor: float) -> Gradient:
    """In float32 or wider, as a half type may not hold the product. Factors stay factors."""
    if isinstance(gradient, Stacked):
        return Stacked(widened(gradient.grad) * factor)
    if not isinstance(gradient, (Outer, Lookup, Patches)):
        return OnDemand(lambda some: widened(gradient.dense(some)) * factor)
    floats = {
        name: x for name, x in vars(gradient).items() if isinstance(x, Tensor) and x.is_floating_point()
    }
    wide: dict[str, Any] = {name: widened(x) for name, x in floats.items()}
    return dataclasses.replace(gradient, **wide | {"grads": wide["grads"] * factor})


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


def jacobian_at(
    subspace: Subspace,
    call: Call,
    recording: Recording | None = None,
    *,
    has_graph: bool = False,
    rounding: Rounding | None = None,
) -> Jacobian:
    """The call's Jacobian. A `recording` of the call spares a pass.

    With `has_graph` it is differentiable in the call's inputs. A `Head` is whenever gradients are enabled.
    """
    jacobian = _jacobian_at(subspace, call, recording, has_graph)
    jacobian.rounding = rounding
    return jacobian


def _jacobian_at(subspace: Subspace, call: Call, recording: Recording | None, has_graph: bool) -> Jacobian:
    if not subspace.is_head:
        return Network(subspace, call, recording, has_graph)
    weight, *others = call.parameters.values()
    bias = others[0] if others else None
    output, linear = last_layer.run_to_head(call, weight)
    if linear and linear.product.bias is bias and linear.product.is_transposed == subspace.is_transposed:
        return Head.of(subspace, output, linear)
    # The model works on the head's result in this call, so the engines must carry it through those steps.
    network = Network(subspace, call, None, has_graph)
    with torch.no_grad():
        can_compare = not subspace.is_tied and not is_fake(output)
        is_same = can_compare and torch.allclose(network.mean, output, 1e-2, 1e-2, equal_nan=True)
    if not is_same:
        raise UnsupportedOpError(
            f"this output is not the result of {next(iter(call.parameters))!r}, as it was in the fit. "
            "Pass the same output= here as there."
        )
    return network
