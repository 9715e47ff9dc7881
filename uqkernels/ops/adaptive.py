"""Ops that choose their work from the sizes and the values of their operands.

Whether rounding pays depends on the batch, and which rows can be skipped depends on the values. A graph must
serve any batch and can read no value, so it holds such a function as one op, which decides when it runs.
"""

from collections.abc import Callable, Sequence
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels.backends.buffers import laid_out
from uqkernels.backends.selection import active_backend, requested, use_backend
from uqkernels.ops.fused import A, Outputs, define, fields_of, is_observed, needs_grad

# For each such op, a function of the same arguments that skips the dispatcher, and keeps its own layouts.
WITHOUT_DISPATCH: dict[Any, Callable[..., Outputs]] = {}


class AdaptiveOp(Generic[A]):
    """Calls `function`, or records it as the op `torch.ops.uqkernels.<name>` while a graph is traced.

    Args:
        function: takes a kernel where one can run. Otherwise it is plain, differentiable PyTorch, which is
            the op's reference, and which a graph holds in place of the op on the "reference" backend.
        blanks: gives empty tensors with the shapes, dtypes and strides of the op's outputs.
    """

    def __init__(
        self,
        name: str,
        operands: type[A],
        outputs: int,
        function: Callable[[A], Outputs],
        blanks: Callable[[A], Outputs],
    ) -> None:
        self._operands = operands
        self._function = function
        self._blanks = blanks
        routes = {"CompositeExplicitAutograd": self._below_autograd, "Autograd": self._at_autograd}
        routes["FuncTorchBatched"] = self._run
        self._library_op = define(name, fields_of(operands), ["Tensor"] * outputs, routes, self._fake)
        WITHOUT_DISPATCH[self._library_op] = self._run

    def __call__(self, a: A) -> Outputs:
        tensors = _tensors(a)
        if (
            is_observed(tensors)
            and active_backend(tensors[0]) != "reference"
            and not _is_differentiated(tensors)
        ):
            return self._library_op(requested(), *a)
        return self._function(a)

    def _run(self, backend: str, *arguments: Any) -> Outputs:
        if backend == "auto":
            return self._function(self._operands(*arguments))
        with use_backend(backend):
            return self._function(self._operands(*arguments))

    def _at_autograd(self, backend: str, *arguments: Any) -> Outputs:
        if _is_differentiated(_tensors(arguments)):
            return self._run(backend, *arguments)
        with torch_internals.below_autograd():
            return self._library_op(backend, *arguments)

    def _below_autograd(self, backend: str, *arguments: Any) -> Outputs:
        # A compiled program relies on the layout of the blanks, whichever route the function has taken.
        pairs = zip(self._run(backend, *arguments), self._fake(backend, *arguments), strict=True)
        return tuple(laid_out(result.to(blank.dtype), blank) for result, blank in pairs)

    def _fake(self, backend: str, *arguments: Any) -> Outputs:
        return self._blanks(self._operands(*arguments))


def _tensors(arguments: tuple) -> list[Tensor]:
    tensors = []
    for x in arguments:
        if isinstance(x, Tensor):
            tensors.append(x)
        elif isinstance(x, list):
            tensors += _tensors(tuple(x))
    return tensors


def _is_differentiated(tensors: list[Tensor]) -> bool:
    """Whether torch takes a derivative through the call, or maps it over a batch."""
    return needs_grad(tensors) or torch_internals.transform_active()


class _Copy(NamedTuple):
    x: Tensor


def _dense_copy(a: _Copy) -> tuple[Tensor]:
    return (a.x.clone(memory_format=torch.contiguous_format),)


_COPY = AdaptiveOp("dense_copy", _Copy, 1, _dense_copy, lambda a: (a.x.new_empty(a.x.shape),))


def dense_copies(tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Each in memory of its own. Inductor would drop a plain `clone`, and leave a view at another offset."""
    return tuple(_COPY(_Copy(x))[0] for x in tensors)
