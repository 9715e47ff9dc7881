"""How a node's step back is written in a chain. A rule gives its node one of these, beside its own pull.

Tensors are held as `saved` gives them: by a function that checks that the model has not written to them.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels._core.sizes import numel, quotient, same_shape, surely
from uqkernels._core.torch_internals import concrete
from uqkernels.backends.buffers import transposed
from uqkernels.backends.interface.chains import ALIKE, ONE_ROW, TRANSPOSED, Axis
from uqkernels.engines.adjoint.chains.builder import ChainBuilder, is_readable
from uqkernels.engines.adjoint.gradients import PerExampleGrad, total
from uqkernels.engines.adjoint.graph import Node

Saved = Callable[[], Any]

# A worker reads each weight and its variances again for each group of examples, so they should stay in cache.
_LARGEST_WEIGHT = 1 << 16
# One thread does all of an example's work. A step with more multiplications is better shared among threads.
_MOST_WORK = 1 << 22
# The dimensions of one example that a "move" can follow.
_MOVED_DIMS = 4


class Link(ABC):
    starts_chain = False

    def fits(self, node: Node, chain: ChainBuilder) -> bool:
        """Whether the kernel can take this step. The node and its parents are known to be small."""
        return True

    @abstractmethod
    def pull(self, node: Node, chain: ChainBuilder) -> None:
        """Adds the steps that take the node's gradients to its parents."""


class ReshapeLink(Link):
    def pull(self, node: Node, chain: ChainBuilder) -> None:
        chain.give(node.parents[0], chain.gradient(node))


@dataclass
class WindowLink(Link):
    """A view that slices and permutes. `window` is that view of a contiguous tensor without memory."""

    window: Tensor

    def fits(self, node: Node, chain: ChainBuilder) -> bool:
        (parent,) = node.parents
        if not (chain.is_batch(node.shape) and chain.is_batch(parent.shape)):
            return False
        keeps_examples = surely(chain.examples == 1) or surely(self.window.stride(0) == chain.size(parent))
        is_spelled = isinstance(self.window.storage_offset(), int) and all(
            x is not None for x in self._steps(parent)
        )
        return keeps_examples and is_spelled and len(node.shape) <= 1 + _MOVED_DIMS

    def _steps(self, parent: Node) -> list[Any]:
        """The window's strides. A symbolic one is made from sizes, or torch could not save the graph."""
        whole = _strides(parent.shape[1:])
        strides = self.window.stride()[1:]
        return [
            x if isinstance(x, int) else next((y for y in whole if surely(x == y)), None) for x in strides
        ]

    def pull(self, node: Node, chain: ChainBuilder) -> None:
        shape, strides = node.shape[1:], self._steps(node.parents[0])
        value = _move(chain, node, shape, _strides(shape), strides, self.window.storage_offset())
        chain.give(node.parents[0], value)


@dataclass
class ReductionLink(Link):
    """A sum or a mean along the `dims`."""

    dims: Sequence[int]
    is_mean: bool

    def fits(self, node: Node, chain: ChainBuilder) -> bool:
        shape = node.parents[0].shape
        is_fixed = not self.is_mean or all(isinstance(shape[d], int) for d in self.dims)
        return is_fixed and 0 not in self.dims and chain.is_batch(shape) and len(shape) <= 1 + _MOVED_DIMS

    def pull(self, node: Node, chain: ChainBuilder) -> None:
        (parent,) = node.parents
        shape: Sequence[int] = parent.shape[1:]
        kept = _strides([1 if d in self.dims else n for d, n in enumerate(shape, 1)])
        sources = [0 if d in self.dims else stride for d, stride in enumerate(kept, 1)]
        is_over_pixels = len(shape) > 2 and sorted(self.dims) == list(range(2, 1 + len(shape)))
        if is_over_pixels:
            shape, sources = (numel(shape[1:]), shape[0]), [0, 1]
        factor = 1 / numel([parent.shape[d] for d in self.dims]) if self.is_mean else 1
        chain.give(parent, _move(chain, node, shape, sources, _strides(shape), 0, factor), is_over_pixels)


