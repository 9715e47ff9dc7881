"""One recorded torch call, and how to run it again on other tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.trees import find, replace
from uqkernels.structure.constants import real_arguments, stand_in
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.rules.shapes import COPIES, VIEWS, Move
from uqkernels.tracing.rules.tables import CASTS

# These only move, copy or cast the elements of their first argument.
KEEP_VALUES = VIEWS | COPIES | CASTS


def overwritten(x: Tensor) -> Tensor:
    """The function of a step that stands for `x` after a write through another view of its memory."""
    return x


@dataclass(eq=False, slots=True)
class Step:
    """How one tensor was made. A step without `parents` is a layer's result, or else has no `func`.

    Attributes:
        shape: plain numbers, also where the tensor's sizes are symbolic.
        order: it rises from one step to the next.
        arguments: those of `func`, with a Step for each recorded tensor. The other tensors are constants.
        item: which of the tensors that `func` returns it is.
        error: an engine's refusal of this step or of one before it.
        value: the tensor itself, if it is given and not computed: an input, or a constant that is written to.
        is_mask: whether it is a boolean tensor that was computed, such as `x > 0`.
    """

    shape: tuple[int, ...]
    order: int
    func: Callable | None = None
    arguments: tuple[tuple, dict[str, Any]] = ((), {})
    parents: list["Step"] = field(default_factory=list)
    item: int = 0
    error: UnsupportedOpError | None = None
    value: Tensor | None = None
    is_mask: bool = False

    @property
    def is_move(self) -> bool:
        return self.func in KEEP_VALUES

    @property
    def name(self) -> str:
        return getattr(self.func, "__name__", "")

    @property
    def operation(self) -> Callable | None:
        """As `paths.follow` takes it. A view of the bits as another dtype is no move."""
        if self.func is None or self.func in CASTS or not self.is_move or find(torch.dtype, self.arguments):
            return self.func
        return Move(self.func, self.applied, ([], {}))

    def applied(self, x: Tensor) -> Tensor:
        """This step's function of `x`, which takes the place of its one parent."""
        if self.func in CASTS and len(find(Step, self.arguments)) > 1:
            return x  # The dtype was that of another recorded tensor, which is gone.
        return self._run(*replace(Step, lambda _: x, self.arguments))

    def on_probes(self, probes: dict["Step", Tensor]) -> Tensor:
        """This step in float32 on the CPU, with `probes` for its parents. An in-place step writes to them."""
        if self.func in CASTS:
            return probes[self.parents[0]].clone()
        arguments = real_arguments(self.arguments, stand_in)
        args, kwargs = replace(Step, lambda x: probes.get(x, torch.empty(()).expand(x.shape)), arguments)
        return stand_in(self._run(args, kwargs))

    def forget_operands(self) -> None:
        """Frees a layer's weights, which become None, and the steps before it."""
        args = replace(Tensor, lambda _: None, self.arguments[0])
        self.arguments = replace(Step, lambda x: Step(x.shape, x.order), args), {}

    def _run(self, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        assert self.func is not None
        # Another tensor need not have the strides that a view asks for.
        func = Tensor.reshape if self.func is Tensor.view else self.func
        result = func(*args, **kwargs)
        return args[0] if result is None else find(Tensor, [result])[self.item]
