"""The forms that K gradients take while they are still kept apart by example.

An example is an index into the first dimension of the *output*. Nothing is assumed about any other tensor:
which of its elements belong to which example is carried backwards from there.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.memory import parts
from uqkernels._core.precision import widened
from uqkernels.engines.adjoint.transposing import transposed

# Patches pass through up to so many buffers, which should all stay in cache.
_COPIES = 4
# Patches that take so many times the memory of the gradients cost more to copy than they save.
_FAR_SMALLER = 4


class Gradient(Protocol):
    def example(self, b: int) -> Tensor:
        """The gradients of example `b` alone, [K, *shape]."""


@dataclass(frozen=True)
class Split:
    """Gradients, [K, *shape], of a tensor each of whose elements reaches one example only.

    In row-major order, element i belongs to example (i // block) % examples. That covers batch-first,
    sequence-first and flattened layouts, and a reshape does not change it.

    `is_sparse` hints that many rows may be zero.
    """

    grad: Tensor
    examples: int
    block: int
    is_sparse: bool = False

    @classmethod
    def whole(cls, grad: Tensor, is_sparse: bool = False) -> "Split":
        """Gradients that belong to a single example."""
        return cls(grad, 1, grad.shape[1:].numel(), is_sparse)

    @property
    def shape(self) -> torch.Size:
        return self.grad.shape[1:]

    def example(self, b: int) -> Tensor:
        if self.examples == 1:
            return self.grad
        blocks = self.grad.reshape(len(self.grad), -1, self.examples, self.block)
        out = blocks.new_zeros(blocks.shape)
        out[:, :, b] = blocks[:, :, b]
        return out.view(self.grad.shape)

    def reshaped(self, shape: Sequence[int]) -> "Split":
        return replace(self, grad=self.grad.reshape(len(self.grad), *shape))

    def rows_per_block(self, leading: int) -> int | None:
        """With a row for each index into the `leading` dimensions. None if a row has several owners."""
        rows, remainder = divmod(self.block, self.shape[leading:].numel())
        return None if remainder else rows

    def with_rows(self, grad: Tensor, leading: int) -> "Split":
        """Gradients whose rows have the owners of these rows."""
        rows = self.rows_per_block(leading)
        assert rows is not None
        return replace(self, grad=grad, block=rows * grad.shape[1 + leading :].numel())

    def by_example(self, x: Tensor, dim: int, block: int) -> Tensor:
        """`x` with dimension `dim`, whose owner changes every `block` entries, as [examples, own entries]."""
        return x.unflatten(dim, (-1, self.examples, block)).transpose(dim, dim + 1).flatten(dim + 1, dim + 2)

    def locate(self) -> tuple[int, int] | None:
        """The one dimension whose index decides the owner, and the block along it."""
        for dim, size in enumerate(self.shape):
            if (run := self.rows_per_block(dim + 1)) and size % (run * self.examples) == 0:
                return dim, run
        return None

    def summed_to(self, shape: Sequence[int]) -> "Split | Stacked | None":
        """The gradients of a tensor of this shape that was broadcast. No sum crosses examples."""
        count, padded = len(self.grad), (1,) * (len(self.shape) - len(shape)) + tuple(shape)
        if padded == self.shape:
            return self.reshaped(shape)
        if self.examples == 1:
            return Split.whole(self.grad.sum_to_size(count, *padded)).reshaped(shape)
        if (place := self.locate()) is None:
            return None
        dim, run = place
        if padded[dim] > 1:
            block = run * math.prod(padded[dim + 1 :])
            return Split(self.grad.sum_to_size(count, *padded), self.examples, block).reshaped(shape)
        apart = self.by_example(self.grad, 1 + dim, run).movedim(1 + dim, 1)
        return Stacked(apart.sum_to_size(count, self.examples, *padded)).reshaped(shape)


@dataclass(frozen=True)
class Placed:
    """A `Split` of this `shape` that is zero but for `grad`, at the place of the view `window`.

    A loop over time takes many slices of one tensor, whose gradients can then share one buffer.
    """

    grad: Tensor
    window: Tensor
    shape: torch.Size
    examples: int
    block: int

    @staticmethod
    def together(slices: Sequence["Placed"]) -> Split:
        first = slices[0]
        grad = first.grad.new_zeros(len(first.grad), *first.shape)
        for x in slices:
            strides = first.shape.numel(), *x.window.stride()
            grad.as_strided(x.grad.shape, strides, x.window.storage_offset()).add_(x.grad)
        return Split(grad, first.examples, first.block, is_sparse=True)

    def example(self, b: int) -> Tensor:
        return self.together([self]).example(b)


@dataclass(frozen=True)
class Stacked:
    """Gradients, [K, B, *shape], of a small tensor that all examples share, such as a bias."""

    grad: Tensor

    def example(self, b: int) -> Tensor:
        return self.grad[:, b]

    def reshaped(self, shape: Sequence[int]) -> "Stacked":
        return Stacked(self.grad.reshape(*self.grad.shape[:2], *shape))


@dataclass(frozen=True)
class Outer:
    """A weight's gradients G = Σₜ gₜxₜᵀ, or Gᵀ, as their factors [K, B, T, O] and [B, T, I].

    `spans`, [B, 2], may say where each example's tokens start and stop having a gradient.
    """

    grads: Tensor
    inputs: Tensor
    transposed: bool = False
    spans: Tensor | None = None

    def of(self, examples: slice) -> "Outer":
        spans = None if self.spans is None else self.spans[examples]
        return Outer(self.grads[:, examples], self.inputs[examples], self.transposed, spans)

    def example(self, b: int) -> Tensor:
        product = widened(self.grads[:, b]).mT @ widened(self.inputs[b])
        return product.mT if self.transposed else product

    def rows(self, ids: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows of G that `ids`, [B, n], names for each example: [K, B, n, I]."""
        columns = ids[None, :, None].expand(*self.grads.shape[:3], -1)
        return self.grads.gather(3, columns).to(dtype).mT @ self.inputs.to(dtype)


@dataclass(frozen=True)
class Lookup:
    """An embedding table's gradients: row `ids[b, t]` receives `grads[k, b, t]`."""

    grads: Tensor
    ids: Tensor
    rows: int

    def example(self, b: int) -> Tensor:
        grads = widened(self.grads[:, b])
        return grads.new_zeros(len(grads), self.rows, grads.shape[-1]).index_add_(1, self.ids[b], grads)

    def distinct(self, dtype: torch.dtype) -> Tensor:
        """`grads`, with those of a repeated token summed at one of its positions and zeros at the others."""
        ids, grads = self.ids.contiguous(), self.grads.to(dtype)
        ordered, order = ids.sort(1)
        place = order.gather(1, torch.searchsorted(ordered, ids))
        return torch.zeros_like(grads).scatter_add_(2, place[None, :, :, None].expand_as(grads), grads)


@dataclass(frozen=True)
class Patches:
    """A convolution weight's gradients, from [K, B, N, O, *pixels] and the images [B, N, C, *pixels]."""

    grads: Tensor
    images: Tensor
    shape: torch.Size
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    def unfolded(self, examples: slice, *, channels_last: bool = False, any_strides: bool = False) -> Outer:
        """The same gradients for some examples, with a token for each patch.

        A patch is copied in long runs if it has its `channels_last`. The weight's order takes a second pass.
        With `any_strides`, the gradients are not transposed in memory.
        """
        dims, images = len(self.stride), self.images[examples]
        x = transposed(images.flatten(3)).unflatten(2, images.shape[3:])
        if any(self.padding):
            x = F.pad(x, [0, 0, *(n for n in reversed(self.padding) for _ in range(2))])
        for d, (size, stride, step) in enumerate(
            zip(self.shape[2:], self.stride, self.dilation, strict=True)
        ):
            x = x.unfold(2 + d, step * (size - 1) + 1, stride)[..., ::step]
        patches = x.movedim(2 + dims, -1).contiguous().flatten(2 + dims, -2).flatten(1, 1 + dims)
        grads = self.grads[:, examples].flatten(4)
        grads = (grads.mT if any_strides else transposed(grads)).flatten(2, 3)
        return Outer(grads, (patches if channels_last else transposed(patches)).flatten(2))

    def outers(self, **layout: bool) -> Iterator[Outer]:
        """The whole batch unfolded, a few examples at a time."""
        count, examples = self.grads.shape[:2]
        runs = parts(examples, _COPIES * self.tokens * (self.shape[1:].numel() + count * self.shape[0]))
        return (self.unfolded(run, **layout) for run in runs)

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a linear layer on the pixels of one image."""
        return self.shape[2:].numel() == self.groups == self.images.shape[1] == 1 and not any(self.padding)

    def by_pixel(self) -> Outer:
        """Pointwise gradients with a token for each pixel, as views that keep the images' layout."""
        images = strided(self.images[:, 0], self.stride)
        return Outer(self.grads[:, :, 0].flatten(3).mT, images.flatten(2).mT)

    @property
    def tokens(self) -> int:
        """The patches of one example."""
        return self.grads.shape[2:].numel() // self.shape[0]

    @property
    def are_worth_unfolding(self) -> bool:
        """False where the gradients in full are far smaller than the patches, and so faster to form."""
        return self.groups == 1 and self.tokens < _FAR_SMALLER * len(self.grads) * self.shape[0]

    def formed(self, examples: slice) -> Tensor:
        """[K, some examples, *shape], as the gradient of one convolution in which each image is a group."""
        grads, images = widened(self.grads[:, examples]), widened(self.images[examples])
        (count, size, each), groups = grads.shape[:3], images.shape[:2].numel() * self.groups
        grads = grads.unflatten(3, (self.groups, -1)).movedim(0, 3).reshape(1, -1, *grads.shape[4:])
        images = images.reshape(1, -1, *images.shape[3:])
        blank = images.new_empty(grads.shape[1], *self.shape[1:])
        geometry = self.stride, self.padding, self.dilation, False, [0] * len(self.stride), groups
        _, grad, _ = torch.ops.aten.convolution_backward(
            grads, images, blank, None, *geometry, [False, True, False]
        )
        grad = grad.reshape(size, each, self.groups, count, -1)
        return (grad.sum(1) if each > 1 else grad[:, 0]).movedim(2, 0).reshape(count, size, *self.shape)

    def example(self, b: int) -> Tensor:
        return self.formed(slice(b, b + 1))[:, 0]


@dataclass(frozen=True)
class OnDemand:
    """Gradients that are computed for one example at a time."""

    compute: Callable[[int], Tensor]

    def example(self, b: int) -> Tensor:
        return self.compute(b)


def strided(images: Tensor, stride: Sequence[int]) -> Tensor:
    """A view of the pixels that a pointwise convolution reads."""
    steps: Any = ..., *(slice(None, None, step) for step in stride)
    return images[steps]


def total(gradients: Sequence[Gradient], b: int) -> Tensor:
    """The gradients of example `b`, summed over the uses of a tensor."""
    return sum((x.example(b) for x in gradients[1:]), gradients[0].example(b))


def factored(gradients: Sequence[Gradient]) -> tuple[Outer | None, Lookup | None]:
    """A matrix's uses in products and as a table, or two Nones if it has others, or is used both ways round.

    Further uses of a tied weight are further tokens.
    """
    outers = [x for x in gradients if isinstance(x, Outer)]
    lookups = [x for x in gradients if isinstance(x, Lookup)]
    ways = {x.transposed for x in outers} | {False for _ in lookups}
    outer = lookup = None
    if len(outers) + len(lookups) == len(gradients) and len(ways) == 1:
        if outers:
            grads, inputs = _joined([x.grads for x in outers], 2), _joined([x.inputs for x in outers], 1)
            outer = Outer(grads, inputs, ways.pop(), outers[0].spans if len(outers) == 1 else None)
        if lookups:
            grads, ids = _joined([x.grads for x in lookups], 2), _joined([x.ids for x in lookups], 1)
            lookup = Lookup(grads, ids, lookups[0].rows)
    return outer, lookup


def stacked(gradients: Sequence[Gradient], examples: int) -> Iterator[Tensor]:
    """The gradients in full, [K, some examples, *shape]. All come at once if they are held already."""
    if len(stacks := [x.grad for x in gradients if isinstance(x, Stacked)]) == len(gradients):
        yield sum(stacks[1:], stacks[0])
    elif len(gradients) == 1 and isinstance(x := gradients[0], Patches):
        size = x.grads[:, 0].numel() + len(x.grads) * x.grads.shape[2] * x.shape.numel()
        yield from map(x.formed, parts(examples, size))
    else:
        yield from (total(gradients, b).unsqueeze(1) for b in range(examples))


def _joined(tensors: list[Tensor], dim: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def outers(gradients: Sequence[Gradient], *, any_strides: bool = False) -> Iterator[Outer] | None:
    """A linear or convolution weight's gradients, some examples at a time. None for any other."""
    match gradients:
        case [Patches(groups=1) as x]:
            return x.outers(any_strides=any_strides)
    outer, lookup = factored(gradients)
    return iter([outer]) if outer and not lookup else None


def whole(gradients: Sequence[Gradient], examples: int) -> Iterator[Tensor]:
    """The gradients in full, [K, some examples, size of the block]."""
    if (factors := outers(gradients)) is None:
        yield from (x.reshape(*x.shape[:2], -1) for x in stacked(gradients, examples))
        return
    for x in factors:
        for part in parts(len(x.inputs), len(x.grads) * x.grads.shape[-1] * x.inputs.shape[-1]):
            spelled = "kbto,bti->kbio" if x.transposed else "kbto,bti->kboi"
            yield torch.einsum(spelled, widened(x.grads[:, part]), widened(x.inputs[part])).flatten(2)
