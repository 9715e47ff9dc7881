"""The kernels of every activation's moments. Backward recomputes from the inputs."""

import triton
import triton.language as tl
from torch import Tensor

from uqkernels.backends.buffers import add_up, ceil_div, partial_sums
from uqkernels.backends.interface.moments import Activation, Grads
from uqkernels.backends.triton.formulas import ACTIVATIONS, if_taken
from uqkernels.backends.triton.launch import launch
from uqkernels.backends.triton.tiles import TILE, Values, load, load_scale, nan_unless


def activation_forward(a: Activation, out_mean: Tensor, out_var: Tensor) -> None:
    size, moments = a.mean.numel(), ACTIVATIONS[a.activation][0]
    arguments = a.mean, a.var, out_mean, out_var, a.var_scale, if_taken(a.activation, a.parameter), size
    launch(activation_fwd_kernel, ceil_div(size, TILE), a.mean.device, *arguments, moments, TILE)


def activation_backward(a: Activation, grads: Grads, grad_scale: Tensor | None) -> None:
    size, gradients = a.mean.numel(), ACTIVATIONS[a.activation][1]
    programs = ceil_div(size, TILE)
    sums = partial_sums(grad_scale, programs)
    arguments = a.mean, a.var, grads, sums, a.var_scale, if_taken(a.activation, a.parameter), size, gradients
    launch(activation_bwd_kernel, programs, a.mean.device, *arguments, TILE)
    add_up(sums, grad_scale)


@triton.jit
def activated(mu: tl.tensor, v: tl.tensor, parameter: tl.tensor, MOMENTS: tl.constexpr) -> Values:
    """The moments after an activation. Both are NaN for a NaN mean or a negative variance."""
    mean, var = MOMENTS(mu, v) if parameter is None else MOMENTS(mu, v, parameter)
    valid = (mu == mu) & (v >= 0.0)
    return nan_unless(valid, mean), nan_unless(valid, tl.maximum(var, 0.0))


@triton.jit
def activation_fwd_kernel(
    mean: tl.tensor,
    var: tl.tensor,
    out_mean: tl.tensor,
    out_var: tl.tensor,
    var_scale: tl.tensor,
    parameter: tl.tensor,
    size: tl.tensor,
    MOMENTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    mu, v = load(mean + at, inside), load(var + at, inside) * load_scale(var_scale)
    y_mean, y_var = activated(mu, v, parameter, MOMENTS)
    tl.store(out_mean + at, y_mean, mask=inside)
    tl.store(out_var + at, y_var, mask=inside)


@triton.jit
def activation_bwd_kernel(
    mean: tl.tensor,
    var: tl.tensor,
    grads: Grads,
    scale_sums: tl.tensor,
    var_scale: tl.tensor,
    parameter: tl.tensor,
    size: tl.tensor,
    GRADIENTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    scale = load_scale(var_scale)
    mu, unscaled = load(mean + at, inside), load(var + at, inside)
    gm, gv = load(grads.out_mean + at, inside), load(grads.out_var + at, inside)
    v = unscaled * scale
    d = GRADIENTS(mu, v) if parameter is None else GRADIENTS(mu, v, parameter)
    mean_by_mean, mean_by_var, var_by_mean, var_by_var = d
    gm = nan_unless((mu == mu) & (v >= 0.0), gm)
    grad_v = gm * mean_by_var + gv * var_by_var
    tl.store(grads.mean + at, gm * mean_by_mean + gv * var_by_mean, mask=inside)
    tl.store(grads.var + at, grad_v * scale, mask=inside)
    if scale_sums is not None:
        tl.store(scale_sums + tl.program_id(0), tl.sum(grad_v * unscaled))