def _strides(shape: Sequence[int]) -> list[int]:
    return [numel(shape[d + 1 :]) for d in range(len(shape))]


def _move(
    chain: ChainBuilder,
    node: Node,
    shape: Sequence[int],
    sources: Sequence[int],
    targets: Sequence[int],
    start: Any,
    factor: float = 1,
) -> int:
    missing = _MOVED_DIMS - len(shape)
    window = *[1] * missing, *shape, *[0] * missing, *sources, *[0] * missing, *targets
    sizes = chain.size(node), chain.size(node.parents[0]), start, *window
    return chain.step("move", [chain.gradient(node)], [], sizes, factor)[0]


class _Elements(NamedTuple):
    """A node's gradients in the layout that they have, for the steps that work element by element."""

    chain: ChainBuilder
    node: Node
    value: int
    channels_last: bool

    @classmethod
    def of(cls, node: Node, chain: ChainBuilder, channels_last: bool) -> "_Elements":
        return cls(chain, node, chain.gradient(node, channels_last), channels_last)

    def beside(self, x: Tensor) -> tuple[Tensor, list[int]]:
        """A tensor of the node's shape as a step takes it, and that step's sizes."""
        shape = self.node.shape
        if not self.channels_last:
            return x, [1, self.chain.size(self.node), ALIKE]
        x, is_alike = _in_memory_order(x)
        return x, [numel(shape[2:]), shape[1], ALIKE if is_alike else TRANSPOSED]

    def rows_of(self, columns: int) -> list[int]:
        """The sizes of a step whose factors are one row."""
        return [self.chain.size(self.node) // columns, columns, ONE_ROW]

    def give(self, parent: Node, kind: str, x: Tensor, sizes: Sequence[int]) -> None:
        (value,) = self.chain.step(kind, [self.value], [x], sizes)
        self.chain.give(parent, value, self.channels_last)

    def add_gain(self, leaf: Node, x: Tensor | None = None) -> None:
        """Adds the share of a parameter that was repeated along the rows, and multiplied by `x`."""
        rows, columns, layout = self.rows_of(numel(leaf.shape))
        if x is not None:
            x, (*_, layout) = self.beside(x)
        var = self.chain.variance(leaf)
        self.chain.step("gain", [self.value], [x, var], [rows, columns, layout], results=0)


def _in_memory_order(images: Tensor) -> tuple[Tensor, bool]:
    """The images with their channels last if they lie so in memory, and whether they do."""
    has_channels_last = surely(images.stride(1) == 1)
    return images.movedim(1, -1) if has_channels_last else images, has_channels_last


def _is_row(shape: Sequence[int], node: Node, chain: ChainBuilder) -> bool:
    """Whether broadcasting a tensor of this shape repeats it whole, within each example."""
    first = next((d for d, size in enumerate(shape) if not surely(size == 1)), len(shape))
    trailing = len(shape) - first
    is_trailing = same_shape(shape[first:], node.shape[len(node.shape) - trailing :])
    return is_trailing and quotient(chain.size(node), numel(shape)) is not None


@dataclass
class WeightedLink(Link):
    """A sum or a product. Each parent has a factor: a tensor, a number, or None for 1."""

    factors: Sequence[Saved]

    def fits(self, node: Node, chain: ChainBuilder) -> bool:
        for parent, read in zip(node.parents, self.factors, strict=True):
            if not (same_shape(parent.shape, node.shape) or self._is_gain(parent, node, chain)):
                return False
            if not (isinstance(read(), (int, float)) or is_readable(read())):
                return False
        return True

    def pull(self, node: Node, chain: ChainBuilder) -> None:
        gains = [self._is_gain(parent, node, chain) for parent in node.parents]
        g = _Elements.of(node, chain, chain.has_channels_last(node) and not any(gains))
        for parent, read, is_gain in zip(node.parents, self.factors, gains, strict=True):
            factor = read()
            if isinstance(factor, (int, float)):
                factor = torch.full(node.shape[-1:], factor, dtype=node.dtype, device=node.device)
            elif factor is not None and surely(factor.numel() == 1):  # A longer row fills the vectors.
                factor = factor.reshape(()).expand(node.shape[-1:])
            if is_gain:
                g.add_gain(parent, None if factor is None else factor.expand(node.shape))
            elif factor is None:
                chain.give(parent, g.value, g.channels_last)
            elif not g.channels_last and _is_row(factor.shape, node, chain):
                g.give(parent, "scale", factor, g.rows_of(factor.numel()))
            else:
                g.give(parent, "scale", *g.beside(factor.expand(node.shape)))

    @staticmethod
    def _is_gain(parent: Node, node: Node, chain: ChainBuilder) -> bool:
        return chain.is_own(parent) and _is_row(parent.shape, node, chain)


class PointwiseLink(Link):
    """Any other function of single elements. The node's own pull gives its slopes."""

    def pull(self, node: Node, chain: ChainBuilder) -> None:
        assert node.pull is not None
        g = _Elements.of(node, chain, chain.has_channels_last(node))
        ones = torch.ones((), dtype=node.dtype, device=node.device).expand(1, *node.shape)
        slopes: Any = node.pull(PerExampleGrad.whole(ones))
        for parent, slope in zip(node.parents, slopes, strict=True):
            g.give(parent, "scale", *g.beside(total([slope])[0, 0]))


@dataclass
class SlopeLink(Link):
    """`kind` is an activation's name and `x` its input, or they are "mask" and a ReLU's result."""

    kind: str
    x: Saved

    def pull(self, node: Node, chain: ChainBuilder) -> None:
        g = _Elements.of(node, chain, chain.has_channels_last(node))
        g.give(node.parents[0], self.kind, *g.beside(self.x()))


def _operands(node: Node, wanted: Sequence[bool]) -> list[Any]:
    """The parent for each of a rule's operands, or None for a certain one."""
    parents = iter(node.parents)
    return [next(parents) if is_wanted else None for is_wanted in wanted]


def _are_own(chain: ChainBuilder, *parameters: Node | None) -> bool:
    return all(x is None or chain.is_own(x) for x in parameters)


@dataclass
class BatchNormLink(Link):
    """A batch norm with running statistics. `wanted` tells which of input, weight and bias are uncertain."""

    slope: Tensor
    normalized: Callable[[], Tensor]
    wanted: Sequence[bool]

    def fits(self, node: Node, chain: ChainBuilder) -> bool:
        return chain.is_batch(node.shape) and _are_own(chain, *_operands(node, self.wanted)[1:])

    def pull(self, node: Node, chain: ChainBuilder) -> None:
        input, weight, bias = _operands(node, self.wanted)
        g = _Elements.of(node, chain, len(node.shape) > 2)
        if weight is not None:
            g.add_gain(weight, self.normalized())
        if bias is not None:
            g.add_gain(bias)
        if input is not None:
            g.give(input, "scale", self.slope, g.rows_of(node.shape[1]))


@dataclass
class NormLink(Link):
    """A layer norm or an RMS norm over the `trailing` dimensions, with a certain weight or none."""

    input: Saved
    weight: Saved
    trailing: int
    eps: float
    is_centered: bool

    def fits(self, node: Node, chain: ChainBuilder) -> bool:
        return chain.rows(node, self.trailing) is not None and is_readable(self.input(), self.weight())

    def pull(self, node: Node, chain: ChainBuilder) -> None:
        sizes: Any = chain.rows(node, self.trailing), numel(node.shape[-self.trailing :]), self.is_centered
        (value,) = chain.step("norm", [chain.gradient(node)], [self.input(), self.weight()], sizes, self.eps)
        chain.give(node.parents[0], value)


@dataclass
class _LayerLink(Link):
    """A product with a weight. `wanted` tells which of input, weight and bias are uncertain."""

    input: Saved
    weight: Saved
    wanted: Sequence[bool]
    starts_chain = True

    def _fits(self, node: Node, chain: ChainBuilder, tokens: int, outputs: int) -> bool:
        _, weight, bias = _operands(node, self.wanted)
        size = concrete(self.weight().numel())
        return (
            0 < size <= _LARGEST_WEIGHT
            and not chain.is_better_rounded(concrete(tokens), outputs, size // concrete(outputs))
            and concrete(tokens) * size <= _MOST_WORK
            and _are_own(chain, weight, bias)
            and (bias is None or same_shape(bias.shape, [outputs]))
            and is_readable(self.weight(), None if weight is None else self.input())
        )

    def _add(
        self, kind: str, g: _Elements, x: Tensor, arranged: Callable[[Tensor], Tensor], sizes: Sequence[int]
    ) -> None:
        """`arranged` brings the weight and its variances into the kernel's order."""
        chain = g.chain
        input, weight, bias = _operands(g.node, self.wanted)
        if bias is not None:
            g.add_gain(bias)
        matrix = None if input is None else arranged(self.weight())
        for_variance = (None, None) if weight is None else (x, arranged(chain.variance(weight)))
        for value in chain.step(kind, [g.value], [matrix, *for_variance], sizes, results=input is not None):
            chain.give(input, value, g.channels_last)


@dataclass
class DenseLink(_LayerLink):
    is_transposed: bool

    def fits(self, node: Node, chain: ChainBuilder) -> bool:
        tokens = chain.rows(node) if node.shape else None
        return tokens is not None and self._fits(node, chain, tokens, node.shape[-1])

    def pull(self, node: Node, chain: ChainBuilder) -> None:
        def arranged(x: Tensor) -> Tensor:
            return x.T.contiguous() if self.is_transposed else x

        sizes: Any = chain.rows(node), node.shape[-1], self.weight().numel() // node.shape[-1]
        self._add("linear", _Elements.of(node, chain, False), self.input(), arranged, sizes)


@dataclass
class ConvolutionLink(_LayerLink):
    """In one or two dimensions, without groups. `geometry` is the stride, the padding and the dilation."""

    geometry: Sequence[Sequence[int]]

    def fits(self, node: Node, chain: ChainBuilder) -> bool:
        return chain.is_batch(node.shape) and self._fits(node, chain, numel(node.shape[2:]), node.shape[1])

    def pull(self, node: Node, chain: ChainBuilder) -> None:
        images, window = self.input(), self.weight().shape[2:]
        each = zip(images.shape[2:], node.shape[2:], window, *self.geometry, strict=True)
        # A signal is an image of one row.
        down, across = [Axis(1, 1, 1, 1, 0, 1), *map(Axis._make, each)][-2:]
        x, has_channels_last = _in_memory_order(images)
        sizes = node.shape[1], images.shape[1], has_channels_last, *down, *across
        g = _Elements.of(node, chain, True)
        self._add("convolution", g, x, lambda weight: transposed(weight.flatten(2)), sizes)


@dataclass
class AttentionLink(Link):
    """`operands` gives q, k, v and the bias. `wanted` tells which of the first three are uncertain."""

    operands: Saved
    wanted: Sequence[bool]
    is_causal: bool
    scale: float
    keys: int

    def fits(self, node: Node, chain: ChainBuilder) -> bool:
        return chain.is_batch(node.shape) and 0 < concrete(chain.size(node) * self.keys) <= _MOST_WORK

    def pull(self, node: Node, chain: ChainBuilder) -> None:
        q, k, v, bias = self.operands()
        bias = None if bias is None else bias.expand(*q.shape[:3], self.keys)
        sizes = *q.shape[1:3], *k.shape[2:], v.shape[3], self.is_causal
        values = chain.step(
            "attention", [chain.gradient(node)], [q, k, v, bias], sizes, self.scale, results=3
        )
        for parent, value in zip(_operands(node, self.wanted), values, strict=True):
            if parent is not None:
                chain.give(parent, value)
