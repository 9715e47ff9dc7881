"""Ordinary passes with sampled parameters, sampled inputs and the model's own noise."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqkernels._core.locks import ForkSafeLock
from uqkernels._core.trees import find, replace
from uqkernels.engines.linearization import differentiating, ordinary
from uqkernels.engines.tangents.dual import LazyDual
from uqkernels.estimators.base import Estimator, Request
from uqkernels.estimators.sample_moments import sample_moments
from uqkernels.estimators.tangents import perturbations
from uqkernels.nn.variational import Variational
from uqkernels.prediction.estimate import Estimate
from uqkernels.tracing.aliases import Aliases
from uqkernels.tracing.call import Call
from uqkernels.tracing.derivatives import BACKWARD
from uqkernels.tracing.replica import replicate

# Dropout draws from torch's global generators, so seeded passes must take turns.
_GENERATORS = ForkSafeLock()


DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


@dataclass(frozen=True)
class MonteCarlo(Estimator):
    """The sample mean and the unbiased variance. One sampled copy of the parameters exists at a time."""

    name = "mc"

    def __post_init__(self) -> None:
        if self.count < 2:
            raise ValueError('num_samples must be at least 2 for method="mc", which also estimates the mean')

    @differentiating()
    def estimate(self, request: Request) -> Estimate:
        call = request.call.with_model(self.sampled_model(request.call.model))
        form = request.form if self.num_samples is None else request.form.unlimited()
        # A head that is tied to an embedding is uncertain as the head alone.
        run = _Passes(call, F.linear if form.subspace.is_tied else None)

        def passes() -> Iterator[Tensor]:
            for parameters, inputs, count in perturbations(form, call, self.seed, self.count):
                for n in range(count):
                    sampled = {key: _sample(x, n) for key, x in inputs.items()}
                    yield run([(x.mean, _sample(x, n)) for x in parameters.values()], sampled)

        def seeded() -> Generator[Tensor, None, None]:
            # At each step of generation, a sample has the same weights but dropout draws anew.
            with _seeded(call.model, self.seed + call.caches.step):
                yield from passes()

        with ExitStack() as stack:
            return sample_moments(lambda: stack.enter_context(closing(seeded())), self.count, request)


def draws_noise(model: nn.Module) -> bool:
    """Whether it has sampling layers or active dropout."""
    return any(
        x.mode == "sample"
        if isinstance(x, Variational)
        else x.training and isinstance(x, DROPOUTS) and x.p > 0
        for x in model.modules()
    )


@contextmanager
def ordinary_pass(call: Call) -> Iterator[Callable[[], Tensor]]:
    """Gives a function that runs the call at the means, and changes no model, argument or generator."""
    with _seeded(call.model, 0), differentiating():
        yield lambda: _Passes(call, None)([], {})


def _sample(x: LazyDual, number: int) -> Tensor:
    return (x.draw(number, 1)[0].to(x.mean.device) + x.mean).to(x.mean.dtype)


class _NeedsGraph(Exception):
    """The model takes a derivative of its own."""


class _Passes(TorchFunctionMode):
    """Runs a call with samples in place of parameters and of their views, also where a closure reaches those.

    That holds in every function, or `only` in one. Autograd stays off until the model turns out to need it.
    """

    def __init__(self, call: Call, only: Callable | None) -> None:
        super().__init__()
        self._call, self._only, self._has_graph = call, only, False

    def __call__(self, parameters: list[tuple[Tensor, Tensor]], inputs: Mapping[int, Tensor]) -> Tensor:
        if not self._has_graph:
            try:
                return self._run(parameters, inputs)
            except _NeedsGraph:
                self._has_graph = True
        with torch.enable_grad():
            # Leaves of this pass alone, so that a backward pass leaves the model's gradients as they are.
            own = {id(x): x for x in self._call.all_parameters} | {id(x): y for x, y in parameters}
            leaves = [
                (x, ordinary(own[id(x)]).requires_grad_(x.requires_grad)) for x in self._call.all_parameters
            ]
            return self._run(leaves, inputs).detach()

    def _run(self, parameters: list[tuple[Tensor, Tensor]], inputs: Mapping[int, Tensor]) -> Tensor:
        self._samples, self._aliases = {id(x): y for x, y in parameters}, Aliases(x for x, _ in parameters)
        try:
            replica = replicate(self._call.model, (lambda x: x) if self._only else self._swap, may_draw=True)
            with self:
                output = self._call.run(replica, inputs, repeats=True)
            return self._swap(output)
        finally:
            self._samples = {}

    def _swap(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._samples:
            return self._samples[id(tensor)]
        return self._aliases.rebuilt(tensor, lambda weight: self._samples[id(weight)])

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in BACKWARD and not self._has_graph:
            raise _NeedsGraph
        if self._samples and self._only in (None, func):
            for x in find(Tensor, (*args, *kwargs.values()) if kwargs else args):
                if id(x) in self._samples or self._aliases.behind(x):
                    args, kwargs = replace(Tensor, self._swap, (args, kwargs))
                    break
        return func(*args, **(kwargs or {}))


@contextmanager
def _seeded(model: nn.Module, seed: int) -> Iterator[None]:
    devices = list({x.device for x in (*model.parameters(), *model.buffers())} - {torch.device("cpu")})
    seed %= 2**63
    kind = devices[0].type if devices else "cpu"
    with (
        _GENERATORS,
        _GENERATORS.undoing(partial(torch.set_rng_state, torch.get_rng_state())),
        torch.random.fork_rng(devices, device_type=kind),
    ):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
