import torch

import uqkernels as uq
from tests.backends.launches import backward, tensors
from uqkernels.backends import triton as backend
from uqkernels.backends.interface.moments import Activation, Grads
from uqkernels.backends.interface.tangents import ActivationJvp


def typical():
    """Straight from the table, so that a new activation is covered."""
    x, x_dot = torch.zeros(32, 768), torch.zeros(2, 32, 768)
    for name in backend.formulas.ACTIVATIONS:
        backend.activation_forward(Activation(x, x, None, name), x, x)
        backend.activation_backward(Activation(x, x, None, name), Grads(x, x, x, x), None)
        backend.activation_jvp(ActivationJvp(x, x_dot, x_dot[:, 0], name), x, x_dot)
    backward(uq.relu_moments(x.bfloat16(), x, var_scale=tensors(1)[0]))


def edges():
    for width in 1, 3:
        (x,) = tensors(1, 1, width, dtype=torch.float16)
        backward(uq.relu_moments(x, x))
        uq.relu_jvp(x.detach(), x.detach()[None], bias_dot=x.detach())
