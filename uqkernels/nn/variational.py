"""What every variational layer has: a mode, a prior, and inputs that may be uncertain."""

import math
from typing import Literal, TypeVar, get_args

import torch.distributed as dist
from torch import Tensor, nn

from uqkernels.moments import Moments
from uqkernels.tracing.call import check_model

Mode = Literal["sample", "mean", "moments"]
Model = TypeVar("Model", bound=nn.Module)


class Variational(nn.Module):
    """A layer with a diagonal Gaussian posterior, and the prior N(0, `prior_var`)."""

    mode: Mode = "sample"
    prior_var: float
    initial_var: float
    host_needs_tensors: bool

    def _stream(self) -> int:
        """Ranks that share a seed must not train on the same noise. In evaluation they agree."""
        return dist.get_rank() if self.training and dist.is_available() and dist.is_initialized() else 0

    def _split(self, input: Tensor | Moments) -> tuple[Tensor, Tensor | None]:
        """The input's mean, and its variance if it has one."""
        if not isinstance(input, Moments):
            return input, None
        if self.mode != "moments":
            raise TypeError(
                f"input is a Moments, but this {type(self).__name__} is in {self.mode!r} mode. "
                'Call set_mode(model, "moments") first.'
            )
        return input


def set_mode(model: Model, mode: Mode) -> Model:
    """Choose what each variational layer of `model` emits, and return `model`.

    `train()` and `eval()` do not change the mode.

    In "moments" mode, an EVE's KL is its expectation over an uncertain input, and its diagnostics describe
    N(E μ, E σ²). Such an input is refused by an EVE with `log_var_bounds`, and by a convolution whose padding
    repeats pixels.

    Args:
        mode: "sample" draws on every call, and is the mode of a new layer. "mean" uses the posterior's mean.
            With "moments", each layer takes a tensor or a `Moments`, and returns a `Moments`.
    """
    if mode not in get_args(Mode):
        raise ValueError(f'mode must be "sample", "mean" or "moments", not {mode!r}')
    layers = variational_layers(model)
    for path, layer in layers.items():
        if mode == "moments" and getattr(layer, "host_needs_tensors", False):
            raise ValueError(
                f'mode cannot be "moments": the Transformer around {path!r} cannot take a Moments. '
                'Leave it in "sample" mode, and use Predictor(model, method="moments").'
            )
    for layer in layers.values():
        layer.mode = mode
    return model


def variational_layers(model: nn.Module) -> dict[str, Variational]:
    """By path, each layer once."""
    check_model(model, None)
    layers = {path: module for path, module in model.named_modules() if isinstance(module, Variational)}
    if not layers:
        raise ValueError("model has no variational layers. Add some, or convert it with to_eve or to_bayes.")
    return layers


def check_variances(prior_var: float, initial_var: float) -> None:
    check_positive("prior_var", prior_var)
    check_positive("initial_var", initial_var)


def check_positive(name: str, x: object) -> None:
    if not isinstance(x, int | float):
        raise TypeError(f"{name} must be a number, not {type(x).__name__}")
    if not 0 < x < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {x}")
