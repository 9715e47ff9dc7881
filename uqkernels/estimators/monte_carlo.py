"""Ordinary passes with sampled parameters, sampled inputs and the model's own noise."""

import math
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
from uqkernels._core.precision import HALF_DTYPES, product_dtype, widened, without_autocast
from uqkernels._core.trees import find, replace
from uqkernels.engines.linearization import differentiating, ordinary
from uqkernels.engines.tangents.dual import LazyDual
from uqkernels.estimators.base import Estimator, Request
from uqkernels.estimators.dropout import DROPOUTS
from uqkernels.estimators.perturbations import perturbations
from uqkernels.estimators.sample_moments import sample_moments
from uqkernels.hf.caches import GivenCaches
from uqkernels.nn.variational import Variational
from uqkernels.ops.noise import gaussian_noise
from uqkernels.posteriors.forms.drawn import Drawn
from uqkernels.prediction.estimate import Estimate, deviations, examples_and_outputs
from uqkernels.tracing.aliases import Aliases
from uqkernels.tracing.call import Call
from uqkernels.tracing.quantized import in_float32
from uqkernels.tracing.rules.derivatives import BACKWARD
from uqkernels.tracing.tree import ModelTree

# Dropout draws from torch's global generators, so seeded passes must take turns.
_GENERATORS = ForkSafeLock()

# The test of linearity takes this many draws of the inputs' noise.
_PROBES = 4
# Its limit on the squared change of slope over the squared slope. That ratio is about 1 for a bend that adds
# a fifth to the variance.
_MOST_BEND = 0.5

_TYPED: Any = (Tensor, torch.dtype)


@dataclass(frozen=True)
class MonteCarlo(Estimator):
    """The sample mean and the unbiased variance. One sampled copy of the parameters exists at a time."""

    name = "mc"
    is_traceable = False

    def __post_init__(self) -> None:
        if self.count < 2:
            raise ValueError('num_samples must be at least 2 for method="mc", which also estimates the mean')

    def plain(self, request: Request, mean: Tensor) -> Tensor:
        with ordinary_pass(request.call) as run:
            return run()

    @differentiating()
    def estimate(self, request: Request) -> Estimate:
        call = request.call.with_model(self.sampled_model(request.call.model))
        form = request.form
        if isinstance(form, Drawn) and self.num_samples is not None:
            form = form.unlimited()
        if call.tap and call.tap.is_waiting and not form.subspace.is_head:
            with ordinary_pass(request.call) as plain:  # The features are those of the model's own weights.
                plain()
        half = _half_dtype(call)
        # A head that is tied to an embedding is uncertain as the head alone.
        run = _SampledPasses(call, F.linear if form.subspace.is_tied else None, half)

        def passes() -> Generator[Tensor, None, None]:
            # At each step of generation, a sample has the same weights but dropout draws anew.
            with _seeded(call.tree, self.seed + call.caches.step):
                for parameters, inputs, count in perturbations(form, call, self.seed, self.count):
                    for n in range(count):
                        sampled = {key: _sample(x, n, bool(half)) for key, x in inputs.items()}
                        yield run([(x.mean, _sample(x, n, bool(half))) for x in parameters.values()], sampled)

        # Closing the passes restores torch's generators, also after an error.
        with ExitStack() as stack:
            estimate = sample_moments(lambda: stack.enter_context(closing(passes())), self.count, request)
        return estimate._replace(mean=estimate.mean.to(half)) if half else estimate


def draws_noise(model: nn.Module) -> bool:
    """Whether it has sampling layers or active dropout."""
    for x in model.modules():
        if isinstance(x, Variational) and x.mode == "sample":
            return True
        if isinstance(x, DROPOUTS) and x.training and x.p > 0:
            return True
    return False


@contextmanager
def ordinary_pass(call: Call) -> Iterator[Callable[[], Tensor]]:
    """Gives a function that runs the call at the means, and changes no model, argument or generator."""
    with _seeded(call.tree, 0), differentiating():
        yield lambda: _SampledPasses(call, None)([], {})


