"""The forms that K gradients take while they are still kept apart by example.

An example is an index into the first dimension of the *output*. Nothing is assumed about any other tensor:
which of its elements belong to which example is carried backwards from there.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels._core.memory import parts
from uqkernels._core.precision import widened
from uqkernels._core.sizes import numel, quotient, same_shape, surely
from uqkernels._core.torch_internals import concrete, is_fake
from uqkernels.backends.buffers import transposed

# Patches pass through up to so many buffers, which should all stay in cache.
_COPIES = 4
# Patches that take so many times the memory of the gradients cost more to copy than they save.
_FAR_SMALLER = 4


class Gradient(Protocol):
    def dense(self, some: slice) -> Tensor:
        """The gradients of each of `some` examples in full, [K, examples, *shape]."""


# Not frozen, as that would double the cost of making one. Nothing changes one.
@dataclass(eq=False)
class PerExampleGrad:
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
    def whole(cls, grad: Tensor, is_sparse: bool = False) -> "PerExampleGrad":
        """Gradients that belong to a single example."""
        return cls(grad, 1, numel(grad.shape[1:]), is_sparse)

    @property
    def shape(self) -> torch.Size:
        return self.grad.shape[1:]

    @property
    def count(self) -> int:
        return self.grad.shape[0]

    def dense(self, some: slice) -> Tensor:
        if self.examples == 1:
            return self.grad[:, None]
        numbers = torch.arange(self.examples, device=self.grad.device)
        return self.masked(numbers == numbers[some, None])

    def masked(self, is_kept: Tensor) -> Tensor:
        """[K, n, *shape]: for each row of `is_kept`, [n, examples], the gradients of those examples alone."""
        blocks = self.grad.reshape(self.count, 1, -1, self.examples, self.block)
        return blocks.where(is_kept[:, None, :, None], 0).reshape(self.count, is_kept.shape[0], *self.shape)

    def reshaped(self, shape: Sequence[int]) -> "PerExampleGrad":
        return self.with_grad(self.grad.reshape(self.grad.shape[0], *shape))

    def with_grad(self, grad: Tensor) -> "PerExampleGrad":
        """Other gradients of as many elements, which have the same owners."""
        return PerExampleGrad(grad, self.examples, self.block, self.is_sparse)

    def rows_per_block(self, leading: int) -> int | None:
        """How many rows in a run have one owner, where a row is an index into the `leading` dimensions.

        It is None if a row has several owners.
        """
        if self.examples == 1:  # Its rows need no division, which may fail on symbolic sizes.
            return numel(self.grad.shape[1 : 1 + leading])
        return quotient(self.block, numel(self.grad.shape[1 + leading :]))

    def with_rows(self, grad: Tensor, leading: int) -> "PerExampleGrad":
        """`grad`, whose rows along the `leading` dimensions have the same owners as the rows of this one."""
        rows = self.rows_per_block(leading)
        assert rows is not None
        return PerExampleGrad(grad, self.examples, rows * numel(grad.shape[1 + leading :]), self.is_sparse)

    def by_example(self, x: Tensor, dim: int, block: int) -> Tensor:
        """`x` with dimension `dim`, whose owner changes every `block` entries, as [examples, own entries]."""
        if surely(x.shape[dim] == self.examples * block):  # The examples come first, as they mostly do.
            return x.reshape(*x.shape[:dim], self.examples, block, *x.shape[dim + 1 :])
        return x.unflatten(dim, (-1, self.examples, block)).transpose(dim, dim + 1).flatten(dim + 1, dim + 2)

    def locate(self) -> tuple[int, int] | None:
        """The one dimension whose index decides the owner, and how many indices in a run have one owner."""
        for dim, size in enumerate(self.shape):
            run = self.rows_per_block(dim + 1)
            if run is not None and quotient(size, run * self.examples) is not None:
                return dim, run
        return None

    def summed_to(self, shape: Sequence[int]) -> "PerExampleGrad | Stacked | None":
        """The gradients of a tensor of this shape that was broadcast. No sum crosses examples."""
        count, own = self.count, self.shape
        if same_shape(shape, own):
            return self
        padded = (1,) * (len(own) - len(shape)) + tuple(shape)
        if same_shape(padded, own):
            return self.reshaped(shape)
        if self.examples == 1:
            return PerExampleGrad.whole(self.grad.sum_to_size(count, *padded)).reshaped(shape)
        if (place := self.locate()) is None:
            return None
        dim, run = place
        if padded[dim] > 1:
            block = run * numel(padded[dim + 1 :])
            return PerExampleGrad(self.grad.sum_to_size(count, *padded), self.examples, block).reshaped(shape)
        apart = self.by_example(self.grad, 1 + dim, run).movedim(1 + dim, 1)
        return Stacked(apart.sum_to_size(count, self.examples, *padded)).reshaped(shape)


@dataclass(frozen=True)
class Placed:
    """A `PerExampleGrad` of this `shape` that is zero but for `grad`, in the view that `take` makes.

    `window` is that view of a contiguous tensor without memory. A loop over time takes many slices of one
    tensor, whose gradients can then share one buffer.
    """

    grad: Tensor
    take: Callable[[Tensor], Tensor]
    window: Tensor
    shape: torch.Size
    examples: int
    block: int

    @staticmethod
    def together(slices: Sequence["Placed"]) -> PerExampleGrad:
        first = slices[0]
        grad = first.grad.new_zeros(first.grad.shape[0], *first.shape)
        for x in slices:
            if is_fake(grad):  # This is slower, but other runtimes have no strides.
                torch.vmap(x.take)(grad).add_(x.grad)
            else:
                grad.as_strided(
                    x.grad.shape, (grad.stride(0), *x.window.stride()), x.window.storage_offset()
                ).add_(x.grad)
        return PerExampleGrad(grad, first.examples, first.block, is_sparse=True)

    def dense(self, some: slice) -> Tensor:
        return self.together([self]).dense(some)


@dataclass(frozen=True)
class Stacked:
    """Gradients, [K, B, *shape], of a small tensor that all examples share, such as a bias."""

    grad: Tensor

    def dense(self, some: slice) -> Tensor:
        return self.grad[:, some]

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

    def dense(self, some: slice) -> Tensor:
        product = widened(self.grads[:, some]).mT @ widened(self.inputs[some])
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

    def dense(self, some: slice) -> Tensor:
        grads = widened(self.grads[:, some])
        tables = grads.new_zeros(*grads.shape[:2], self.rows, grads.shape[-1])
        return tables.scatter_add_(2, self.ids[None, some, :, None].expand_as(grads), grads)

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

        A CPU copies a patch in long runs if it has its `channels_last`, and the weight's order takes a second
        pass. A GPU takes one pass for either. With `any_strides`, the gradients are not transposed in memory.
        """
        dims, images = len(self.stride), self.images[examples]
        x = images.movedim(2, -1)
        if x.is_cpu:
            x = transposed(images.flatten(3)).unflatten(2, images.shape[3:])
        if any(self.padding):
            x = F.pad(x, [0, 0, *(n for n in reversed(self.padding) for _ in range(2))])
        for d, (size, stride, step) in enumerate(
            zip(self.shape[2:], self.stride, self.dilation, strict=True)
        ):
            x = x.unfold(2 + d, step * (size - 1) + 1, stride)[..., ::step]
        if channels_last or x.is_cpu:
            x = x.movedim(2 + dims, -1).contiguous().flatten(2 + dims, -2)
            x = x if channels_last else transposed(x)
        patches = x.contiguous().flatten(2 + dims).flatten(1, 1 + dims)
        grads = self.grads[:, examples].flatten(4)
        grads = (grads.mT if any_strides else transposed(grads)).flatten(2, 3)
        return Outer(grads, patches)

    def outers(self, **layout: bool) -> Iterator[Outer]:
        """The whole batch unfolded, a few examples at a time."""
        count, examples = self.grads.shape[:2]
        runs = parts(
            examples,
            _COPIES * self.tokens * (numel(self.shape[1:]) + count * self.shape[0]),
            self.grads.device,
        )
        return (self.unfolded(run, **layout) for run in runs)

    @property
    def is_pointwise(self) -> bool:
        """Whether it is a linear layer on the pixels of one image."""
        return numel(self.shape[2:]) == self.groups == self.images.shape[1] == 1 and not any(self.padding)

    def by_pixel(self) -> Outer:
        """Pointwise gradients with a token for each pixel, as views that keep the images' layout."""
        images = strided(self.images[:, 0], self.stride)
        return Outer(self.grads[:, :, 0].flatten(3).mT, images.flatten(2).mT)

    @property
    def tokens(self) -> int:
        """The patches of one example."""
        return numel(self.grads.shape[2:]) // self.shape[0]

    @property
    def are_worth_unfolding(self) -> bool:
        """False where the gradients in full are far smaller than the patches, and so faster to form."""
        return (
            self.groups == 1
            and concrete(self.tokens) < _FAR_SMALLER * concrete(self.grads.shape[0]) * self.shape[0]
        )

    def dense(self, some: slice) -> Tensor:
        """As the gradient of one convolution in which each image is a group."""
        if is_fake(self.grads):  # A graph's number of groups cannot follow the batch.
            outer = self.unfolded(some, any_strides=True)
            grads, patches = (
                widened(x).unflatten(-1, (self.groups, -1)) for x in (outer.grads, outer.inputs)
            )
            return torch.einsum("kbtgo,btgi->kbgoi", grads, patches).reshape(*grads.shape[:2], *self.shape)
        grads, images = widened(self.grads[:, some]), widened(self.images[some])
        (count, size, each), groups = grads.shape[:3], numel(images.shape[:2]) * self.groups
        grads = grads.unflatten(3, (self.groups, -1)).movedim(0, 3).reshape(1, -1, *grads.shape[4:])
        images = images.reshape(1, -1, *images.shape[3:])
        blank = images.new_empty(grads.shape[1], *self.shape[1:])
        geometry = self.stride, self.padding, self.dilation, False, [0] * len(self.stride), groups
        _, grad, _ = torch.ops.aten.convolution_backward(
            grads, images, blank, None, *geometry, [False, True, False]
        )
        grad = grad.reshape(size, each, self.groups, count, -1)
        return (grad.sum(1) if each > 1 else grad[:, 0]).movedim(2, 0).reshape(count, size, *self.shape)


