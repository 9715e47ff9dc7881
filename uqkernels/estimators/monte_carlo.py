"""Ordinary passes with sampled parameters, sampled inputs and the model's own noise."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqkernels._core.trees import find, replace
from uqkernels.engines.tangents.dual import LazyDual
from uqkernels.estimators.base import Estimator, Request
from uqkernels.estimators.sample_moments import sample_moments
from uqkernels.estimators.tangents import perturbations
from uqkernels.nn.variational import Variational
from uqkernels.prediction.estimate import Estimate
from uqkernels.tracing.call import Call
from uqkernels.tracing.replica import replicate

# Dropout draws from torch's global generators, so seeded passes must take turns.
_GENERATORS = threading.RLock()


DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


@dataclass(frozen=True)
class MonteCarlo(Estimator):
    """The sample mean and the unbiased variance. One sampled copy of the parameters exists at a time."""

    name = "mc"

    def __post_init__(self) -> None:
        if self.count < 2:
            raise ValueError('num_samples must be at least 2 for method="mc", which also estimates the mean')

    @torch.no_grad()
    def estimate(self, request: Request) -> Estimate:
        call = request.call.with_model(self.sampled_model(request.call.model))
        form = request.form if self.num_samples is None else request.form.unlimited()
        # A head that is tied to an embedding is uncertain as the head alone.
        only = F.linear if form.subspace.is_tied else None

        def passes() -> Iterator[Tensor]:
            for parameters, inputs, count in perturbations(form, call, self.seed, self.count):
                for n in range(count):
                    mode = _Substitute({id(x.mean): _sample(x, n) for x in parameters.values()}, only)
                    replica = replicate(call.model, (lambda x: x) if only else mode.swap, may_draw=True)
                    sampled = {key: _sample(x, n) for key, x in inputs.items()}
                    with mode:
                        output = mode.swap(call.run(replica, sampled, repeats=True))
                    del mode, replica
                    yield output

        # At each step of generation, a sample has the same weights but dropout draws anew.
        with _seeded(call.model, self.seed + call.caches.step):
            return sample_moments(passes(), request.keeps_samples)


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
    replica = replicate(call.model, lambda x: x, may_draw=True)
    with _seeded(call.model, 0), torch.no_grad():
        yield lambda: call.run(replica, {}, repeats=True)


def _sample(x: LazyDual, number: int) -> Tensor:
    return (x.draw(number, 1)[0].to(x.mean.device) + x.mean).to(x.mean.dtype)


class _Substitute(TorchFunctionMode):
    """Swaps tensors by their id, also where a closure reaches them: in every function, or `only` in one."""

    def __init__(self, tensors: Mapping[int, Tensor], only: Callable | None) -> None:
        super().__init__()
        self._tensors, self._only = tensors, only

    def swap(self, tensor: Tensor) -> Tensor:
        return self._tensors.get(id(tensor), tensor)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._only in (None, func) and any(id(x) in self._tensors for x in find(Tensor, (args, kwargs))):
            args, kwargs = replace(Tensor, self.swap, (args, kwargs))
        return func(*args, **(kwargs or {}))


@contextmanager
def _seeded(model: nn.Module, seed: int) -> Iterator[None]:
    devices = list({x.device for x in (*model.parameters(), *model.buffers())} - {torch.device("cpu")})
    seed %= 2**63
    kind = devices[0].type if devices else "cpu"
    with _GENERATORS, torch.random.fork_rng(devices, device_type=kind):
        torch.default_generator.manual_seed(seed)
        for device in devices:
            state = torch.Generator(device).manual_seed(seed).get_state()
            torch.get_device_module(device).set_rng_state(state, device)
        yield
