"""A GPU's rounded products: bfloat16 operands on the tensor cores, with sums in float32.

bfloat16 has the range of float32, so nothing is scaled. The functions are those of `int8.py`.
"""

import functools

import torch
from torch import Tensor

from uqkernels.backends.interface import Covariance
from uqkernels.backends.selection import active_backend, kernels


def serves(x: Tensor) -> bool:
    return (
        x.is_cuda
        and x.dtype == torch.float32
        and _has_tensor_cores(x.device)
        and active_backend(x) != "reference"
    )


def format_name() -> str:
    return "bfloat16"


def packed(matrix: Tensor, is_variance: bool) -> Tensor:
    return matrix.bfloat16()


def product(
    x: Tensor,
    weight: Tensor,
    out: Tensor,
    *,
    adds: bool = False,
    flips: Tensor | None = None,
    low_rank: tuple[Tensor, Tensor] | None = None,
) -> None:
    result = _multiply(x.reshape(1, -1, len(weight)).bfloat16(), weight[None]).view(out.shape)
    if flips is not None:
        result *= flips[:, None]
    if low_rank is not None:
        result.baddbmm_(*low_rank)
    (out.add_ if adds else out.copy_)(result)


def covariance(grads: Tensor, inputs: Tensor, weight_var: Tensor, spans: Tensor | None) -> Tensor:
    """Triton's kernel multiplies two half operands as they are."""
    out = weight_var.new_empty(grads.shape[1], len(grads), len(grads))
    operands = (x.to(torch.bfloat16, memory_format=torch.contiguous_format) for x in (grads, inputs))
    a = Covariance(
        next(operands),
        next(operands),
        weight_var.contiguous(),
        spans if spans is None else spans.contiguous(),
    )
    kernels("triton").covariance_forward(a, out)
    return out


def gram(x: Tensor, scales: Tensor) -> Tensor:
    scaled = (x * scales).bfloat16()
    return _multiply(scaled, scaled.mT)


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    return torch.bmm(a, b, out_dtype=torch.float32)


@functools.cache
def _has_tensor_cores(device: torch.device) -> bool:
    """For bfloat16, on NVIDIA's cards from Ampere on."""
    return not torch.version.hip and torch.cuda.get_device_capability(device)[0] >= 8
