"""Bayes by Backprop for GPT-2's linear layer. Only a model that has one loads this file."""

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from uqkernels.backends.reference.moments.linear import Convolve
from uqkernels.moments import Moments
from uqkernels.nn.bayes import BayesLayer
from uqkernels.ops.moments.linear import linear_moments


class BayesGPT2Linear(BayesLayer, Conv1D):
    """The `Conv1D` of transformers, a linear layer whose weight is [in, out], with Gaussian weights."""

    nf: int
    __repr__ = nn.Module.__repr__

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        assert bias is not None
        return torch.addmm(bias, x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], self.nf)

    def _moments(
        self, product: Convolve, x: Tensor, x_var: Tensor | None, weight_var: Tensor, bias_var: Tensor | None
    ) -> Moments:
        return linear_moments(x, x_var, self.weight.T, self.bias, weight_var=weight_var.T, bias_var=bias_var)

    def extra_repr(self) -> str:
        return f"nf={self.nf}, nx={self.nx}{super().extra_repr()}"
