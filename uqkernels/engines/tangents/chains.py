"""Small linear layers and their activations, whose tangents wait until something else reads them.

One CPU kernel then takes a few rows through the whole chain, so no tangent between two layers reaches memory.
"""

from typing import Any

import torch
from torch import Tensor

from uqkernels._core.sizes import surely
from uqkernels._core.torch_internals import concrete
from uqkernels.backends.interface.chains import DenseLayer
from uqkernels.engines.tangents.dual import Dual, count_of, tangent_of
from uqkernels.ops.fused import has_cpu_kernel
from uqkernels.ops.tangents.dense_jvp import FEWEST_ROWS, dense_jvp
from uqkernels.tracing.trace import mean_of

# Up to this width, the panels of a layer's weight fit the CPU's first cache.
_WIDEST = 256
# A chain keeps the operands of all its layers in memory, so its length is limited.
_LONGEST = 4


class Chained(Dual):
    """The result of `layers`, whose input has the tangents `x_dot`, or none."""

    def __init__(self, mean: Tensor, count: int, x_dot: Tensor | None, layers: list[DenseLayer]) -> None:
        self.mean = mean
        self.count = count
        self._x_dot = x_dot
        self._layers = layers
        self._is_continued = False

    @property
    def tangent(self) -> Tensor:
        if self._layers:
            with torch.no_grad():  # As when the chain was made. It may be read after the pass.
                self._x_dot = dense_jvp(self.mean, self.count, self._x_dot, self._layers)
            self._layers = []
        assert self._x_dot is not None
        return self._x_dot

    def parts(self) -> tuple[Tensor, Tensor | None]:
        return self.tangent, None

    def continued(self) -> tuple[Tensor | None, list[DenseLayer]]:
        """The input tangents and the layers to which a linear layer that reads this value adds itself.

        Only the first reader extends the chain, as a second would compute all its layers again.
        """
        has_ended = self._is_continued or len(self._layers) == _LONGEST
        self._is_continued = True
        return (self.tangent, []) if has_ended else (self._x_dot, self._layers)

    @property
    def takes_slope(self) -> bool:
        """Whether an activation can become part of the chain's last layer."""
        return bool(self._layers) and self._layers[-1].slope is None and not self._is_continued

    def activated(self, mean: Tensor, slope: Tensor) -> "Chained":
        *earlier, last = self._layers
        self._is_continued = True
        return Chained(mean, self.count, self._x_dot, [*earlier, last._replace(slope=slope)])


def linear(mean: Tensor, input: Any, weight: Any, bias: Any) -> Chained | None:
    """`F.linear`, whose result is `mean`, if the kernel suits it."""
    x, w = mean_of(input), mean_of(weight)
    outputs, inputs = map(concrete, w.shape)
    is_narrow = 0 < outputs <= _WIDEST and 0 < inputs <= _WIDEST
    if not is_narrow or surely(mean.numel() < FEWEST_ROWS * outputs):
        return None
    if any(t.dtype != torch.float32 for t in (mean, x, w)) or not has_cpu_kernel(mean, x, w):
        return None
    if isinstance(input, Chained):
        x_dot, layers = input.continued()
    else:
        x_dot, layers = tangent_of(input), []
    # The model may write to a certain tensor before the chain is read.
    x, w = (t.mean if isinstance(t, Dual) else t.clone() for t in (input, weight))
    weight_dot = tangent_of(weight)
    layer = DenseLayer(w, weight_dot, tangent_of(bias), None if weight_dot is None else x, None)
    return Chained(mean, count_of(input, weight, bias), x_dot, [*layers, layer])
