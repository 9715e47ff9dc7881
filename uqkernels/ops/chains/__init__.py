"""The CPU kernels that take gradients back through several steps at once."""
