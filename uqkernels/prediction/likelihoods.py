"""How a model's output scores a target, and the curvature of that score in the output.

An output has its examples in the first dimension. A decision is one thing that is predicted: a row of class
logits, one label of several, or one real number. Arithmetic is in float32 or wider.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from uqkernels._core.precision import widened
from uqkernels.hf.labels import IGNORED

Noise = float | Tensor | None

# How far from 1 the sum of a soft label may be. It admits labels that were rounded to bfloat16.
_SUM_TOLERANCE = 0.01


class HessianRoot:
    """L with L Lᵀ = Λ, the Fisher (Gauss-Newton) Hessian of the NLL in the output. This one is diagonal.

    Vectors are [..., *output.shape]. For standard normal u, `apply(u)` is a draw from N(0, Λ).
    """

    def __init__(self, scale: Tensor) -> None:
        self._scale = scale
        self.rank = math.prod(scale.shape[1:])  # The number of columns that each example has.

    def apply(self, vectors: Tensor) -> Tensor:
        return self._scale * vectors

    def transpose(self, vectors: Tensor) -> Tensor:
        return self._scale * vectors

    def columns(self, start: int = 0, stop: int | None = None) -> Tensor:
        """A slice of the [rank, *output.shape] columns, whose outer products sum to each example's Λ."""
        chosen = torch.arange(self.rank, device=self._scale.device)[start:stop]
        units = self._scale.new_zeros(len(chosen), len(self._scale), math.prod(self._scale.shape[1:]))
        units.scatter_(-1, self._places(chosen)[..., None], 1.0)
        return self.apply(units.view(len(chosen), *self._scale.shape))

    def _places(self, chosen: Tensor) -> Tensor:
        """[columns, examples]: which element of a flattened example selects each column."""
        return chosen[:, None].expand(-1, len(self._scale))


class _SoftmaxRoot(HessianRoot):
    """diag(p) − ppᵀ = diag(√p)(I − √p√pᵀ)diag(√p), and a Householder reflection factors that projection.

    The reflection takes √p to the top class's axis, whose column is dropped. With any other axis, the
    curvature of a confident prediction would cancel.
    """

    def __init__(self, logits: Tensor, counted: Tensor | None) -> None:
        root = (logits.log_softmax(-1) / 2).exp()
        super().__init__(root if counted is None else root.where(counted[..., None], 0))
        self.rank = math.prod(logits.shape[1:-1]) * (logits.shape[-1] - 1)
        self._top = logits.argmax(-1, keepdim=True)
        self._is_top = torch.arange(logits.shape[-1], device=logits.device) == self._top
        self._mirror = (self._scale + self._is_top) * (1 + self._scale.gather(-1, self._top)).rsqrt()

    def apply(self, vectors: Tensor) -> Tensor:
        return self._scale * self._reflect(vectors.where(~self._is_top, 0))

    def transpose(self, vectors: Tensor) -> Tensor:
        return self._reflect(self._scale * vectors).where(~self._is_top, 0)

    def _reflect(self, vectors: Tensor) -> Tensor:
        return vectors - self._mirror * (self._mirror * vectors).sum(-1, keepdim=True)

    def _places(self, chosen: Tensor) -> Tensor:
        classes = self._scale.shape[-1]
        decision, other = chosen // (classes - 1), chosen % (classes - 1)
        top = self._top.flatten(1).T[decision]
        return (decision * classes + other)[:, None] + (other[:, None] >= top)


