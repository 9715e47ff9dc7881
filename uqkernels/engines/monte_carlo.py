"""Ordinary passes with sampled parameters, sampled inputs and the model's own noise."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqkernels._core.trees import find, replace
from uqkernels.engines.spread import Estimate, sample_moments
from uqkernels.ops.noise import gaussian_noise
from uqkernels.ops.variances import expanded
from uqkernels.tracing.call import Call, Uncertain
from uqkernels.tracing.replica import replicate

# Dropout draws from torch's global generators, so seeded passes must take turns.
_GENERATORS = threading.RLock()


class _Substitute(TorchFunctionMode):
    """Swaps tensors by their id, also where a closure reaches them without going through the replica."""

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def swap(self, tensor: Tensor) -> Tensor:
        return self._tensors.get(id(tensor), tensor)

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(id(x) in self._tensors for x in find(Tensor, (args, kwargs))):
            args, kwargs = replace(Tensor, self.swap, (args, kwargs))
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def monte_carlo(call: Call, num_samples: int, seed: int, keep_samples: bool = False) -> Estimate:
    """The sample mean and the unbiased variance. One draw of the parameters exists at a time."""

    def drawn(sources: Mapping[int, Uncertain], sample: int) -> dict[int, Tensor]:
        return {
            key: gaussian_noise(expanded(x.var), seed, x.stream, sample, 1)[0].add_(x.mean).to(x.mean.dtype)
            for key, x in sources.items()
        }

    # At each step of generation, a sample has the same weights but dropout draws anew.
    with _seeded(call.model, seed + call.caches.step):
        passes = (
            _sampled_pass(call, drawn(call.parameters, n), drawn(call.inputs, n)) for n in range(num_samples)
        )
        return sample_moments(passes, keep_samples)


@contextmanager
def ordinary_pass(call: Call) -> Iterator[Callable[[], Tensor]]:
    """Gives a function that runs the call at the means, and changes no model, argument or generator."""
    replica = replicate(call.model, lambda x: x, may_draw=True)
    with _seeded(call.model, 0), torch.no_grad():
        yield lambda: call.run(replica, {}, repeats=True)


def _sampled_pass(call: Call, parameters: Mapping[int, Tensor], inputs: Mapping[int, Tensor]) -> Tensor:
    mode = _Substitute(parameters)
    replica = replicate(call.model, mode.swap, may_draw=True)
    with mode:
        return mode.swap(call.run(replica, inputs, repeats=True))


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
