"""The C++ kernels, as a `Backend`."""

# ruff: noqa: F403

from uqkernels.backends.cpu.adjoint import *
from uqkernels.backends.cpu.chains import *
from uqkernels.backends.cpu.moments import *
from uqkernels.backends.cpu.softmax import *
from uqkernels.backends.cpu.tangents import *

DEVICE_TYPES = ("cpu",)
