"""The reparameterisation trick and its KL term, in one pass."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from uqkernels._core import checks, torch_internals
from uqkernels._core.precision import widened
from uqkernels._core.sizes import surely
from uqkernels.backends.buffers import dense, strided_rows
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.moments import LearnedReparam, Pair, Reparam, ReparamGrads
from uqkernels.backends.reference.moments import reparam as reference
from uqkernels.ops.fused import Outputs, fused_op

_UNBOUNDED = -math.inf, math.inf


class Activity(NamedTuple):
    """The four diagnostics of EVE neurons, each a mean. They carry no gradient."""

    kl: Tensor
    variance: Tensor  # of the posterior
    energy: Tensor  # μ²
    occupancy: Tensor  # the share of μ within the band


class Diagnostics(NamedTuple):
    per_example: Activity  # means over `dim`
    per_unit: Activity  # means over all the others


@overload
def reparam_kl(
    mean: Tensor,
    log_var: Tensor,
    *,
    diagnostics: Literal[True],
    log_prob: Literal[False] = False,
    **options: Any,
) -> tuple[Tensor, Tensor, Diagnostics]: ...
@overload
def reparam_kl(
    mean: Tensor,
    log_var: Tensor,
    *,
    diagnostics: Literal[False] = False,
    log_prob: Literal[False] = False,
    **options: Any,
) -> tuple[Tensor, Tensor]: ...
@overload
def reparam_kl(mean: Tensor, log_var: Tensor, **options: Any) -> tuple[Any, ...]: ...
def reparam_kl(  # type: ignore[misc]
    mean: Tensor,
    log_var: Tensor,
    *,
    num_samples: int | None = None,
    generator: torch.Generator | None = None,
    stream: int = 0,
    prior_mean: Tensor | float = 0.0,
    prior_var: Tensor | float = 1.0,
    log_var_bounds: tuple[float, float] | None = None,
    diagnostics: bool = False,
    band: tuple[float, float] = (-1.0, 1.0),
    dim: int | Sequence[int] = -1,
    prior_log_var: Tensor | float | None = None,
    log_prob: bool = False,
) -> tuple[Any, ...]:
    """Draw z from q = N(mean, exp(log_var)), and give KL(q ‖ prior) summed over `dim`.

    Args:
        mean, log_var: they broadcast, and may be two halves of one tensor at no cost.
        num_samples: adds a leading dimension of that size to z. Zero draws nothing.
        generator: gives the seed. By default that is torch's generator for the device.
        stream: each value gives independent noise from one seed, such as one for each rank.
        prior_mean, prior_var: numbers, or tensors that broadcast to the mean.
        log_var_bounds: clamps `log_var` first, for z and the KL alike.
        diagnostics: also return `Diagnostics`, with the occupancy of the closed interval `band`.
        dim: the dimensions of one example's latents, such as (1, 2, 3) for images.
        prior_log_var: the logarithm of `prior_var`, in its place, as a network that learns a prior gives it.
        log_prob: also return log q(z), summed over `dim`, for each sample.

    Returns:
        z in the mean's dtype and memory format, and the KL in float32 or wider. Then log q(z) and the
        diagnostics, each if it was asked for.
    """
    checks.floating("mean", mean)
    mean, log_var = checks.broadcast(mean, "log_var", checks.beside("log_var", log_var, mean, widen=False))
    units = _Units(mean, dim)
    samples = 1 if num_samples is None else checks.count("num_samples", num_samples)
    bounds = _UNBOUNDED if log_var_bounds is None else _interval("log_var_bounds", log_var_bounds)
    options = *bounds, *_interval("band", band), bool(diagnostics)
    prior = _checked_prior(mean, prior_mean, prior_var, prior_log_var)
    if checks.count("stream", stream) >= 2**62:
        raise ValueError(f"stream must be below 2**62, not {stream}")
    seed = _seed(generator, mean.device) if samples else None
    if seed is not None and stream:
        seed = seed + stream  # The seed is Philox's key, and neighbouring keys are as good as any.

    mean, log_var = units.merged(mean), units.merged(log_var)
    if isinstance(prior[0], Tensor):
        z, kl, *sums = _LEARNED_OP(mean, log_var, *map(units.merged, prior), seed, samples, *options)
    else:
        z, kl, *sums = _OP(mean, log_var, seed, samples, *prior, *options)
    results: list[Any] = [units.restored(z.squeeze(0) if num_samples is None else z), kl]
    if log_prob:
        density = _log_prob(log_var if log_var_bounds is None else log_var.clamp(*bounds), seed, samples)
        results.append(density.squeeze(0) if num_samples is None else density)
    if diagnostics:
        per_example = sums[0].detach() / mean.shape[-1]
        per_unit = sums[1].detach().unflatten(1, units.shape) / kl.numel()
        results.append(Diagnostics(Activity(*per_example.unbind()), Activity(*per_unit.unbind())))
    return tuple(results)


class _Units:
    """The dimensions that the KL is summed over. The kernels take them as one last dimension."""

    def __init__(self, mean: Tensor, dim: Any) -> None:
        rank = mean.dim()
        if rank == 0:
            raise ValueError("mean must have a dimension to sum the KL over")
        self._dims = [-1] if type(dim) is int and dim == -1 else _from_the_end(dim, rank)
        self._last = list(range(-len(self._dims), 0))
        self.shape = [mean.shape[d] for d in self._dims]
        self._channels = 1 - rank if rank in (4, 5) and surely(mean.stride(1) == 1) else None

    def merged(self, x: Tensor) -> Tensor:
        x = x if self._dims == self._last else x.movedim(self._dims, self._last)
        return x if len(self._last) == 1 else x.flatten(self._last[0])

    def restored(self, z: Tensor) -> Tensor:
        """In the mean's shape, and channels-last if the mean is."""
        z = z if len(self._last) == 1 else z.unflatten(-1, self.shape)
        z = z if self._dims == self._last else z.movedim(self._last, self._dims)
        if self._channels is None:
            return z.contiguous()
        return z.movedim(self._channels, -1).contiguous().movedim(-1, self._channels)


