"""The reparameterisation trick and its KL term, in one pass."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from uqkernels._core import checks, torch_internals
from uqkernels._core.precision import variance_dtype
from uqkernels.backends.buffers import dense, strided_rows
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.moments import Reparam, ReparamGrads
from uqkernels.backends.reference.moments import reparam as reference
from uqkernels.ops.fused import Outputs, fused_op


class Activity(NamedTuple):
    """The four diagnostics of EVE neurons, each a mean. They carry no gradient."""

    kl: Tensor
    variance: Tensor  # of the posterior
    energy: Tensor  # μ²
    occupancy: Tensor  # the share of μ within the band


class Diagnostics(NamedTuple):
    per_example: Activity  # means over the last dimension
    per_unit: Activity  # means over all the others


@overload
def reparam_kl(
    mean: Tensor, log_var: Tensor, *, diagnostics: Literal[True], **options: Any
) -> tuple[Tensor, Tensor, Diagnostics]: ...
@overload
def reparam_kl(
    mean: Tensor, log_var: Tensor, *, diagnostics: Literal[False] = False, **options: Any
) -> tuple[Tensor, Tensor]: ...
@overload
def reparam_kl(mean: Tensor, log_var: Tensor, *, diagnostics: bool, **options: Any) -> tuple[Any, ...]: ...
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
) -> tuple[Any, ...]:
    """Draw z from q = N(mean, exp(log_var)), and give KL(q ‖ prior) summed over the last dimension.

    Args:
        mean, log_var: they broadcast, and may be two halves of one tensor at no cost.
        num_samples: adds a leading dimension of that size to z. Zero draws nothing.
        generator: gives the seed. By default that is torch's generator for the device.
        stream: each value gives independent noise from one seed, such as one for each rank.
        prior_mean, prior_var: numbers, or tensors that broadcast to the mean, which cost more passes.
        log_var_bounds: clamps `log_var` first, for z and the KL alike.
        diagnostics: also return `Diagnostics`, with the occupancy of the closed interval `band`.

    Returns:
        z in the mean's dtype, the KL in float32 or wider, and the diagnostics if they were asked for.
    """
    checks.floating("mean", mean)
    mean, log_var = checks.broadcast(mean, "log_var", checks.beside("log_var", log_var, mean, widen=False))
    if mean.dim() == 0:
        raise ValueError("mean must have a last dimension to sum the KL over")
    samples = 1 if num_samples is None else checks.count("num_samples", num_samples)
    bounds = (-math.inf, math.inf) if log_var_bounds is None else _interval("log_var_bounds", log_var_bounds)
    options = *bounds, *_interval("band", band), bool(diagnostics)
    prior_mean, prior_var = _prior("prior_mean", prior_mean, mean), _prior("prior_var", prior_var, mean)
    if not isinstance(prior_var, Tensor) and not prior_var > 0:
        raise ValueError(f"prior_var must be positive, not {prior_var}")
    if checks.count("stream", stream) >= 2**62:
        raise ValueError(f"stream must be below 2**62, not {stream}")
    seed = _seed(generator, mean.device) if samples else None
    if seed is not None and stream:
        seed = seed + stream  # The seed is Philox's key, and neighbouring keys are as good as any.

    if isinstance(prior_mean, Tensor) or isinstance(prior_var, Tensor):
        z, _, *sums = _OP(mean, log_var, seed, samples, 0.0, 1.0, *options)
        kl, *kl_sums = _standardized_kl(mean, log_var.clamp(*bounds), prior_mean, prior_var, options[2:])
        sums = [torch.cat([first[:1], rest[1:]]) for first, rest in zip(kl_sums, sums, strict=True)]
    else:
        z, kl, *sums = _OP(mean, log_var, seed, samples, prior_mean, prior_var, *options)
    z = z.squeeze(0) if num_samples is None else z
    if not diagnostics:
        return z, kl
    per_example, per_unit = sums[0].detach() / mean.shape[-1], sums[1].detach() / kl.numel()
    return z, kl, Diagnostics(Activity(*per_example.unbind()), Activity(*per_unit.unbind()))


def _standardized_kl(
    mean: Tensor, log_var: Tensor, prior_mean: Tensor | float, prior_var: Tensor | float, options: tuple
) -> Outputs:
    """The KL does not change when both Gaussians are shifted and scaled to make the prior N(0, 1)."""
    dtype = variance_dtype(mean)
    log_prior = prior_var.to(dtype).log() if isinstance(prior_var, Tensor) else math.log(prior_var)
    mean = (mean.to(dtype) - prior_mean) * math.e ** (-0.5 * log_prior)
    log_var = log_var.to(dtype) - log_prior
    return _OP(mean, log_var, None, 0, 0.0, 1.0, -math.inf, math.inf, *options)[1:]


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


def _by_rows(a: Reparam) -> Reparam:
    mean, log_var = strided_rows(a.mean), strided_rows(a.log_var)
    return a if mean is a.mean and log_var is a.log_var else a._replace(mean=mean, log_var=log_var)


def _forward(backend: Backend, a: Reparam) -> Outputs:
    z = a.mean.new_empty((a.samples, *a.mean.shape))
    kl = a.mean.new_empty(a.mean.shape[:-1], dtype=torch.float32)
    by_example = kl.new_empty((4, *kl.shape) if a.diagnose else 0)
    by_unit = kl.new_empty((4, a.mean.shape[-1]) if a.diagnose else 0)
    backend.reparam_forward(_by_rows(a), z, kl, (by_example, by_unit) if a.diagnose else None)
    return z, kl, by_example, by_unit


def _backward(backend: Backend, a: Reparam, given: Sequence[Tensor], needed: list[bool]) -> Outputs:
    grads = a.mean.new_empty(a.mean.shape), a.log_var.new_empty(a.mean.shape)
    backend.reparam_backward(_by_rows(a), ReparamGrads(dense(given[0]), dense(given[1]), *grads))
    return *grads, None


_OP = fused_op("reparam_kl", "noise", Reparam, 4, reference.reparam_kl, _forward, _backward)
