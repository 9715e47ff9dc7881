"""One call of a model: its arguments, which of them are uncertain, and the tensor to describe."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core import torch_internals
from uqkernels._core.arguments import contents, with_contents
from uqkernels._core.locks import cached_property
from uqkernels._core.precision import variance_dtype
from uqkernels.hf.caches import Caches, GivenCaches, is_cache
from uqkernels.moments import Moments
from uqkernels.ops.moments.operands import check_moments
from uqkernels.prediction.likelihoods import with_classes_last
from uqkernels.structure.features import FeatureTap
from uqkernels.structure.readout import Output, Reading, Readout, outline
from uqkernels.tracing.names import find_parameters
from uqkernels.tracing.quantized import may_vary, refuse_quantized
from uqkernels.tracing.tree import ModelTree, tree_of


class Call:
    """`output(model(*args, **kwargs))`, where any argument may be or hold `Moments`.

    One `Moments` object is one random variable, however often it is passed. With a bare `output` function,
    a pass returns that function's result. With a `Readout` that has a likelihood, it returns logits with the
    classes last, and `targets` help to find the classes.

    Attributes:
        tree: what is known of the model's modules. It lends each pass its replica.
        parameters: the uncertain parameters, by name.
        inputs: the uncertain inputs, by the id of the `Moments` that was passed.
        caches: gives each pass its key-value caches.
        tap: takes the last layer's features from the first pass, if they are wanted.
    """

    tap: FeatureTap | None = None

    def __init__(
        self,
        model: nn.Module | ModelTree,
        args: Any,
        kwargs: Mapping[str, Any] | None,
        output: Output | Readout,
        parameters: Mapping[str, Tensor] | None = None,
        targets: Tensor | None = None,
    ) -> None:
        self.readout = output if isinstance(output, Readout) else Readout(output)
        check_model(model.model if isinstance(model, ModelTree) else model, self.readout.output)
        self.tree = tree_of(model)
        self._targets = targets
        self._readings = [Reading()]  # A list, so that `with_model` shares it.
        self._arguments = (args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {})
        leaves = torch_internals.leaves(self._arguments, Moments)
        self._given_caches = [x for x in leaves if is_cache(x)]
        args, kwargs = self._arguments
        self._is_flat = all(isinstance(x, (Tensor, Moments)) for x in (*args, *kwargs.values()))
        self._leaves = leaves if self._is_flat else contents([x for x in leaves if not is_cache(x)])
        # The readout keeps what it finds under this key. A model's last steps may differ for other modules,
        # for a flag among the arguments, or for inputs of another rank.
        switches = [x.dim() if isinstance(x, Tensor) else x is True for x in self._leaves]
        self._key: tuple = self.tree.derived(outline), *kwargs, *switches

        self.parameters = dict(parameters or {})
        self.inputs: dict[int, Moments] = {}
        self._means: dict[int, Tensor] = {}
        for x in self._leaves:
            if isinstance(x, Moments) and id(x) not in self._means:
                mean, var = check_moments("input", x)
                self._means[id(x)] = mean
                if var is not None:
                    var = var.to(variance_dtype(mean))
                    self.inputs[id(x)] = Moments(mean, var.masked_fill(var < 0, torch.nan))
        self.caches = (
            GivenCaches(self._given_caches, bool(self.parameters)) if self._given_caches else Caches()
        )

    @property
    def model(self) -> nn.Module:
        return self.tree.model

    @property
    def all_parameters(self) -> list[Tensor]:
        return self.tree.parameters

    @cached_property
    def streams(self) -> dict[int, int]:
        """The random stream of each parameter and input, by its id. It does not depend on the posterior."""
        return {key: n for n, key in enumerate([*map(id, self.all_parameters), *self.inputs])}

    def with_model(self, replica: nn.Module) -> "Call":
        """The same call of another module, such as an ensemble's member."""
        call = copy.copy(self)
        call.tree = self.tree.of(replica)
        if type(self.model) is nn.ModuleList:  # Each member of an ensemble has its own ending.
            call._key = *self._key, *(member is replica for member in self.model)
        return call

    def with_aliases(self) -> "Call":
        """This call, with a view of each argument that requires gradients in its place."""
        aliases: dict[int, Any] = {id(x): x.view_as(x) for x in self.differentiated()}
        moments = [x for x in self._leaves if isinstance(x, Moments)]
        aliases |= {id(x): Moments(*(aliases.get(id(part), part) for part in x)) for x in moments}
        args, kwargs = with_contents(self._arguments, aliases)
        return Call(self.model, args, kwargs, self.readout, self.parameters)

    def differentiated(self) -> list[Tensor]:
        """The arguments in which the caller may take a gradient."""
        tensors = (x for leaf in self._leaves for x in (leaf if isinstance(leaf, Moments) else [leaf]))
        found = {id(x): x for x in tensors if isinstance(x, Tensor) and x.requires_grad}
        return list(found.values()) if torch.is_grad_enabled() else []

    def wants_grad(self) -> bool:
        return bool(self.differentiated())

    def run(self, replica: nn.Module, inputs: Mapping[int, Tensor], *, repeats: bool = False) -> Tensor:
        """The output of `replica`, with `inputs` in place of the arguments that have their ids.

        A call that `repeats` gets copies of its other arguments, so no pass sees what another wrote to them.
        """
        given = {**self._means, **inputs}
        args, kwargs = self._arguments
        if repeats:
            tensors = {id(x): x for x in self._leaves if isinstance(x, Tensor)} | self._means
            copies = {key: x.clone() for key, x in tensors.items() if key not in inputs}
            # A copied generator would give every pass the same noise.
            generators = (x for x in self._leaves if isinstance(x, torch.Generator))
            own = *self.tree.modules, *self.all_parameters
            shared = {id(x): x for x in (*own, *generators, *self._given_caches)}
            args, kwargs = copy.deepcopy(self._arguments, given | copies | shared)
        elif given or not self._is_flat:
            # Containers are copied, as a model may store its activations in a dict or an object that it gets.
            args, kwargs = with_contents(self._arguments, given | {id(x): x for x in self._given_caches})

        def read() -> tuple[Tensor, Reading]:
            return self.readout.read(
                lambda: self.caches.run(replica, args, kwargs), (args, kwargs), self._key, self._targets
            )

        output, self._readings[0] = self.tap.watch(read) if self.tap and self.tap.is_waiting else read()
        return output

    @property
    def reading(self) -> Reading:
        """How the last pass's output was read."""
        return self._readings[0]

    def targets(self, targets: Tensor) -> Tensor:
        """After a pass, targets as a loader gives them, laid out like the output that `run` returns."""
        if self.reading.objection:
            raise ValueError(self.reading.objection)
        return with_classes_last(targets, self.reading.shape, self.reading.class_dim)


def check_model(model: Any, output: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, got {type(model).__name__}")
    if output is not None and not callable(output):
        raise TypeError(f"output must be callable or None, got {type(output).__name__}")


def named_parameters(model: nn.Module, names: Any, argument: str) -> dict[str, Tensor]:
    """The floating-point parameters with these names, each named once. Errors blame `argument`."""
    names = list(names)
    parameters = find_parameters(model, names)
    seen: dict[int, str] = {}
    for name in names:
        if name not in parameters or not may_vary(parameters[name]):
            refuse_quantized(model, name)
        if name not in parameters:
            raise ValueError(f"{argument} names {name!r}, which is not a parameter of the model")
        if not parameters[name].is_floating_point():
            raise TypeError(f"{name!r} is {parameters[name].dtype}, so it cannot be uncertain")
        first = seen.setdefault(id(parameters[name]), name)
        if first != name:
            raise ValueError(f"{first!r} and {name!r} are one tied parameter: name only one of them")
    return {name: parameters[name] for name in seen.values()}
