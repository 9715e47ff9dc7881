"""The Triton kernels, as a `Backend`."""

# ruff: noqa: F401, F403

from uqkernels.backends.triton.adjoint import *
from uqkernels.backends.triton.jvp import *
from uqkernels.backends.triton.launch import DEVICE_TYPES
from uqkernels.backends.triton.moments import *
from uqkernels.backends.triton.softmax import *
