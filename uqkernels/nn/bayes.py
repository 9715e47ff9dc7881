"""Bayes by Backprop: layers with an independent Gaussian posterior on each weight and bias.

`weight` and `bias` are the means, so an ordinary layer's state loads into them under the same names.
"""

import functools
import math
from abc import ABC, abstractmethod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels._core.checks import mean_and_var
from uqkernels._core.precision import variance_dtype
from uqkernels.backends.reference.moments.linear import Convolve
from uqkernels.moments import Moments
from uqkernels.nn.variational import Variational, check_variances
from uqkernels.ops.moments.factors import layer_moments
from uqkernels.ops.moments.linear import linear_moments
from uqkernels.ops.reparam import reparam_kl

_TRANSPOSED = {1: F.conv_transpose1d, 2: F.conv_transpose2d, 3: F.conv_transpose3d}


class BayesLayer(Variational, ABC):
    """Adds a posterior to the torch layer that follows it among a class's bases."""

    weight: Tensor
    bias: Any
    weight_log_var: Tensor
    bias_log_var: Any

    local_reparam: bool

    def __init__(
        self,
        *args: Any,
        prior_var: float = 1.0,
        initial_var: float = 1e-5,
        local_reparam: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        add_posterior(self, prior_var, initial_var, local_reparam)

    def reset_parameters(self) -> None:
        super().reset_parameters()  # type: ignore[misc]
        if hasattr(self, "weight_log_var"):  # The torch layer's constructor calls this before they exist.
            for _, log_var in self.gaussians():
                nn.init.constant_(log_var, math.log(self.initial_var))

    def gaussians(self) -> list[tuple[Tensor, Tensor]]:
        """The mean and the log variance of the weight, then those of the bias if there is one."""
        weight = self.weight, self.weight_log_var
        return [weight] if self.bias is None else [weight, (self.bias, self.bias_log_var)]

    def forward(self, input: Tensor | Moments) -> Any:
        return self._emit(self._product, *self._split(input))

    def _emit(self, product: Convolve, x: Tensor, x_var: Tensor | None) -> Any:
        """The layer's output in its current mode."""
        if self.mode == "mean":
            return product(x, self.weight, self.bias)
        if self.mode == "sample" and not self.local_reparam:
            weight, *bias = (self._sample(mean, log_var) for mean, log_var in self.gaussians())
            return product(x, weight, bias[0] if bias else None)
        weight_var, *bias_var = (log_var.to(variance_dtype(log_var)).exp() for _, log_var in self.gaussians())
        output = self._moments(product, x, x_var, weight_var, bias_var[0] if bias_var else None)
        if self.mode == "moments":
            return output
        # Without a bias, a zero input has zero variance, where the logarithm has no gradient.
        return self._sample(output.mean, output.var.clamp_min(torch.finfo(output.var.dtype).tiny).log())

    def _sample(self, mean: Tensor, log_var: Tensor) -> Tensor:
        # As one long row: the last dimension of a convolution's weight is too short to fill a vector.
        return reparam_kl(mean.flatten(), log_var.flatten(), stream=self._stream())[0].view(mean.shape)

    @abstractmethod
    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The ordinary layer, with these parameters."""

    @abstractmethod
    def _moments(
        self, product: Convolve, x: Tensor, x_var: Tensor | None, weight_var: Tensor, bias_var: Tensor | None
    ) -> Moments:
        """The exact moments of each output, for independent inputs and parameters."""

    def extra_repr(self) -> str:
        options = f"prior_var={self.prior_var}, local_reparam={self.local_reparam}, mode={self.mode!r}"
        return f"{super().extra_repr()}, {options}"


class BayesLinear(BayesLayer, nn.Linear):
    """An `nn.Linear` with Gaussian weights. It takes the same arguments, and these keywords:

    `weight` and `bias` are the means, beside `weight_log_var` and `bias_log_var`. Weight decay pulls a log
    variance toward 0, so exempt those two from it. A layer that is called twice draws twice.

    Args:
        prior_var: the variance of each weight's prior, whose mean is 0.
        initial_var: the posterior's variance before training.
        local_reparam: draw each output from its own Gaussian, where the default draws one weight for the
            whole batch. Gradients are less noisy, for the price of a second product. Tokens and pixels
            then no longer share their noise.
    """

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def _moments(
        self, product: Convolve, x: Tensor, x_var: Tensor | None, weight_var: Tensor, bias_var: Tensor | None
    ) -> Moments:
        return linear_moments(x, x_var, self.weight, self.bias, weight_var=weight_var, bias_var=bias_var)


class BayesConvolution(BayesLayer):
    """With `local_reparam`, each output has its exact distribution, but pixels do not share their noise."""

    padding_mode: Any
    _conv_forward: Any

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._conv_forward(x, weight, bias)

    def _moments(
        self, product: Convolve, x: Tensor, x_var: Tensor | None, weight_var: Tensor, bias_var: Tensor | None
    ) -> Moments:
        if x_var is not None:
            if self.padding_mode != "zeros":
                raise ValueError(
                    f"padding_mode={self.padding_mode!r} repeats pixels, so an uncertain input has no moments"
                )
            x, x_var = mean_and_var(x, x_var)
        return layer_moments(x, x_var, self.weight, self.bias, weight_var, bias_var, product)


class BayesTransposedConvolution(BayesConvolution):
    _output_padding: Any
    kernel_size: Any
    stride: Any
    padding: Any
    dilation: Any
    groups: int

    def forward(self, input: Tensor | Moments, output_size: list[int] | None = None) -> Any:
        return self._emit(functools.partial(self._product, output_size=output_size), *self._split(input))

    def _product(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, output_size: list[int] | None = None
    ) -> Tensor:
        stride, padding, kernel, dilation = self.stride, self.padding, self.kernel_size, self.dilation
        extra = self._output_padding(x, output_size, stride, padding, kernel, len(kernel), dilation)
        return _TRANSPOSED[len(kernel)](x, weight, bias, stride, padding, extra, self.groups, dilation)


class BayesConv1d(BayesConvolution, nn.Conv1d):
    """An `nn.Conv1d` with Gaussian weights. It also takes the keywords of `BayesLinear`."""


class BayesConv2d(BayesConvolution, nn.Conv2d):
    """An `nn.Conv2d` with Gaussian weights. It also takes the keywords of `BayesLinear`."""


class BayesConv3d(BayesConvolution, nn.Conv3d):
    """An `nn.Conv3d` with Gaussian weights. It also takes the keywords of `BayesLinear`."""


class BayesConvTranspose1d(BayesTransposedConvolution, nn.ConvTranspose1d):
    """An `nn.ConvTranspose1d` with Gaussian weights. It also takes the keywords of `BayesLinear`."""


class BayesConvTranspose2d(BayesTransposedConvolution, nn.ConvTranspose2d):
    """An `nn.ConvTranspose2d` with Gaussian weights. It also takes the keywords of `BayesLinear`."""


class BayesConvTranspose3d(BayesTransposedConvolution, nn.ConvTranspose3d):
    """An `nn.ConvTranspose3d` with Gaussian weights. It also takes the keywords of `BayesLinear`."""


def add_posterior(layer: BayesLayer, prior_var: float, initial_var: float, local_reparam: bool) -> None:
    check_variances(prior_var, initial_var)
    layer.prior_var, layer.initial_var = float(prior_var), float(initial_var)
    layer.local_reparam = local_reparam
    for name, mean in (("weight_log_var", layer.weight), ("bias_log_var", layer.bias)):
        log_var = None if mean is None else torch.full_like(mean, math.log(initial_var))
        layer.register_parameter(name, None if log_var is None else nn.Parameter(log_var, mean.requires_grad))
