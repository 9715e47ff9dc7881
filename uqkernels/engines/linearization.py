"""What the tangents and adjoint engines share: both differentiate functions that they have no rule for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from uqkernels._core.trees import find, replace
from uqkernels.tracing.errors import Refusal
from uqkernels.tracing.rules.composites import CORRELATED
from uqkernels.tracing.rules.ragged import RAGGED
from uqkernels.tracing.rules.tables import getters, spellings
from uqkernels.tracing.trace import Trace, Value

# These reach the memory of their operand, where its derivatives are not.
_READS_MEMORY = frozenset(spellings("as_strided as_strided_scatter as_subclass numpy __array__ __dlpack__"))
_PARTS = frozenset(getters("real imag H mH"))

# To first order these change nothing. That includes `detach`: noise in a weight passes through it.
IDENTITIES = frozenset(spellings("contiguous clone detach"))


@contextmanager
def differentiating(has_graph: bool = False) -> Iterator[None]:
    """Sets the grad mode, and leaves inference mode, in which a rule could build no graph of its own."""
    with torch.inference_mode(False), torch.set_grad_enabled(has_graph):
        yield


class LinearizedTrace(Trace):
    """Its rules run in one grad mode, whichever the model sets for itself."""

    rewrites = RAGGED | CORRELATED
    is_first_order = True
    # Whether the rules' own results are differentiable in the call's inputs.
    has_graph = False

    def dispatch(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled() == self.has_graph and not torch.is_inference_mode_enabled():
            return super().dispatch(func, args, kwargs)
        with differentiating(self.has_graph):
            return super().dispatch(func, args, kwargs)


class Bound:
    """A torch call, as a function of its uncertain operands alone.

    Attributes:
        has_graph: whether it was made with gradients on. Then its tensors stay in the graph that they are in.
    """

    def __init__(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> None:
        name = getattr(func, "__name__", "")
        writes = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if writes or name in ("__ipow__", "__imod__", "__ifloordiv__", "__set__"):
            raise Refusal("there is no rule for it in place. Write the step out of place.")
        if (name == "__get__" and func not in _PARTS) or func in _READS_MEMORY:
            raise Refusal("it reads the memory of an uncertain value.")
        if kwargs.get("max_norm") is not None:
            raise Refusal("max_norm rewrites the weight during the forward pass.")
        self.operands: list[Any] = find(Value, (args, kwargs))
        self.has_graph = torch.is_grad_enabled()
        self._func, self._arguments = func, replace(Tensor, self.alias, (args, kwargs))

    def __call__(self, *tensors: Tensor) -> Any:
        remaining = iter(tensors)
        args, kwargs = replace(Value, lambda _: next(remaining), self._arguments)
        try:
            return self._func(*args, **kwargs)
        except TypeError as error:
            raise Refusal(f"it takes no uncertain value there: {error}") from error
        except RuntimeError as error:
            if "is not differentiable with respect to" not in str(error):
                raise
            raise Refusal(f"it takes no uncertain value there: {error}") from error

    def leaves(self) -> list[Tensor]:
        """The operands' means. As they require gradients, torch will not read one as a plain number."""
        return [self.alias(x.mean).requires_grad_() for x in self.operands]

    def alias(self, x: Tensor) -> Tensor:
        """A new tensor on the memory of `x`, which is in its graph only if this call has one."""
        return x.view_as(x) if self.has_graph and x.requires_grad else ordinary(x)


def ordinary(tensor: Tensor) -> Tensor:
    """`tensor`, outside any graph and fit to enter one, which a tensor made in inference mode is not."""
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def continuous_results(result: Any) -> list[Tensor]:
    """The real and complex tensors of a result. Masks and indices are constant to first order."""
    results = result if isinstance(result, (tuple, list)) else [result]
    if not all(isinstance(x, Tensor) for x in results):
        raise Refusal("an uncertain value cannot be read as a Python value.")
    if any(x.is_nested or x.layout != torch.strided for x in results):
        raise Refusal("an uncertain value must stay dense.")
    return [x for x in results if _is_continuous(x)]


def with_values(result: Any, values: list[Any]) -> Any:
    """`result`, with `values` in place of its continuous tensors."""
    remaining = iter(values)
    return replace(Tensor, lambda x: next(remaining) if _is_continuous(x) else x, result)


def _is_continuous(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()
