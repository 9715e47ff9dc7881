import torch

import uqkernels as uq
from tests.backends.launches import backward, tensors
from uqkernels.ops.noise import gaussian_noise


def typical():
    backward(uq.reparam_kl(*tensors(2, 32, 768)))
    backward(uq.reparam_kl(*tensors(2, 32, 768), num_samples=2, diagnostics=True))
    mean, log_var, center, spread = tensors(4, 32, 768)
    backward(uq.reparam_kl(mean, log_var, prior_mean=center, prior_log_var=spread))
    gaussian_noise(torch.zeros(32, 768), 1, 2, 0, 2)


def edges():
    for width in 1, 3:
        (x,) = tensors(1, 1, width, dtype=torch.float16)
        backward(uq.reparam_kl(x, x, diagnostics=True))
        uq.reparam_kl(x, x, num_samples=0)
        gaussian_noise(x.detach(), 2**62, 0, 0, 1)
