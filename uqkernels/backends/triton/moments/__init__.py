"""Gaussian moments of layers, and draws of latents."""

# ruff: noqa: F401

from uqkernels.backends.blocked_attention import attention_backward
from uqkernels.backends.triton.moments.activations import activation_backward, activation_forward
from uqkernels.backends.triton.moments.attention import attention_forward
from uqkernels.backends.triton.moments.linear import (
    factors_backward,
    factors_forward,
    linear_backward,
    linear_forward,
)
from uqkernels.backends.triton.moments.noise import noise_forward
from uqkernels.backends.triton.moments.norms import norm_backward, norm_forward
from uqkernels.backends.triton.moments.pooled import pooled_activation, pooled_norm, pooled_sums, square_sums
from uqkernels.backends.triton.moments.reparam import reparam_backward, reparam_forward
