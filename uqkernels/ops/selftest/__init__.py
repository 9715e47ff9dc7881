"""What each family of kernels must reproduce before it is trusted: the reference, over several real tiles."""

from uqkernels.ops.selftest import adjoint, chains, moments, softmax, tangents  # noqa: F401