class Likelihood(ABC):
    """Every method but `targets` takes targets that `targets` has returned.

    Attributes:
        has_noise: whether it reads `noise_var`, for which None means 1.
        has_logits: whether its targets are classes or labels, and not real numbers.
        couples_outputs: whether Λ has elements off its diagonal.
        is_along_classes: whether the result depends on which dimension comes last.
    """

    name: str
    has_noise = has_logits = couples_outputs = is_along_classes = False

    def may_lie_in(self, size: int) -> bool:
        """Whether a dimension of this size could hold the classes."""
        return True

    def class_dims(self, shape: Sequence[int], targets: Tensor) -> list[int]:
        """The dimensions of an output in the model's layout that these targets allow to hold the classes."""
        return []

    @abstractmethod
    def targets(self, output: Tensor, targets: Any) -> Tensor:
        """The targets, checked, on the output's device. Each decision has one element, or one soft label."""

    def hard(self, targets: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Targets with one element per decision.

        A soft label becomes its likeliest class or, with a CPU `generator`, a class that is drawn from it.
        """
        return targets

    def decisions(self, output: Tensor) -> Tensor:
        """A view with the outputs of each decision along its last dimension."""
        return output if self.couples_outputs else output[..., None]

    def counted(self, targets: Tensor) -> Tensor:
        """Which decisions have a target. The others have zero loss, gradient and curvature."""
        return targets != IGNORED if self.has_logits else ~targets.isnan()

    @abstractmethod
    def log_prob(self, output: Tensor, targets: Tensor, noise_var: Noise = None) -> Tensor:
        """For each decision, with its constant. `output` may have further leading dimensions."""

    def nll(self, output: Tensor, targets: Tensor, noise_var: Noise = None) -> Tensor:
        """[N]: the negative log-likelihood of each example, summed over its decisions."""
        return -self.log_prob(output, targets, noise_var)[..., None].flatten(1).sum(1)

    @abstractmethod
    def root(self, output: Tensor, targets: Tensor | None = None, noise_var: Noise = None) -> HessianRoot:
        """Λ^½. The targets only say which decisions are ignored."""

    def _masked(self, values: Tensor, targets: Tensor | None) -> Tensor:
        return values if targets is None else values.where(self.counted(targets), 0)


class Classification(Likelihood):
    """Softmax over the last dimension. Targets are class numbers, with -100 for none, or soft labels.

    `targets` returns class numbers as int64, also for one-hot rows. It returns soft labels, which hold a
    probability for each class, in floating point and with the output's shape.
    """

    name = "classification"
    has_logits = couples_outputs = is_along_classes = True

    def may_lie_in(self, size: int) -> bool:
        return size > 1

    def class_dims(self, shape: Sequence[int], targets: Tensor) -> list[int]:
        dims = [dim for dim in range(1, len(shape)) if shape[dim] > 1]
        if targets.shape == tuple(shape):
            return [dim for dim in dims if _are_distributions(targets.float(), dim)]
        return [dim for dim in dims if _fits(targets, shape, dim, 1)]

    def classes(self, output: Tensor) -> int:
        if output.ndim < 2 or output.shape[-1] < 2:
            raise ValueError(
                f'"classification" needs an output [N, ..., classes] with two or more classes, got '
                f'{list(output.shape)}. For one logit per example, use likelihood="multilabel"'
            )
        return output.shape[-1]

    def targets(self, output: Tensor, targets: Any) -> Tensor:
        classes = self.classes(output)
        targets = _on_device_of(targets, output)
        if targets.shape == output.shape:
            shares = targets.to(torch.promote_types(output.dtype, torch.float32))
            if not _are_distributions(shares, -1):
                raise ValueError(
                    "targets with the output's shape must be one-hot, or probabilities that sum to 1. For "
                    'several labels per example, use likelihood="multilabel"'
                )
            is_one_hot = ((shares == 0) | (shares == 1)).all()
            return shares.argmax(-1) if is_one_hot else shares / shares.sum(-1, keepdim=True)
        targets = _shaped(targets, output.shape[:-1], output)
        labels = targets.long()
        valid = (labels == targets) & ((labels == IGNORED) | ((labels >= 0) & (labels < classes)))
        _require(valid, targets, f"whole numbers from 0 to {classes - 1}, or {IGNORED} for none")
        return labels

    def hard(self, targets: Tensor, generator: torch.Generator | None = None) -> Tensor:
        if not targets.is_floating_point():
            return targets
        if generator is None:
            return targets.argmax(-1)
        drawn = torch.multinomial(targets.cpu().flatten(0, -2), 1, generator=generator)
        return drawn.view(targets.shape[:-1]).to(targets.device)

    def counted(self, targets: Tensor) -> Tensor:
        return self.hard(targets) != IGNORED

    def log_prob(self, output: Tensor, targets: Tensor, noise_var: Noise = None) -> Tensor:
        log_probs = widened(output).log_softmax(-1)
        if targets.is_floating_point():
            return (targets * log_probs.where(targets > 0, 0)).sum(-1)
        index = targets.clamp(min=0).expand(output.shape[:-1])[..., None]
        return log_probs.gather(-1, index)[..., 0].where(self.counted(targets), 0)

    def root(self, output: Tensor, targets: Tensor | None = None, noise_var: Noise = None) -> HessianRoot:
        self.classes(output)
        return _SoftmaxRoot(widened(output), None if targets is None else self.counted(targets))


class Multilabel(Likelihood):
    """A sigmoid for each element. Targets lie from 0 to 1, with -100 for none."""

    name = "multilabel"
    has_logits = True

    def targets(self, output: Tensor, targets: Any) -> Tensor:
        dtype = torch.promote_types(output.dtype, torch.float32)
        targets = _shaped(_on_device_of(targets, output), output.shape, output).to(dtype)
        valid = (targets == IGNORED) | ((targets >= 0) & (targets <= 1))
        _require(valid, targets, f"from 0 to 1, or {IGNORED} for none")
        return targets

    def log_prob(self, output: Tensor, targets: Tensor, noise_var: Noise = None) -> Tensor:
        logits = widened(output)
        yes = targets * F.logsigmoid(logits).where(targets > 0, 0)
        no = (1 - targets) * F.logsigmoid(-logits).where(targets < 1, 0)
        return (yes + no).where(self.counted(targets), 0)

    def root(self, output: Tensor, targets: Tensor | None = None, noise_var: Noise = None) -> HessianRoot:
        return HessianRoot(self._masked(0.5 / (widened(output) / 2).cosh(), targets))


class Regression(Likelihood):
    """Gaussian noise about each element. Targets are finite, with NaN for none.

    `noise_var` is a number, or a tensor that expands to the output.
    """

    name = "regression"
    has_noise = True

    def split(self, output: Tensor, noise_var: Noise = None) -> tuple[Tensor, Tensor]:
        """The mean and the variance of each decision's Gaussian."""
        mean = widened(output)
        if isinstance(noise_var, Tensor):
            noise = noise_var.to(mean)
        else:
            noise = mean.new_full((), 1.0 if noise_var is None else noise_var)
        sizes = zip(reversed(noise.shape), reversed(mean.shape), strict=False)
        if noise.ndim > mean.ndim or any(size not in (1, wanted) for size, wanted in sizes):
            raise ValueError(f"noise_var {list(noise.shape)} does not expand to output {list(mean.shape)}")
        return mean, noise.expand_as(mean)

    def targets(self, output: Tensor, targets: Any) -> Tensor:
        mean, _ = self.split(output)
        targets = _shaped(_on_device_of(targets, output), mean.shape, output).to(mean.dtype)
        _require(~targets.isinf(), targets, "finite, or NaN for none")
        return targets

    def log_prob(self, output: Tensor, targets: Tensor, noise_var: Noise = None) -> Tensor:
        mean, var = self.split(output, noise_var)
        # The operands are masked too, since a NaN in a branch that is not taken still reaches the gradient.
        counted = self.counted(targets)
        errors = (targets - mean).where(counted, 0)
        return normal_log_prob(errors, 0, var.where(counted, 1)).where(counted, 0)

    def root(self, output: Tensor, targets: Tensor | None = None, noise_var: Noise = None) -> HessianRoot:
        return HessianRoot(self._masked(self.split(output, noise_var)[1].rsqrt(), targets))


class Heteroscedastic(Regression):
    """The last dimension holds D means, then their D log-variances."""

    name = "heteroscedastic"
    has_noise = False
    is_along_classes = True

    def may_lie_in(self, size: int) -> bool:
        return size % 2 == 0

    def class_dims(self, shape: Sequence[int], targets: Tensor) -> list[int]:
        dims = (dim for dim in range(1, len(shape)) if self.may_lie_in(shape[dim]))
        return [dim for dim in dims if _fits(targets, shape, dim, shape[dim] // 2)]

    def halves(self, output: Tensor) -> tuple[Tensor, Tensor]:
        if output.ndim < 2 or output.shape[-1] % 2:
            raise ValueError(
                '"heteroscedastic" needs an output [N, ..., 2D] of D means and then D log-variances, got '
                f"{list(output.shape)}"
            )
        first, second = widened(output).chunk(2, -1)
        return first, second

    def decisions(self, output: Tensor) -> Tensor:
        if output.shape[-1] % 2:
            self.halves(output)  # It raises, and says why.
        return output.unflatten(-1, (2, output.shape[-1] // 2)).mT

    def split(self, output: Tensor, noise_var: Noise = None) -> tuple[Tensor, Tensor]:
        mean, log_var = self.halves(output)
        return mean, log_var.exp()

    def root(self, output: Tensor, targets: Tensor | None = None, noise_var: Noise = None) -> HessianRoot:
        scale = self.split(output)[1].rsqrt()
        halves = scale, torch.full_like(scale, 0.5**0.5)
        return HessianRoot(torch.cat([self._masked(half, targets) for half in halves], -1))


LIKELIHOODS = {each.name: each for each in (Classification(), Multilabel(), Regression(), Heteroscedastic())}


def likelihood_named(name: str | None) -> Likelihood:
    if not isinstance(name, str) or name not in LIKELIHOODS:
        raise ValueError(f"likelihood must be one of {', '.join(map(repr, LIKELIHOODS))}, got {name!r}")
    return LIKELIHOODS[name]


def normal_log_prob(x: Tensor, mean: Tensor | float, var: Tensor) -> Tensor:
    return -(((x - mean) * var.rsqrt()).square() + (2 * math.pi * var).log()) / 2


def as_tensor(values: Any) -> Tensor:
    """A tensor as it is. Anything else is copied, so an array may be read-only or reversed."""
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype=np.float64))


def with_classes_last(targets: Tensor, shape: Sequence[int], dim: int) -> Tensor:
    """Targets for an output with this `shape`, as they lie once its classes are moved from `dim` to last."""
    if dim in (-1, len(shape) - 1):
        return targets
    if tuple(shape) in (targets.shape[:-1], (*targets.shape, 1)) and targets.numel() == math.prod(shape):
        targets = targets.reshape(tuple(shape))
    is_laid_out = targets.dim() == len(shape) and _fits(targets, shape, dim, targets.shape[dim])
    return targets.movedim(dim, -1) if is_laid_out else targets


def _fits(targets: Tensor, shape: Sequence[int], dim: int, size: int) -> bool:
    """Whether the targets have `shape`, but with `size` along `dim`. With a size of 1 they may lack `dim`."""
    before, after = tuple(shape[:dim]), tuple(shape[dim:][1:])
    return targets.shape == (*before, size, *after) or (size == 1 and targets.shape == (*before, *after))


def _on_device_of(targets: Any, output: Tensor) -> Tensor:
    """On the output's device. Integers become int64, since torch has little arithmetic for unsigned ones."""
    if not isinstance(targets, Tensor):
        return as_tensor(targets).to(output.device, torch.promote_types(output.dtype, torch.float32))
    return targets.to(output.device, targets.dtype if targets.is_floating_point() else torch.int64)


def _are_distributions(shares: Tensor, dim: int) -> bool:
    return bool((shares >= 0).all() and ((shares.sum(dim) - 1).abs() <= _SUM_TOLERANCE).all())


def _shaped(targets: Tensor, shape: torch.Size, output: Tensor) -> Tensor:
    """Only trailing dimensions of size one may differ: [N] against [N, 1] must not become [N, N]."""
    if targets.shape not in (shape, (*shape, 1)) and (*targets.shape, 1) != shape:
        raise ValueError(
            f"targets need shape {list(shape)} for output {list(output.shape)}, got {list(targets.shape)}"
        )
    return targets.reshape(shape)


def _require(valid: Tensor, targets: Tensor, what: str) -> None:
    if not valid.all():
        raise ValueError(f"targets must be {what}, got {targets[~valid][0].item()}")
