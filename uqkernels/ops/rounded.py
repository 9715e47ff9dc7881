"""When a product takes rounded operands: bytes on a CPU, and bfloat16 on a GPU's tensor cores.

A product is rounded if its engine was given a `Rounding`, and if that is faster than torch's own product. It
keeps the error that docs/reference/precision.md states, whatever its operands are.

Callers round none of these:

- In a backward pass, a token that holds half of its example's squared gradient. Its errors have no other
  tokens to average over.
- An LSTM's backward pass, whose errors would add up over the steps.
- Tangents with fewer than 32 draws, outside `generate`. An sd from few draws can be far below its
  expectation, and rounding then moves it by a large share.
- The variances of convolutions, and Gram matrices, which have no checked kernel.
- A grouped convolution, or one with a window and few output channels. Copying its windows out would cost more
  than it saves.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels._core import torch_internals
from uqkernels._core.locks import cached_property
from uqkernels._core.sizes import numel, surely
from uqkernels.backends import bfloat16
from uqkernels.backends.interface.adjoint import Epilogue, RoundedProducts
from uqkernels.backends.selection import active_backend, kernels
from uqkernels.ops.cache import weight_cache
from uqkernels.ops.fused import is_observed, is_trusted, needs_grad

# Below any of these, rounding the operands costs more than it saves.
FEWEST_ROWS = 256  # With a weight that is packed anew.
FEWEST_ROWS_IF_CACHED = 16
FEWEST_TOKENS = 16  # Or pixels, in one example.
LEAST_REUSE = 56  # The multiplications for each element that a row reads or writes.
LEAST_WORK = 1 << 23  # All multiplications.

_NO_EPILOGUE = Epilogue()


@dataclass
class Rounding:
    """Lets the products of one call round their operands. Engines take None for full precision.

    Attributes:
        parameters: the model's. They outlive the call, so their packed copies are worth caching.
        of_weights: if false, only the products with noise are rounded, and no row's rounding depends on its
            neighbours. `generate` needs that, as a cache changes which rows share a product.
        verdicts: in a graph, a boolean for each check that cannot redo its own work. If any is true, the
            caller must take the result of a call without rounding.
    """

    parameters: Sequence[Tensor]
    of_weights: bool = True
    verdicts: list[Tensor] = field(default_factory=list)

    def is_parameter(self, x: Tensor) -> bool:
        """Or a view of one."""
        return torch_internals.storage_id(x) in self._storages

    @cached_property
    def _storages(self) -> set[int | None]:
        return set(map(torch_internals.storage_id, self.parameters))


class DerivedMatrix(NamedTuple):
    """A matrix that `make` forms from the `sources`, such as W² + S. The cache knows it by its `name`."""

    name: Hashable
    sources: Sequence[Tensor]
    make: Callable[[], Tensor]
    is_variance: bool = False

    def packed(self, backend: RoundedProducts, is_cached: bool) -> Any:
        def pack() -> Any:
            return backend.packed(self.make(), self.is_variance)

        if not is_cached:
            return pack()
        return weight_cache.of_weights(self.sources, (self.name, backend.format_name()), pack)

    def packed_for(
        self, backend: RoundedProducts, rows: int, shape: Sequence[int], is_parameter: bool
    ) -> Any:
        """`packed`, or None unless that pays in a product with so many rows."""
        is_cached = is_parameter and weight_cache.may_hold(self.sources)
        if not may_pay(rows, shape, FEWEST_ROWS_IF_CACHED if is_cached else FEWEST_ROWS):
            return None
        return self.packed(backend, is_cached)


def is_wide(shape: Sequence[int], reuse: int | None = None) -> bool:
    """Whether a product with a matrix of this shape could be worth rounding, given enough rows."""
    return not surely(numel(shape) < (LEAST_REUSE if reuse is None else reuse) * sum(shape))


def may_pay(rows: int, shape: Sequence[int], fewest_rows: int, reuse: int | None = None) -> bool:
    """Whether rounding saves time. In a graph, whether it does for any value of the symbolic sizes."""
    return (
        is_wide(shape, reuse)
        and not surely(rows < fewest_rows)
        and not surely(rows * numel(shape) < LEAST_WORK)
    )


def may_round(x: Tensor, matrix: Tensor, *others: Tensor) -> bool:
    """Whether x·matrix could be rounded when it runs. Otherwise a graph should hold torch's own product."""
    is_large = may_pay(numel(x.shape[:-1]), matrix.shape, FEWEST_ROWS_IF_CACHED)
    return is_large and has_kernels(x, matrix, *others)


def has_kernels(*tensors: Tensor) -> bool:
    """Whether this machine may have rounded products for such operands. They have no derivatives."""
    if needs_grad(tensors) or torch_internals.transform_active():
        return False
    backends = set(map(active_backend, tensors))
    if not tensors[0].is_cpu:
        return "reference" not in backends and tensors[0].dtype == torch.float32
    int8: Any = kernels("int8") if backends == {"cpu"} else None
    return int8 is not None and int8.kernels() is not None


def backend_for(*tensors: Tensor) -> Any:
    """The module that rounds these operands now, or None. Only an op may call it, as no graph sees it."""
    if is_observed(tensors) or not has_kernels(*tensors):
        return None
    if all(map(bfloat16.serves, tensors)):
        backend = bfloat16
    elif tensors[0].is_cpu:
        backend = kernels("int8")  # type: ignore[assignment]
    else:
        return None
    return backend if is_trusted("rounded", tensors[0]) else None


def int8_for(*tensors: Tensor) -> Any:
    """As `backend_for`, for the kernels that only a CPU has."""
    backend = backend_for(*tensors)
    return None if backend is bfloat16 else backend


def try_product(
    x: Tensor,
    matrix: Tensor,
    is_parameter: bool,
    epilogue: Epilogue = _NO_EPILOGUE,
    derived: DerivedMatrix | None = None,
) -> Tensor | None:
    """x·matrix, from [..., K] and [K, N], through the `epilogue`. It is None unless rounding pays.

    Args:
        derived: stands in for `matrix`, whose shape it has.
    """
    derived = derived or DerivedMatrix("weight", [matrix], lambda: matrix)
    backend = backend_for(x, *derived.sources)
    weight = backend and derived.packed_for(backend, numel(x.shape[:-1]), matrix.shape, is_parameter)
    if weight is None:
        return None
    return backend.product(x, weight, derived.make, epilogue, compares_rows=True)


def as_operand(matrix: Tensor, x: Tensor) -> Tensor:
    """The matrix of x·matrix, for an op that may round. A CPU's kernels read it in its own dtype."""
    return matrix if matrix.is_cpu and torch.float64 not in (x.dtype, matrix.dtype) else matrix.to(x.dtype)
