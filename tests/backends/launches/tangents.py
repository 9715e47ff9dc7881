import torch

import uqkernels as uq
from tests.backends.launches import backward, tensors


def typical():
    (x,), (x_dot,) = tensors(1, 32, 768), tensors(1, 2, 32, 768)
    backward(uq.gelu_jvp(x, x_dot, bias_dot=x_dot[:, 0]))
    backward(uq.layer_norm_jvp(x, x_dot, 768, x[0], x[0], weight_dot=x_dot[:, 0], bias_dot=x_dot[:, 0]))
    backward(uq.softmax_jvp(x, x_dot))


def edges():
    for width in 1, 4099:
        (x,) = tensors(1, 1, width, dtype=torch.float16)
        backward(uq.leaky_relu_jvp(x, x.detach()[None]))
        backward(uq.rms_norm_jvp(x, x[None], width, x[0]))
        backward(uq.softmax_jvp(x, x[None]))