def _from_the_end(dim: Any, rank: int) -> list[int]:
    """The dimensions in order. Counted from the end, they also serve z with its leading samples."""
    given = tuple(dim) if isinstance(dim, tuple | list) else (dim,)
    if not all(isinstance(d, int) and not isinstance(d, bool) for d in given):
        raise TypeError(f"dim must be an integer or several, not {dim!r}")
    dims = sorted({d % rank - rank for d in given if -rank <= d < rank})
    if not given or len(dims) != len(given):
        raise ValueError(f"dim must name different dimensions of a mean that has {rank}, not {dim!r}")
    return dims


def _log_prob(log_var: Tensor, seed: Tensor | None, samples: int) -> Tensor:
    """log q(z), from the noise drawn again. (z − μ)/σ would have no digit left where σ is small."""
    log_var = widened(log_var)
    zeros = torch.zeros_like(log_var, memory_format=torch.contiguous_format)
    noise = _OP(zeros, zeros, seed, samples, 0.0, 1.0, *_UNBOUNDED, 0.0, 0.0, False)[0]
    return -0.5 * torch.addcmul(log_var + math.log(2 * math.pi), noise, noise).sum(-1)


def _checked_prior(mean: Tensor, prior_mean: Any, prior_var: Any, prior_log_var: Any) -> tuple[Any, Any]:
    """Its mean and its variance as numbers, or its mean and its log variance in the shape of `mean`."""
    center, var = _prior("prior_mean", prior_mean, mean), _prior("prior_var", prior_var, mean)
    if not isinstance(var, Tensor) and not var > 0:
        raise ValueError(f"prior_var must be positive, not {var}")
    if prior_log_var is not None:
        if isinstance(var, Tensor) or var != 1:
            raise ValueError("prior_log_var takes the place of prior_var, so give only one of them")
        log_var = _prior("prior_log_var", prior_log_var, mean)
    elif isinstance(var, Tensor):
        log_var = widened(var).log()
    elif isinstance(center, Tensor):
        log_var = math.log(var)
    else:
        return center, var
    return _like(mean, center), _like(mean, log_var)


def _like(mean: Tensor, x: Tensor | float) -> Tensor:
    if not isinstance(x, Tensor):
        x = checks.variance(x, mean, mean.shape[-1:])
    return x if x.shape == mean.shape else x.expand_as(mean)


