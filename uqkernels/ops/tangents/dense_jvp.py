"""The tangents of a chain of small linear layers, in one CPU kernel that keeps them in the first cache."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from uqkernels.backends.interface.chains import DenseJvp, DenseLayer
from uqkernels.backends.selection import kernels
from uqkernels.ops.adaptive import AdaptiveOp
from uqkernels.ops.fused import Outputs, runs_natively

# Fewer rows would leave the kernel's vectors empty.
FEWEST_ROWS = 24


def dense_jvp(y: Tensor, count: int, x_dot: Tensor | None, layers: Sequence[DenseLayer]) -> Tensor:
    """The `count` tangents of y, the result of the `layers`. `x_dot` are those of their input, if any."""
    return _DENSE_JVP(DenseJvp(y, x_dot, [x for layer in layers for x in layer], count))[0]


def _dense_jvp(a: DenseJvp) -> Outputs:
    size = len(DenseLayer.__annotations__)
    operands: Sequence[Any] = a.layers
    layers = [DenseLayer(*operands[first : first + size]) for first in range(0, len(operands), size)]
    if runs_natively("chains", a.y, a.x_dot, *a.layers) and a.y.numel() >= FEWEST_ROWS * a.y.shape[-1]:
        (out,) = _blank(a)
        kernels("cpu").dense_jvp(a.x_dot, layers, out.view(a.samples, -1, out.shape[-1]))
        return (out,)

    h = None if a.x_dot is None else a.x_dot.reshape(a.samples, -1, a.x_dot.shape[-1])
    for weight, weight_dot, bias_dot, x, slope in layers:
        terms = [] if h is None else [h @ weight.T]
        if weight_dot is not None and x is not None:
            terms.append(x.reshape(-1, x.shape[-1]) @ weight_dot.mT)
        if bias_dot is not None:
            terms.append(bias_dot[:, None])
        h = sum(terms[1:], terms[0])
        if slope is not None:
            h = h * slope.reshape(-1, slope.shape[-1])
    assert h is not None
    return (h.reshape(a.samples, *a.y.shape),)


def _blank(a: DenseJvp) -> Outputs:
    return (a.y.new_empty(a.samples, *a.y.shape),)


_DENSE_JVP = AdaptiveOp("dense_jvp", DenseJvp, 1, _dense_jvp, _blank)
