import torch

import uqkernels as uq


def typical():
    x = torch.zeros(768, 768)
    for mean, activation in (x, "gelu"), (x.bfloat16(), None):
        uq.linear_moments(mean, x, mean, mean[0], weight_var=x, bias_var=x[0], activation=activation)
    images, weight = (torch.zeros(8, 8, 3, 3, requires_grad=True) for _ in range(2))
    for var, weight_var in (images, weight), (images, None), (None, weight):
        uq.conv2d_moments(images, var, weight, weight_var=weight_var).var.sum().backward()


def edges():
    one, odd = torch.zeros(1, 1, dtype=torch.float16), torch.zeros(3, 3)
    uq.linear_moments(one, None, one, one[0], weight_var=one[0, 0], activation="relu")
    uq.linear_moments(odd.T, odd, odd)
