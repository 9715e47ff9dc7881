import torch

from uqkernels.backends import triton as backend
from uqkernels.ops.moments import pooled


def operands(rows, width, dtype=torch.float32):
    x, gains = torch.zeros(rows, width), torch.zeros(3, width)
    return x.to(dtype), pooled.OuterVariance(x, torch.zeros(rows, 2), gains), gains[:2]


def each_kernel(mean, outer, shares):
    row, scale = mean[0], torch.ones(())
    pooled.square_sums(mean)
    pooled.pooled_activation(mean, outer, None, scale, "relu")
    pooled.pooled_norm(mean, outer, shares, row, row, row, row, scale, 1e-5, True)


def typical():
    mean, outer, shares = operands(32, 3072)
    for name in backend.formulas.ACTIVATIONS:
        pooled.pooled_activation(mean, outer._replace(var=None), shares, None, name)
    each_kernel(*operands(32, 768))
    mean, outer, _ = operands(32, 20_480, torch.bfloat16)
    pooled.pooled_norm(mean, outer._replace(var=None), None, *[None] * 5, 1e-5, False)


def edges():
    for width in 1, 3:
        each_kernel(*operands(1, width, torch.float16))
