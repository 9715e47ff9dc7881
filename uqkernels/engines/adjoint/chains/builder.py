"""Collects consecutive small steps of a sweep, and runs them as one op.

A chain starts at a small linear layer or convolution. It takes each further node whose `link` suits the
kernel, and runs when the sweep comes to one that does not. The sweep then goes on from the chain's results.

In a chain the examples come first: each owns one of B equal, consecutive parts of a tensor.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels._core.sizes import numel, quotient, surely
from uqkernels._core.torch_internals import concrete, is_fake
from uqkernels.backends.interface.chains import ChainStep
from uqkernels.engines.adjoint.amplification import RoundedSweep
from uqkernels.engines.adjoint.chains.sums import CovarianceSum
from uqkernels.engines.adjoint.gradients import Gradient, PerExampleGrad
from uqkernels.engines.adjoint.graph import Node
from uqkernels.ops.chains.covariance import chain_covariance
from uqkernels.ops.rounded import FEWEST_ROWS_IF_CACHED, may_pay
from uqkernels.ops.variances import expanded

# One example's gradient of a tensor may have so many elements, so that a few of them fit the second cache.
_LARGEST_GRADIENT = 1 << 16
# With so many multiplications for each element of a row, rounding saves more than a chain does.
_LEAST_REUSE_IF_ROUNDED = 80


class GradientTerm(NamedTuple):
    """One term of a node's gradients: a value of the chain. An image's may have its `channels_last`."""

    value: int
    channels_last: bool = False


class ChainBuilder:
    """The chains of one sweep, of `count` cotangents. `names` has those of the leaves."""

    def __init__(
        self,
        sums: CovarianceSum,
        names: Mapping[Node, Any],
        count: int,
        examples: int,
        rounded: RoundedSweep | None,
    ) -> None:
        self.examples = examples
        self._sums, self._names, self._count, self._rounded = sums, names, count, rounded
        self._start()

    def _start(self) -> None:
        self._steps: list[ChainStep] = []
        self._tensors: list[Tensor] = []
        self._terms: dict[Node, list[GradientTerm]] = {}
        self._values = 0

    def holds(self, node: Node) -> bool:
        """Whether some of the node's gradients exist only in the chain."""
        return node in self._terms

    def take(self, node: Node, gradients: Sequence[Gradient]) -> bool:
        """Adds the node's step to the chain, if it can. `gradients` are those from outside the chain."""
        link = node.link
        if link is None or not (link.starts_chain or self.holds(node)):
            return False
        if not all(self._is_small(x) for x in (node, *node.parents) if not self.is_own(x)):
            return False
        # The errors of a rounded product must be checked at each later weight, which the kernel does not do.
        if gradients and self._rounded is not None and self._rounded.is_rounded is not False:
            return False
        loaded = [g.grad for g in gradients if isinstance(g, PerExampleGrad) and self._suits(g, node)]
        if len(loaded) < len(gradients) or not link.fits(node, self):
            return False
        for grad in loaded:
            self.give(node, *self.step("load", [], [grad], [self.size(node)]))
        link.pull(node, self)
        del self._terms[node]
        return True

    def run(self) -> dict[Node, PerExampleGrad]:
        """Ends the chain, and adds its covariance to the sum. Returns the gradients of the nodes it holds."""
        if not self._steps:
            return {}
        nodes = list(self._terms)
        for node in nodes:
            self.step("store", [self.gradient(node)], [], [self.size(node)], results=0)
        covariance, *stored = chain_covariance(self._steps, self._tensors, self._count, self.examples)
        self._sums.add(covariance)
        self._start()
        return {
            node: PerExampleGrad(grad.view(self._count, *node.shape), self.examples, self.size(node), True)
            for node, grad in zip(nodes, stored, strict=True)
        }

    def size(self, node: Node) -> int:
        """The elements of one example."""
        return numel(node.shape) // self.examples

    def rows(self, node: Node, trailing: int = 1) -> int | None:
        """One example's runs along the `trailing` dimensions. None if examples share a run."""
        return quotient(numel(node.shape[: len(node.shape) - trailing]), self.examples)

    def is_batch(self, shape: Sequence[int]) -> bool:
        """Whether the first dimension counts the examples."""
        return len(shape) > 0 and surely(shape[0] == self.examples)

    def is_own(self, node: Node) -> bool:
        """Whether it is a parameter with a single use, whose share of the covariance the chain can add."""
        return node.uses == 1 and isinstance(self._names.get(node), str) and _is_plain(node)

    def is_better_rounded(self, tokens: int, outputs: int, inputs: int) -> bool:
        """Whether a layer is faster in 8 bits, outside a chain. One with a lone token is never rounded."""
        if self._rounded is None or tokens == 1:
            return False
        rows = self._count * concrete(self.examples) * tokens
        return may_pay(rows, (concrete(outputs), inputs), FEWEST_ROWS_IF_CACHED, _LEAST_REUSE_IF_ROUNDED)

    def variance(self, node: Node) -> Tensor:
        return expanded(self._sums.variances[self._names[node]])

    def has_channels_last(self, node: Node) -> bool:
        return any(term.channels_last for term in self._terms.get(node, ()))

    def gradient(self, node: Node, channels_last: bool = False) -> int:
        """The value that holds the sum of the node's terms, in this layout."""
        values = []
        for value, has_channels_last in self._terms[node]:
            if has_channels_last != channels_last:
                sides = node.shape[1], numel(node.shape[2:])
                (value,) = self.step("transpose", [value], [], sides if channels_last else sides[::-1])
            values.append(value)
        total = values[0]
        for value in values[1:]:
            (total,) = self.step("sum", [total, value], [], [self.size(node)])
        return total

    def give(self, node: Node, value: int, channels_last: bool = False) -> None:
        self._terms.setdefault(node, []).append(GradientTerm(value, channels_last))

    def step(
        self,
        kind: str,
        reads: Sequence[int],
        tensors: Sequence[Tensor | None],
        sizes: Sequence[int],
        number: float = 0.0,
        results: int = 1,
    ) -> range:
        """Appends a `ChainStep`, and returns the values that it makes."""
        places = []
        for x in tensors:
            places.append(-1 if x is None else len(self._tensors))
            if x is not None:
                self._tensors.append(x.detach() if x.requires_grad else x)
        self._steps.append(ChainStep(kind, tuple(reads), tuple(places), tuple(sizes), number))
        self._values += results
        return range(self._values - results, self._values)

    def _is_small(self, node: Node) -> bool:
        size = concrete(numel(node.shape))
        return _is_plain(node) and 0 < size <= _LARGEST_GRADIENT * concrete(self.examples)

    def _suits(self, g: PerExampleGrad, node: Node) -> bool:
        return node.is_like(g.grad) and surely(g.block * self.examples == numel(node.shape))


def _is_plain(node: Node) -> bool:
    return node.dtype == torch.float32 and node.device.type == "cpu"


def is_readable(*operands: Any) -> bool:
    """Whether they are ordinary tensors on the CPU. None stands for an absent one."""
    tensors = [x for x in operands if x is not None]
    are_ordinary = all(type(x) in (Tensor, torch.nn.Parameter) or is_fake(x) for x in tensors)
    return are_ordinary and all(x.is_cpu and x.layout is torch.strided for x in tensors)