@differentiating()
def is_linear_in_inputs(call: Call, seed: int) -> bool:
    """Whether the inputs' noise is small enough to linearize, for every example.

    Along each of a few draws, the slope to a far point on one side is compared with that to a near point on
    the other. They differ both where the model bends and where it saturates. A staircase, as of `round`,
    looks straight from afar, so the steepest draw is also compared with two very short steps.
    """
    half = _half_dtype(call)
    run = _SampledPasses(call, None, half)
    means = {key: widened(x.mean) if half else x.mean for key, x in call.inputs.items()}
    resolution = {key: 64 * torch.finfo(x.dtype).eps * x.abs() for key, x in means.items()}

    def slope(steps: dict[int, Tensor], t: float) -> Tensor:
        return deviations(run([], {key: means[key] + t * x for key, x in steps.items()}), centre) / t

    def size(x: Tensor, rounding: Tensor | float = 0) -> Tensor:
        """Each example's sum of squares, without what `rounding` can explain."""
        x = (x.abs() - rounding).clamp_min(0).nan_to_num(math.inf).where(centre.isfinite(), 0)
        return x.square().reshape(examples_and_outputs(centre)).sum(1)

    with _seeded(call.tree, 0):
        centre = run([], {key: x.clone() for key, x in means.items()})
        rounding = 16 * torch.finfo(centre.dtype).eps * centre.abs().nan_to_num(0, 0)
        steepest_steps: dict[int, Tensor] = {}
        steepest = torch.zeros_like(centre)
        bends = slopes = size(steepest)
        for n in range(_PROBES):
            steps = {
                key: gaussian_noise(x.var, seed, call.streams[key], n, 1)[0] for key, x in call.inputs.items()
            }
            # Noise in an input's last digits is linear, and would be rounded.
            steps = {key: x.where(x.abs() > resolution[key], 0) for key, x in steps.items()}
            far, near = slope(steps, 1.5), slope(steps, -0.75)
            bends = bends + size(far - near, rounding)
            slopes = slopes + size((far + near) / 2)
            secant = (far + 2 * near) / 3  # The slope between the two points.
            if size(secant).sum() > size(steepest).sum():
                steepest_steps, steepest = steps, secant
        if not (bends <= _MOST_BEND * slopes).all():
            return False

        # The short steps must still be longer than the inputs' resolution.
        t = 1e-3
        for key, step in steepest_steps.items():
            if step.any():
                t = max(t, float(4 * resolution[key].norm() / step.norm()))
        if not steepest_steps or not t < 0.25:
            return True
        slack = (rounding + rounding.mean()) / t
        error = sum(size(slope(steepest_steps, x) - steepest, slack) for x in (t, -t))
    return bool((error <= _MOST_BEND * (size(steepest) + slopes / _PROBES)).all())


def _half_dtype(call: Call) -> torch.dtype | None:
    """The half dtype in which the model would round small noise away, if it has one and may run wider."""
    if isinstance(call.caches, GivenCaches):  # The caller's cache must keep its dtype.
        return None
    uncertain = [*call.parameters.values(), *(x.mean for x in call.inputs.values())]
    return next((x for x in map(product_dtype, uncertain) if x in HALF_DTYPES), None)


def _sample(x: LazyDual, number: int, is_wide: bool) -> Tensor:
    sample = x.draw(number, 1)[0].to(x.mean.device) + x.mean
    return widened(sample) if is_wide else sample.to(x.mean.dtype)


class _NeedsGraph(Exception):
    """The model takes a derivative of its own."""


class _SampledPasses(TorchFunctionMode):
    """Runs a call with samples in place of parameters and their views, even those that a closure reaches.

    They are replaced in every torch function, or `only` in one. Autograd stays off until the model needs it.
    A model that would compute in a `half` dtype runs in float32.
    """

    def __init__(self, call: Call, only: Callable | None, half: torch.dtype | None = None) -> None:
        super().__init__()
        self._call = call
        self._only = only
        self._half = half
        self._has_graph = False
        self._widened: dict[int, tuple[Tensor, Tensor]] = {}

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
        self._samples = {id(x): sample for x, sample in parameters}
        self._aliases = Aliases(x for x, _ in parameters)
        try:
            substitutes = {} if self._only else self._samples
            with self._call.tree.replica(substitutes, may_draw=True) as replica, self, ExitStack() as stack:
                if self._half:
                    for device in {x.device for x in (*self._samples.values(), *inputs.values())}:
                        stack.enter_context(without_autocast(device))
                output = self._call.run(replica, inputs, repeats=True)
            return self._swap(output)
        finally:
            self._samples, self._widened = {}, {}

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
        if self._half:
            func = Tensor.float if func in (Tensor.half, Tensor.bfloat16) else func
            args, kwargs = replace(_TYPED, self._wide, (args, kwargs))
        return func(*args, **(kwargs or {}))

    def _wide(self, x: Any) -> Any:
        """A tensor or a dtype, with float32 in place of a half type."""
        if not isinstance(x, Tensor):
            return torch.float32 if x in HALF_DTYPES else x
        if x.dtype not in HALF_DTYPES:
            return x
        # One copy for the whole pass, as the model may write to it.
        if id(x) not in self._widened:
            self._widened[id(x)] = x, in_float32(x)
        return self._widened[id(x)][1]


@contextmanager
def _seeded(tree: ModelTree, seed: int) -> Iterator[None]:
    """Seeds torch's generators on the model's devices, and restores them afterwards."""
    devices = list({x.device for x in tree.parameters + tree.buffers} - {torch.device("cpu")})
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
