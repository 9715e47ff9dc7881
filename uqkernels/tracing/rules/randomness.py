"""The functions that draw random numbers, which a trace must see on certain tensors too."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from uqkernels.ops.reparam import reparam_kl
from uqkernels.tracing.rules.tables import spellings


@torch.overrides.wrap_torch_function(lambda mean, log_var, bounds: (mean, log_var))
def gaussian_draw(mean: Tensor, log_var: Tensor, bounds: tuple[float, float] | None) -> Tensor:
    """A draw from N(mean, exp(log_var)) as one call, whose noise an engine may carry instead of drawing."""
    return reparam_kl(mean, log_var, log_var_bounds=bounds)[0]


def _always(*_: Any, **__: Any) -> bool:
    return True


def _given(position: int, name: str) -> Callable[..., bool]:
    """Whether that argument is true or above zero."""
    return lambda *args, **kwargs: bool(args[position] if len(args) > position else kwargs.get(name))


def _drops(input: Tensor, p: float, train: bool | None) -> bool:
    return p > 0 and train is not False


# Whether a call with these arguments draws. The dropouts of torch.nn.functional are composites.
DRAWS: dict[Callable, Callable[..., bool]] = {
    **dict.fromkeys(
        spellings("rand randn randint rand_like randn_like randint_like randperm normal bernoulli")
        + spellings("multinomial poisson binomial gumbel_softmax normal_ uniform_ bernoulli_ random_")
        + spellings("exponential_ geometric_ cauchy_ log_normal_"),
        _always,
    ),
    **dict.fromkeys(spellings("rrelu rrelu_"), _given(3, "training")),
    **dict.fromkeys(
        spellings("native_dropout dropout_ feature_dropout feature_dropout_")
        + spellings("alpha_dropout_ feature_alpha_dropout_"),
        _drops,
    ),
    **dict.fromkeys(
        spellings("fractional_max_pool2d fractional_max_pool2d_with_indices")
        + spellings("fractional_max_pool3d fractional_max_pool3d_with_indices"),
        lambda *_, _random_samples=None, **__: _random_samples is None,
    ),
    F.scaled_dot_product_attention: _given(4, "dropout_p"),
    gaussian_draw: _always,
}
