"""The kernels that a backend provides, and the operands of each op, in one module for each family.

An op's `torch.library` schema is made from its operands here. Exported programs hold the schemas, so no field
may change its name, its type or its place. Tensors come first.
"""

from typing import Protocol

from uqkernels.backends.interface.adjoint import AdjointKernels
from uqkernels.backends.interface.chains import ChainKernels
from uqkernels.backends.interface.moments import MomentKernels
from uqkernels.backends.interface.softmax import SoftmaxKernels
from uqkernels.backends.interface.tangents import TangentKernels


class Backend(MomentKernels, TangentKernels, ChainKernels, SoftmaxKernels, AdjointKernels, Protocol):
    """A module of kernels. Each fills outputs that its op has allocated. Tensors are dense, unless noted."""

    DEVICE_TYPES: tuple[str, ...]