@dataclass(frozen=True)
class OnDemand:
    """Gradients that are computed for a few examples at a time, as they do not fit any other form."""

    compute: Callable[[slice], Tensor]

    def dense(self, some: slice) -> Tensor:
        return self.compute(some)


def strided(images: Tensor, stride: Sequence[int]) -> Tensor:
    """A view of the pixels that a pointwise convolution reads."""
    steps: Any = ..., *(slice(None, None, step) for step in stride)
    return images[steps]


def total(gradients: Sequence[Gradient], some: slice = slice(None)) -> Tensor:
    """[K, some examples, *shape], summed over the uses of a tensor."""
    return sum((x.dense(some) for x in gradients[1:]), gradients[0].dense(some))


def unmerged(gradient: Gradient, count: int) -> Gradient:
    """From the `count` · n gradients of a single example, `count` gradients of each of n examples."""

    def split(grads: Tensor) -> Tensor:
        return grads[:, 0].unflatten(0, (count, -1))

    if not isinstance(gradient, (Outer, Lookup, Patches)):
        return Stacked(split(total([gradient])))
    grads = split(gradient.grads)
    shared = {name: x for name, x in vars(gradient).items() if isinstance(x, Tensor) and name != "grads"}
    repeated: Any = {name: x.expand(grads.shape[1], *x.shape[1:]) for name, x in shared.items()}
    return replace(gradient, grads=grads, **repeated)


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
            grads, inputs = joined([x.grads for x in outers], 2), joined([x.inputs for x in outers], 1)
            outer = Outer(grads, inputs, ways.pop(), outers[0].spans if len(outers) == 1 else None)
        if lookups:
            grads, ids = joined([x.grads for x in lookups], 2), joined([x.ids for x in lookups], 1)
            lookup = Lookup(grads, ids, lookups[0].rows)
    return outer, lookup


def stacked(gradients: Sequence[Gradient], examples: int) -> Iterator[Tensor]:
    """The gradients in full, [K, some examples, *shape]. All come at once if they are held already."""
    if len(stacks := [x.grad for x in gradients if isinstance(x, Stacked)]) == len(gradients):
        yield sum(stacks[1:], stacks[0])
    elif len(gradients) == 1 and isinstance(x := gradients[0], Patches):
        size = x.grads[:, 0].numel() + x.grads.shape[0] * x.grads.shape[2] * numel(x.shape)
        yield from map(x.dense, parts(examples, size, x.grads.device))
    else:
        yield from (total(gradients, some) for some in parts(examples, sys.maxsize))


def joined(tensors: list[Tensor], dim: int) -> Tensor:
    """`torch.cat`, without its copy of a lone tensor."""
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
        size = x.grads.shape[0] * x.grads.shape[-1] * x.inputs.shape[-1]
        for part in parts(x.inputs.shape[0], size, x.grads.device):
            spelled = "kbto,bti->kbio" if x.transposed else "kbto,bti->kboi"
            yield torch.einsum(spelled, widened(x.grads[:, part]), widened(x.inputs[part])).flatten(2)
