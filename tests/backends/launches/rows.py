import torch

import uqkernels as uq
from tests.backends.launches import backward, tensors
from uqkernels.ops.tangents.jvp import norm_vjp


def typical():
    for width in 768, 20_480:
        weight, bias, weight_var, bias_var = tensors(4, width)
        uncertain = {"weight_var": weight_var, "bias_var": bias_var, "var_scale": tensors(1)[0]}
        backward(uq.layer_norm_moments(*tensors(2, 32, width), width, weight, bias, **uncertain))
    backward(uq.rms_norm_moments(*tensors(2, 32, 768), 768))
    x, x_dot = torch.zeros(32, 768), torch.zeros(2, 32, 768)
    uq.layer_norm_jvp(x, x_dot, 768, x[0], x[0], weight_dot=x_dot[:, 0], bias_dot=x_dot[:, 0])
    uq.softmax_jvp(x, x_dot)
    norm_vjp(x, x_dot, x[0], 1e-5, centered=True)


def edges():
    for width in 1, 3:
        (x,) = tensors(1, 1, width, dtype=torch.float16)
        backward(uq.layer_norm_moments(x, x, width, x[0]))
        uq.rms_norm_jvp(x.detach(), x.detach()[None], width)
        norm_vjp(x.detach(), x.detach()[None], None, 1e-5, centered=False)
        uq.softmax_jvp(x.detach(), x.detach()[None])