def _interval(name: str, pair: Any) -> tuple[float, float]:
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2
    if not is_pair or not all(isinstance(x, int | float) for x in pair):
        raise TypeError(f"{name} must be two numbers, not {pair!r}")
    if not pair[0] <= pair[1]:
        raise ValueError(f"{name} must be (low, high), not {pair!r}")
    return float(pair[0]), float(pair[1])


def _prior(name: str, x: Tensor | float, mean: Tensor) -> Tensor | float:
    if isinstance(x, int | float):
        if not -math.inf < x < math.inf:
            raise ValueError(f"{name} must be finite, not {x}")
        return float(x)
    x = checks.beside(name, x, mean)
    if checks.broadcast(mean, name, x)[0].shape != mean.shape:
        raise ValueError(f"{name} of shape {tuple(x.shape)} is larger than mean of {tuple(mean.shape)}")
    return x


def _seed(generator: torch.Generator | None, device: torch.device) -> Tensor:
    """An ordinary random tensor, so that compiled code, CUDA graphs and checkpointing treat it as one."""
    if generator is None:
        return torch.randint(2**62, (), device=device)
    if not isinstance(generator, torch.Generator):
        raise TypeError(f"generator must be a torch.Generator, not {type(generator).__name__}")
    if not torch.compiler.is_compiling() and torch_internals.in_backward():
        raise RuntimeError(
            "generator cannot be used under activation checkpointing, which replays only torch's default "
            "generators: backward would see other noise than forward. Use torch.manual_seed instead."
        )
    return torch.randint(2**62, (), device=generator.device, generator=generator).to(device)


def _by_rows(a: Reparam, learned: Pair) -> tuple[Reparam, Pair]:
    mean, log_var = strided_rows(a.mean), strided_rows(a.log_var)
    if learned[0] is not None and learned[1] is not None:
        learned = strided_rows(learned[0]), strided_rows(learned[1])
    return a if mean is a.mean and log_var is a.log_var else Reparam(mean, log_var, *a[2:]), learned


def _forward(backend: Backend, a: Reparam, learned: Pair = (None, None)) -> Outputs:
    z = a.mean.new_empty((a.samples, *a.mean.shape))
    kl = a.mean.new_empty(a.mean.shape[:-1], dtype=torch.float32)
    by_example = kl.new_empty((4, *kl.shape) if a.diagnose else 0)
    by_unit = kl.new_empty((4, a.mean.shape[-1]) if a.diagnose else 0)
    backend.reparam_forward(*_by_rows(a, learned), z, kl, (by_example, by_unit) if a.diagnose else None)
    return z, kl, by_example, by_unit


def _gradients(
    backend: Backend, a: Reparam, learned: Pair, given: Sequence[Tensor], of_prior: Pair
) -> Outputs:
    grads = a.mean.new_empty(a.mean.shape), a.log_var.new_empty(a.mean.shape), *of_prior
    backend.reparam_backward(*_by_rows(a, learned), ReparamGrads(dense(given[0]), dense(given[1]), *grads))
    return grads


def _backward(backend: Backend, a: Reparam, given: Sequence[Tensor], needed: list[bool]) -> Outputs:
    return *_gradients(backend, a, (None, None), given, (None, None))[:2], None


def _learned_backward(
    backend: Backend, a: LearnedReparam, given: Sequence[Tensor], needed: list[bool]
) -> Outputs:
    of_mean = a.prior_mean.new_empty(a.mean.shape) if needed[2] else None
    of_log_var = a.prior_log_var.new_empty(a.mean.shape) if needed[3] else None
    return *_gradients(backend, *a.split(), given, (of_mean, of_log_var)), None


_OP = fused_op("reparam_kl", "noise", Reparam, 4, reference.reparam_kl, _forward, _backward)
# An op of its own, as exported programs hold the schema above.
_LEARNED_OP = fused_op(
    "reparam_kl_learned",
    "noise",
    LearnedReparam,
    4,
    lambda a: reference.reparam_kl(*a.split()),
    lambda backend, a: _forward(backend, *a.split()),
    _learned_backward,
)
