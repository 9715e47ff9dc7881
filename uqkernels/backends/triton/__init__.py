"""The Triton kernels, as a `Backend`."""

# ruff: noqa: F401

from uqkernels.backends.blocked_attention import attention_backward
from uqkernels.backends.triton.activations import activation_backward, activation_forward
from uqkernels.backends.triton.adjoint import covariance_forward, gram_forward, squares_forward
from uqkernels.backends.triton.attention import attention_forward
from uqkernels.backends.triton.jvp import activation_jvp, norm_jvp, softmax_jvp
from uqkernels.backends.triton.launch import DEVICE_TYPES
from uqkernels.backends.triton.linear import linear_forward
from uqkernels.backends.triton.noise import noise_forward
from uqkernels.backends.triton.norms import norm_backward, norm_forward
from uqkernels.backends.triton.pooled import pooled_activation, pooled_norm, pooled_sums, square_sums
from uqkernels.backends.triton.reparam import reparam_backward, reparam_forward
from uqkernels.backends.triton.softmax import softmax_sums
