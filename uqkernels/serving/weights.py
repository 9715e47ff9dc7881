"""A model and a form as a function of their tensors, so that a graph can take those as inputs."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqkernels._core import torch_internals
from uqkernels._core.data import inputs_of_pair
from uqkernels._core.trees import find
from uqkernels.estimators.base import Request
from uqkernels.estimators.pipeline import Derived, Pipeline
from uqkernels.ops.rounded import Rounding
from uqkernels.posteriors.forms.base import Form
from uqkernels.prediction.estimate import Estimate
from uqkernels.structure.readout import NoOutputError, Reading
from uqkernels.tracing.aliases import Aliases, contains
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.quantized import is_quantized_layer
from uqkernels.tracing.replica import copy_tree


class Weights:
    """Where a model and a form keep their tensors. It holds while no module or attribute is added or removed.

    Attributes:
        tensors: the model's, and then the form's.
    """

    def __init__(self, model: nn.Module, form: Form) -> None:
        self.model, self.form = model, form
        parameters = Aliases(model.parameters())
        own: dict[int, tuple[str, Tensor]] = {}  # By its id, the name of each tensor and the tensor.
        # A graph's inputs share no memory, so a view of a weight is taken again from that weight.
        self._views: list[tuple[Tensor, Tensor]] = []
        for path, module in model.named_modules():
            for name, x in _tensors_of(module):
                behind = parameters.behind(x)
                if len(behind) == 1 and contains(behind[0], x) and x.dtype == behind[0].dtype:
                    self._views.append((x, behind[0]))
                else:
                    own.setdefault(id(x), (f"{path}.{name}", x))
        self._names = [name.replace(".", "_").strip("_") for name, _ in own.values()]
        self.tensors: list[Tensor] = [*(x for _, x in own.values()), *form.tensors()]

    def names(self) -> list[str]:
        """A distinct identifier for each of the `tensors`, which shows in an exported program."""
        names = self._names + ["posterior"] * (len(self.tensors) - len(self._names))
        return [f"{name}_{number}" for number, name in enumerate(names)]

    @contextmanager
    def replaced(self, tensors: list[Tensor]) -> Iterator[tuple[nn.Module, Form]]:
        """Copies of the model and the form that hold `tensors`. Meanwhile their own may not be used."""
        given = {}
        for own, x in zip(self.tensors, tensors, strict=True):
            is_parameter = isinstance(own, nn.Parameter)
            given[id(own)] = torch_internals.as_parameter(x) if is_parameter else x
        for view, weight in self._views:
            offset = view.storage_offset() - weight.storage_offset()
            given[id(view)] = given[id(weight)].as_strided(view.shape, view.stride(), offset)

        def swap(x: Tensor) -> Tensor:
            return given.get(id(x), x)

        model = copy_tree(list(self.model.modules()), swap)
        for module in model.modules():
            for table in vars(module), torch_internals.own_buffers(module):
                table.update({name: swap(x) for name, x in table.items() if isinstance(x, Tensor)})
        with _OwnParametersRefused(Aliases(self.model.parameters())):
            yield model, self.form.mapped(swap)


def predict(
    weights: Weights,
    pipeline: Pipeline,
    tensors: list[Tensor],
    args: tuple,
    kwargs: dict[str, Any],
    verdicts: list[Tensor] | None,
    needs_joint: bool = True,
    needs_distance: bool = True,
) -> tuple[Pipeline, Estimate, Reading]:
    """One call with `tensors` for the weights: the pipeline with its method, the estimate, its reading.

    The checks on rounding add to `verdicts`. If that is None, nothing is rounded.
    """
    with weights.replaced(tensors) as (model, form):
        # It keeps nothing for later calls.
        pipeline = replace(pipeline, derived=Derived((pipeline.place(model), form)))

        def estimated(args: tuple, kwargs: dict[str, Any]) -> tuple[Pipeline, Estimate, Reading]:
            request = pipeline.request(model, args, kwargs)
            request = pipeline.with_distance(request) if needs_distance else request
            return _estimate(pipeline, request, verdicts, needs_joint)

        try:
            return estimated(args, kwargs)
        except (TypeError, AttributeError) as error:
            # A pair is the model's own argument if the model can take it, and otherwise a batch.
            inputs = inputs_of_pair(model, args, kwargs)
            if isinstance(error, NoOutputError) or not inputs:
                raise
            return estimated(inputs, {})


def snapshot(model: nn.Module, pipeline: Pipeline) -> tuple[nn.Module, Pipeline]:
    """Copies that share no memory with the two. Tensors that share memory with each other still do."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        # On its own, `deepcopy` separates a parameter from its views, and refuses a tensor with a history.
        for _, x in _tensors_of(module):
            own = copy.deepcopy(x.detach(), copies)
            copies.setdefault(
                id(x), nn.Parameter(own, requires_grad=False) if isinstance(x, nn.Parameter) else own
            )
    return copy.deepcopy((model, pipeline), copies)


def check_traceable(model: nn.Module, pipeline: Pipeline) -> None:
    """Refuses what no call could make a graph of."""
    estimator = pipeline.estimator
    if not estimator.is_traceable:
        raise ValueError(
            f'method="{estimator.name}" cannot be one graph, as it seeds and runs the model many times'
        )
    for path, module in model.named_modules():
        if is_quantized_layer(module):
            raise UnsupportedOpError(f"{path or 'the model'} is quantized, which a graph cannot hold")


def _estimate(
    pipeline: Pipeline, request: Request, verdicts: list[Tensor] | None, needs_joint: bool
) -> tuple[Pipeline, Estimate, Reading]:
    estimator, call = pipeline.estimator, request.call
    if (estimator.is_chosen or estimator.name == "auto") and (call.inputs or not call.parameters):
        raise ValueError(
            'method="auto" tests in each call whether the noise of the inputs or of the model needs "mc", '
            'which a graph cannot do. Name a method, such as "adjoint" or "moments".'
        )
    rounding = None if verdicts is None else Rounding(call.all_parameters, verdicts=verdicts)
    pipeline, request = pipeline.for_call(replace(request, rounding=rounding, needs_joint=needs_joint))
    if request.call.wants_grad() and not pipeline.estimator.has_gradients(request.form):
        raise ValueError(f'a graph of method="{pipeline.estimator.name}" has no gradient. Detach the input.')
    return pipeline, pipeline.estimate(request), request.call.reading


def _tensors_of(module: nn.Module) -> list[tuple[str, Tensor]]:
    tables = torch_internals.own_parameters(module), torch_internals.own_buffers(module), vars(module)
    return [(name, x) for table in tables for name, x in table.items() if isinstance(x, Tensor)]


class _OwnParametersRefused(TorchFunctionMode):
    """A parameter that did not come from the copy would be a constant of the graph, with no variance."""

    def __init__(self, parameters: Aliases) -> None:
        super().__init__()
        self._parameters = parameters

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in find(Tensor, (args, kwargs)):
            if not torch_internals.is_fake(x) and (type(x) is nn.Parameter or self._parameters.behind(x)):
                raise UnsupportedOpError(
                    "the model reaches a parameter through a closure or a bound method, which a graph "
                    "cannot follow. Read it from its module."
                )
        return func(*args, **(kwargs or {}))
