"""A Predictor under `torch.compile` and `torch.export`. Importing this file loads the compiler.

Dynamo cannot read the tracing core, so it is handed one opaque call. The stage after it runs that call on
fake tensors and records each torch function that the rules make: the graph holds our ops and no Python.
"""

import contextlib
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqkernels._core import torch_internals
from uqkernels._core.trees import find
from uqkernels.engines.moments.engine import MomentsEngine
from uqkernels.engines.spread import Estimate
from uqkernels.moments import Moments
from uqkernels.ops.variances import RankOne
from uqkernels.prediction import Prediction
from uqkernels.tracing.call import Call
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.replica import copy_tree

if TYPE_CHECKING:
    from uqkernels.predictor import Predictor

# A graph can hold a number but not an object.
_PREDICTORS: weakref.WeakValueDictionary[int, "Predictor"] = weakref.WeakValueDictionary()


def predict(predictor: "Predictor", args: tuple, kwargs: dict[str, Any]) -> Prediction:
    if predictor.method != "moments":
        if torch.compiler.is_exporting():
            raise ValueError(f'only method="moments" can be exported, not "{predictor.method}"')
        return _eagerly(predictor, args, kwargs)
    if torch.compiler.is_dynamo_compiling():
        _place_variances(predictor)
    key = _register(predictor, id(predictor))
    # Dynamo compiles again when something that it has read changes.
    watched = id(predictor.calibration), [module.training for module in predictor.model.modules()]
    inputs = [x for x in torch_internals.leaves((args, kwargs), Moments) if isinstance(x, Moments)]
    firsts = [[y is x for y in inputs].index(True) for x in inputs]
    mean, var = _moments(key, watched, _tensors(predictor), args, kwargs, firsts)
    return predictor._prediction(Estimate(mean, var))


@torch.compiler.disable
def _eagerly(predictor: "Predictor", args: tuple, kwargs: dict[str, Any]) -> Prediction:
    return predictor._eagerly(args, kwargs)


@torch_internals.constant_when_compiled
def _register(predictor: "Predictor", key: int) -> int:
    _PREDICTORS[key] = predictor
    return key


@torch_internals.constant_when_compiled
def _place_variances(predictor: "Predictor") -> None:
    """Otherwise the graph would move them to the model's device on every call."""
    predictor._bind((), {})


def _tensors(predictor: "Predictor") -> list[Tensor]:
    """All that the graph reads on every call. So it follows the weights, and squares them each time."""
    tensors = [*predictor.model.parameters(), *predictor.model.buffers()]
    tensors += [
        x for module in predictor.model.modules() for x in vars(module).values() if isinstance(x, Tensor)
    ]
    for var in predictor._placed.values():
        tensors += [var.rows, var.columns] if isinstance(var, RankOne) else [var]
    return tensors


@torch.compiler.allow_in_graph
def _moments(
    key: int, watched: Any, tensors: list[Tensor], args: tuple, kwargs: dict[str, Any], firsts: list[int]
) -> tuple[Tensor, Tensor]:
    """`firsts` names, for each `Moments` among the arguments, the first that was the same random variable."""
    inputs = [x for x in torch_internals.leaves((args, kwargs), Moments) if isinstance(x, Moments)]
    inputs = [Moments(*x) for x in inputs]
    shared = (inputs[i] for i in firsts)
    args, kwargs = torch_internals.map_leaves(
        lambda x: next(shared) if isinstance(x, Moments) else x, (args, kwargs), Moments
    )
    predictor = _PREDICTORS[key]
    is_fake = any(map(torch_internals.is_fake, find(Tensor, (tensors, args, kwargs))))
    if is_fake and not Call(predictor.model, args, kwargs, None).wants_grad():
        tensors = [x.detach() if x.requires_grad else x for x in tensors]
    own = _holding(predictor, tensors)
    replaced = set(map(id, predictor.parameters())) - set(map(id, own.parameters()))
    with _Recording(replaced) if is_fake else contextlib.nullcontext():
        prediction = own._predict(own._bind(args, kwargs), "moments")
    return prediction.mean, prediction.var


class _Recording(TorchFunctionMode):
    """Stands between the rules and the compiler."""

    def __init__(self, replaced: set[int]) -> None:
        super().__init__()
        self._replaced = replaced

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Export would make a nested graph of each change, and cannot load all of those. Detached weights
        # have the same effect.
        if torch_internals.sets_grad_mode(func):
            with torch_internals.unobserved():
                return func(*args, **(kwargs or {}))
        # Only the copy's parameters have variances.
        if any(type(x) is nn.Parameter or id(x) in self._replaced for x in find(Tensor, (args, kwargs))):
            raise UnsupportedOpError(
                "the model reaches a parameter through a closure or a bound method, which cannot be "
                "compiled. Read it from its module."
            )
        return func(*args, **(kwargs or {}))


def _holding(predictor: "Predictor", tensors: list[Tensor]) -> "Predictor":
    """A copy with `tensors` in place of its own, which keeps nothing for later calls."""
    given = dict(zip(map(id, _tensors(predictor)), tensors, strict=True))

    def swap(x: Any) -> Any:
        if isinstance(x, RankOne):
            return RankOne(swap(x.rows), swap(x.columns), x.shape)
        return given.get(id(x), x)

    own: Any = copy_tree(list(predictor.modules()), swap)
    for module in own.model.modules():
        for table in vars(module), torch_internals.own_buffers(module):
            table.update({name: swap(x) for name, x in table.items() if isinstance(x, Tensor)})
    own._placed = {name: swap(var) for name, var in predictor._placed.items()}
    own._moments = MomentsEngine()
    return own
