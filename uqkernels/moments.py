"""The value that every moment op takes and returns."""

from typing import NamedTuple

import torch

from uqkernels._core import torch_internals


class Moments(NamedTuple):
    """The mean and the variance of independent Gaussian values, element by element."""

    mean: torch.Tensor
    var: torch.Tensor


torch_internals.name_for_export(Moments, "uqkernels.Moments")
