"""EVE, the Elemental Variational Expanse of the paper "The neuron is the distribution".

    q(z | h) = N(μ(h), diag σ²(h))          z = μ + σε          output = g(z, h)

One product gives μ and log σ² side by side, and one kernel reads both halves where they lie.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels._core.precision import variance_dtype
from uqkernels.moments import Moments
from uqkernels.nn.tape import this_thread
from uqkernels.nn.variational import Variational, check_variances
from uqkernels.ops.moments.activations import (
    gelu_moments,
    relu_moments,
    sigmoid_moments,
    silu_moments,
    tanh_moments,
)
from uqkernels.ops.moments.linear import linear_moments
from uqkernels.ops.reparam import reparam_kl
from uqkernels.tracing.overrides import OVERRIDES
from uqkernels.tracing.rules.randomness import gaussian_draw

_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[..., Moments]]] = {
    "relu": (F.relu, relu_moments),
    "gelu": (F.gelu, gelu_moments),
    "gelu_tanh": (
        functools.partial(F.gelu, approximate="tanh"),
        functools.partial(gelu_moments, approximate="tanh"),
    ),
    "silu": (F.silu, silu_moments),
    "tanh": (torch.tanh, tanh_moments),
    "sigmoid": (torch.sigmoid, sigmoid_moments),
}


class EVE(Variational):
    """A linear layer whose outputs are Gaussian, with a mean and a variance that both depend on the input.

    `weight` and `bias` have 2 × `out_features` rows: those of the mean, then those of the log variance.

    Args:
        g: a function or module of the latent z and the input h, which gives the output. The default is z.
            The "moments" mode calls `g.moments(z, h)` instead, with z as a `Moments`.
        prior_var: the variance of each unit's prior, whose mean is 0.
        initial_var: the posterior's variance, for every input, before training.
        log_var_bounds: (low, high) clamps the log variance. It must enclose that of `initial_var`, since a
            clamped value gets no gradient.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        g: Callable[[Tensor, Tensor], Tensor] | None = None,
        *,
        prior_var: float = 1.0,
        initial_var: float = 1e-2,
        log_var_bounds: tuple[float, float] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_variances(prior_var, initial_var)
        self.prior_var, self.initial_var = float(prior_var), float(initial_var)
        for name, size in (("in_features", in_features), ("out_features", out_features)):
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"{name} must be a positive integer, not {size!r}")
        if g is not None and not callable(g):
            raise TypeError(f"g must be callable or None, not {type(g).__name__}")
        if log_var_bounds is not None and not log_var_bounds[0] < math.log(initial_var) < log_var_bounds[1]:
            raise ValueError(
                f"log_var_bounds {log_var_bounds} must enclose log(initial_var), which is "
                f"{math.log(initial_var):.3g}: a clamped variance gets no gradient"
            )
        self.in_features, self.out_features = in_features, out_features
        self.log_var_bounds = log_var_bounds
        self.g: Any = g
        self.weight = nn.Parameter(torch.empty(2 * out_features, in_features, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(2 * out_features, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The mean starts as an `nn.Linear` does, and the variance at `initial_var`."""
        bound, units = self.in_features**-0.5, self.out_features
        nn.init.uniform_(self.weight[:units], -bound, bound)
        nn.init.uniform_(self.bias[:units], -bound, bound)
        nn.init.zeros_(self.weight[units:])
        nn.init.constant_(self.bias[units:], math.log(self.initial_var))

    def forward(self, input: Tensor | Moments) -> Any:
        h, h_var = self._split(input)
        if self.mode != "moments":
            z = self._latent(h)
            return z if self.g is None else self.g(z, h)
        latent = self._latent_moments(h, h_var)
        if self.g is not None and not hasattr(self.g, "moments"):
            raise TypeError('g needs a method moments(z, h) that returns a Moments, to run in "moments" mode')
        return latent if self.g is None else self.g.moments(latent, input)

    def _latent(self, h: Tensor) -> Tensor:
        if self.mode != "sample":
            return self._latent_mean(h)
        mean, log_var = F.linear(h, self.weight, self.bias).chunk(2, -1)
        z, *terms = self._reparam_kl(mean, log_var, None)
        this_thread.tape.record(self, *terms)
        return z

    def _latent_for_engines(self, h: Tensor) -> Tensor:
        """`_latent` without the KL, and with the draw as one call."""
        if self.mode == "mean":
            return F.linear(h, self.weight[: self.out_features], self.bias[: self.out_features])
        mean, log_var = F.linear(h, self.weight, self.bias).chunk(2, -1)
        return gaussian_draw(mean, log_var, self.log_var_bounds)

    def _latent_mean(self, h: Tensor) -> Tensor:
        units = self.out_features
        tape = this_thread.tape
        mean = F.linear(h, self.weight[:units], self.bias[:units])
        # With gradients on, this may be a checkpoint's replay, which must repeat every op of the first pass.
        if tape.recording or torch.is_grad_enabled():
            log_var = F.linear(h, self.weight[units:], self.bias[units:])
            tape.record(self, *self._reparam_kl(mean, log_var, 0)[1:])
            return mean.clone()  # The KL's backward needs the mean, and the caller may write to it.
        return mean

    def _latent_moments(self, h: Tensor, h_var: Tensor | None) -> Moments:
        """Exact for a Gaussian h: Var z = Var μ + E σ², and log E σ² = E l + ½ Var l for l = log σ²."""
        if h_var is not None and self.log_var_bounds is not None:
            raise ValueError("an EVE with log_var_bounds has no moments for an uncertain input")
        projection = linear_moments(h, h_var, self.weight, self.bias)
        mean, log_var = projection.mean.chunk(2, -1)
        var_of_mean, var_of_log_var = projection.var.to(variance_dtype(mean)).chunk(2, -1)
        log_var = log_var + var_of_log_var / 2
        _, kl, *diagnostics = self._reparam_kl(mean, log_var, 0)
        # These two terms make it the KL's expectation over h.
        kl = kl + (var_of_mean / (2 * self.prior_var) + var_of_log_var / 4).sum(-1)
        this_thread.tape.record(self, kl, *diagnostics)
        if self.log_var_bounds is not None:
            log_var = log_var.clamp(*self.log_var_bounds)
        return Moments(mean.contiguous(), var_of_mean + log_var.exp())

    def _reparam_kl(self, mean: Tensor, log_var: Tensor, num_samples: int | None) -> tuple[Any, ...]:
        band = this_thread.tape.band
        options: dict[str, Any] = {} if band is None else {"diagnostics": True, "band": band}
        return reparam_kl(
            mean,
            log_var,
            num_samples=num_samples,
            stream=self._stream(),
            prior_var=self.prior_var,
            log_var_bounds=self.log_var_bounds,
            **options,
        )

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, prior_var={self.prior_var}, mode={self.mode!r}"


OVERRIDES[EVE] = "_latent", EVE._latent_for_engines


class EVEFeedForward(nn.Module):
    """A Transformer's feed-forward block with Gaussian hidden units: `down(dropout(activation(eve(x))))`.

    Args:
        activation: "relu", "gelu", "gelu_tanh", "silu", "tanh" or "sigmoid".
        prior_var, initial_var, log_var_bounds: as in `EVE`.
    """

    def __init__(
        self,
        features: int,
        hidden_features: int,
        activation: str = "gelu",
        dropout: float = 0.0,
        *,
        prior_var: float = 1.0,
        initial_var: float = 1e-2,
        log_var_bounds: tuple[float, float] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(_ACTIVATIONS)}, not {activation!r}")
        self.activation = activation
        self.eve = EVE(
            features,
            hidden_features,
            prior_var=prior_var,
            initial_var=initial_var,
            log_var_bounds=log_var_bounds,
            device=device,
            dtype=dtype,
        )
        self.dropout = nn.Dropout(dropout)
        self.down = nn.Linear(hidden_features, features, device=device, dtype=dtype)

    def forward(self, input: Tensor | Moments) -> Any:
        activation, activation_moments = _ACTIVATIONS[self.activation]
        z = self.eve(input)
        if not isinstance(z, Moments):
            return self.down(self.dropout(activation(z)))
        mean, var = activation_moments(*z)
        p = self.dropout.p if self.dropout.training else 0
        if p == 1:
            mean, var = 0 * mean, 0 * var
        elif p > 0:
            var = (var + p * mean.to(var.dtype).square()) / (1 - p)
        if isinstance(self.down, Variational):
            return self.down(Moments(mean, var))
        return linear_moments(mean, var, self.down.weight, self.down.bias)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"
