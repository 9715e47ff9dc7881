"""Weight perturbations that can be drawn again, a few samples at a time."""

from torch import Tensor

from uqkernels._core import checks
from uqkernels._core.precision import widened
from uqkernels.backends.buffers import all_dense
from uqkernels.backends.interface import Backend
from uqkernels.backends.interface.moments import Noise
from uqkernels.backends.reference.moments import philox
from uqkernels.ops.fused import Outputs, fused_op


def gaussian_noise(var: Tensor, seed: int, stream: int, first_sample: int, num_samples: int) -> Tensor:
    """[num_samples, *var.shape] from N(0, var). A seed, a stream and a sample's number fix that sample."""
    checks.floating("var", var)
    return _OP(var, seed % 2**63, stream, first_sample, checks.count("num_samples", num_samples))[0]


def noise_of_rows(var: Tensor, rows: Tensor, seed: int, stream: int, first_sample: int, count: int) -> Tensor:
    """`gaussian_noise` of a matrix at its `rows` alone, whose variances `var` holds, in plain PyTorch."""
    sd = widened(var).sqrt()
    return (sd * philox.normals_of_rows(sd, rows, seed % 2**63, stream, first_sample, count)).to(var.dtype)


def _forward(backend: Backend, a: Noise) -> Outputs:
    out = a.var.new_empty((a.samples, *a.var.shape))
    backend.noise_forward(all_dense(a), out)
    return (out,)


_OP = fused_op("gaussian_noise", "noise", Noise, 1, philox.gaussian_noise, _forward)


def normals(like: Tensor, seed: int, stream: int, first: int, count: int) -> Tensor:
    """[count, *like.shape]. A seed, a stream and a sample's number fix that sample."""
    return gaussian_noise(like.new_ones(like.shape), seed, stream, first, count)
