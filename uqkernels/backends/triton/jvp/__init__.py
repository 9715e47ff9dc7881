"""Jacobian-vector products of single layers, and their backward passes."""

# ruff: noqa: F401

from uqkernels.backends.triton.jvp.attention import attention_jvp, attention_jvp_backward
from uqkernels.backends.triton.jvp.rows import activation_jvp, norm_jvp, softmax_jvp
from uqkernels.backends.triton.jvp.rows_backward import (
    activation_jvp_backward,
    norm_jvp_backward,
    norm_vjp,
    softmax_jvp_backward,
)
