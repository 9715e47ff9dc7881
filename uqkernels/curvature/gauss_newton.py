"""The linear model of a whole data set, as passes over its batches.

H = Σ JᵀΛJ is the Gauss-Newton matrix. A noise variance s that is still to be chosen is taken as 1, so with
the ridge τ = λs the posterior's covariance is s(H + τ)⁻¹.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core.data import Batch, Data
from uqkernels._core.precision import widened
from uqkernels._core.torch_internals import leaves
from uqkernels.curvature import extent
from uqkernels.curvature.options import ITERATIVE, Options
from uqkernels.engines.tangents.dual import SAMPLES_PER_PASS
from uqkernels.jacobians.jacobian import Head, Jacobian, find_last_layer, jacobian_at
from uqkernels.jacobians.subsets import chosen_parameters
from uqkernels.jacobians.subspace import Subspace
from uqkernels.likelihoods import HessianRoot, likelihood_named
from uqkernels.ops.noise import normals
from uqkernels.tracing.call import Call, Output


class Step(NamedTuple):
    """One batch. `place` is its number among the batches of all ranks."""

    jacobian: Jacobian
    targets: Tensor
    root: HessianRoot
    place: int

    def noise(self, seed: int, first: int, count: int) -> Tensor:
        """Draws from N(0, Λ), [count, *output.shape]."""
        return self.root.apply(normals(widened(self.jacobian.mean), seed, 2 + self.place, first, count))


class TrainingLoss(NamedTuple):
    """The NLL at s = 1. For regression, also the squared errors in it, and their number."""

    nll: float
    squares: float
    targets: int


class _Repeatable(Call):
    """Every pass gets its own copy of the arguments, and the autocast under which the fit was called."""

    def __init__(self, model: nn.Module, batch: Batch, output: Output, autocast: torch.autocast) -> None:
        super().__init__(model, batch.args, batch.kwargs, output)
        if self.inputs:
            raise TypeError("a model is linearized at one point: the loader cannot yield Moments")
        self._autocast = autocast

    def run(self, replica: nn.Module, inputs: Mapping[int, Tensor], **_: Any) -> Tensor:
        with self._autocast:
            return super().run(replica, inputs, repeats=True)


class GaussNewton:
    """Looks at the first batch, and then serves passes. All ranks must make the same calls.

    Attributes:
        first: this rank's first batch, until a pass has used it.
        batches: how many all ranks have together, once a pass has ended.
        keeps_steps: whether the next pass is kept for all later ones.
    """

    def __init__(self, model: nn.Module, loader: Iterable[Any], options: Options) -> None:
        self.model, self.options, self.likelihood = model, options, likelihood_named(options.likelihood)
        # The last layer streams: a generator's batches need not be kept.
        streams = options.is_last_layer and options.solver not in ITERATIVE and options.free_energy != "exact"
        self.data = Data(loader, model, repeats=not streams, distributed=options.distributed)
        if self.data.ranks > 1 and streams:
            self.data = Data(loader, model, repeats=True, distributed=options.distributed)
        self.device = self.data.device or torch.device("cpu")
        kind = self.device.type
        self._autocast = torch.autocast(kind, enabled=torch.is_autocast_enabled(kind))
        self._noise = None if options.noise_var is None else options.noise_var.to(self.device)
        self._misfit: TrainingLoss | None = None
        self._kept: list[Step] | None = None
        self.batches, self.keeps_steps = 0.0, False
        self._survey(loader, streams)

    def _survey(self, loader: Any, streams: bool) -> None:
        batches = self._batches("fit")
        batch = next(batches, None)
        self._rest: Iterator[Batch] | None = batches
        found = extent.from_length(loader, batch) if self.data.ranks == 1 else None
        if found is None and (self.data.ranks > 1 or not streams or not isinstance(loader, Iterator)):
            # This reads to the end before anything else is shared, as a rank without a batch has done.
            found, self._rest = extent.from_reading(self.data, batch, batches), None
        self.extent = found or extent.Extent()

        subspace, head = None, None
        if not self.options.is_last_layer:
            subspace = Subspace.of(chosen_parameters(self.model, self.options.subset))
        elif batch:
            subspace, head = find_last_layer(self._call(batch), self.options.last_layer)
        self.subspace: Subspace = self.agreed(subspace)
        self.parameters = self.subspace.parameters(self.model)
        self.dtype = functools.reduce(
            torch.promote_types, (x.dtype for x in self.parameters.values()), torch.float32
        )
        self.first = self._step(batch, 0, head) if batch else None
        self._first_batch = batch

    def agreed(self, x: Any) -> Any:
        """The `x` of the first rank that has one."""
        if (found := next((each for each in self.data.gathered(x) if each is not None), None)) is None:
            raise ValueError("loader yielded no examples")
        return found

    def steps(self, description: str | None = None) -> Iterator[Step]:
        """One pass over this rank's batches."""
        if self._kept is not None:
            yield from self._kept
            return
        kept, scores = [], torch.zeros(2, dtype=torch.float64, device=self.device)
        tally = scores.new_zeros(3)
        for step in self._fresh_steps(description):
            if self._misfit is None:
                scores += self._score(step)
            is_counted = self.likelihood.counted(step.targets)
            marks = (step.targets.double().cos() + 2).where(is_counted, 0).sum()
            tally += torch.stack([torch.ones_like(marks), is_counted.sum(), marks])
            if self.keeps_steps:
                kept.append(step)
            yield step
        self._kept = kept if self.keeps_steps else None
        self.batches, decisions, checksum = self.data.total(tally).tolist()
        if self._misfit is None:
            nll, squares = self.data.total(scores).tolist()
            if not math.isfinite(nll):
                raise ValueError("the model's output, or its loss, is not finite on some of the data")
            if not decisions:
                raise ValueError("every target is -100, so there is nothing to fit")
            self._misfit = TrainingLoss(
                nll, squares, int(decisions) * (self.options.likelihood == "regression")
            )
            self._checksum = checksum
        elif not math.isclose(checksum, self._checksum, rel_tol=1e-12):
            raise ValueError(
                "this fit reads the loader more than once, and got other examples than before. It may "
                "shuffle, but not resample. Pass list(loader) to fix one pass."
            )

    def _fresh_steps(self, description: str | None) -> Iterator[Step]:
        batches, self._rest = self._rest, None
        if batches is not None:
            assert self.first is not None
            yield self._take_first()
            numbers = itertools.count(1)
        else:
            batches, numbers = self._batches(description), itertools.count()
        for batch, number in zip(batches, numbers, strict=False):
            is_seen = self.first is not None and number == 0 and _same(batch, self._first_batch)
            yield self._take_first() if is_seen else self._step(batch, number)
            self.first = self._first_batch = None

    def _take_first(self) -> Step:
        step, self.first, self._first_batch = self.first, None, None
        assert step is not None
        return step

    def _batches(self, description: str | None) -> Iterator[Batch]:
        return (batch for batch in self.data.batches(description) if batch.targets.numel())

    def _call(self, batch: Batch) -> Call:
        return _Repeatable(self.model, batch, self.options.output, self._autocast)

    def _step(self, batch: Batch, number: int, head: Head | None = None) -> Step:
        call = self._call(batch)
        call.parameters = self.parameters
        jacobian = head or jacobian_at(self.subspace, call)
        if jacobian.mean.dim() == 0:
            raise ValueError(
                "the output needs a first dimension for the examples. Does the model squeeze it?"
            )
        targets = self.likelihood.targets(jacobian.mean, batch.targets)
        place = self.data.rank + self.data.ranks * number
        return Step(jacobian, targets, self.root(jacobian.mean, targets), place)

    def root(self, output: Tensor, targets: Tensor) -> HessianRoot:
        return self.likelihood.root(output, targets, self._noise)

    def _score(self, step: Step) -> Tensor:
        output = step.jacobian.mean.double()
        nll = self.likelihood.nll(output, step.targets, self._noise).sum()
        squares = torch.zeros_like(nll)
        if self.options.likelihood == "regression":
            squares = step.root.apply(step.targets - output).square().sum()
        # An infinite logit may leave the loss finite.
        nll = nll.where((output < math.inf).all(), math.nan)
        return torch.stack([nll, squares])

    @property
    def misfit(self) -> TrainingLoss:
        if self._misfit is None:
            for _ in self.steps():
                pass
        assert self._misfit is not None
        return self._misfit

    def zeros(self, count: int) -> Tensor:
        return torch.zeros(count, self.subspace.size, dtype=self.dtype, device=self.device)

    @functools.cached_property
    def squared_norm(self) -> float:
        chunks = (chunk for x in self.parameters.values() for chunk in x.flatten().split(1 << 20))
        return sum(float(chunk.double().square().sum()) for chunk in chunks)

    def add_product(self, step: Step, vectors: Tensor, out: Tensor) -> None:
        """Adds this batch's JᵀΛJ times each vector to `out`."""
        for part, sums in zip(vectors.split(SAMPLES_PER_PASS), out.split(SAMPLES_PER_PASS), strict=True):
            step.jacobian.pull(step.root.apply(step.root.transpose(step.jacobian.push(part)[1])), sums)

    def product(self, vectors: Tensor, ridge: float = 0.0) -> Tensor:
        """(H + ridge) times each vector."""
        out = torch.zeros_like(vectors)
        for step in self.steps():
            self.add_product(step, vectors, out)
        return finite(self.data.total(out)).add_(vectors, alpha=ridge)

    def whitened_targets(self, step: Step) -> Tensor:
        """z = Λ^½(y − f + Jθ), [1, *output.shape]: the targets of a regression that is linear in θ itself."""
        weights = self.zeros(1)
        for name, x in self.subspace.by_parameter(weights).items():
            x.copy_(self.parameters[name])
        return step.root.transpose(step.targets - step.jacobian.mean + step.jacobian.push(weights)[1])

    def refit(self) -> tuple[float, Tensor]:
        """‖z‖² and Gᵀz."""
        out = self.zeros(1)
        squares = out.new_zeros(1, dtype=torch.float64)
        for step in self.steps():
            z = self.whitened_targets(step)
            squares += z.double().square().sum()
            step.jacobian.pull(step.root.apply(z), out)
        return float(self.data.total(squares)), self.data.total(out)


def finite(x: Tensor) -> Tensor:
    if not x.sum().isfinite():
        raise ValueError("the model's gradient is not finite on some of the data")
    return x


def _same(a: Batch, b: Batch | None) -> bool:
    first, second = (leaves(tuple(x or ()), Tensor) for x in (a, b))
    return len(first) == len(second) and all(
        torch.equal(x, y) if isinstance(x, Tensor) and isinstance(y, Tensor) else x is y
        for x, y in zip(first, second, strict=True)
    )
