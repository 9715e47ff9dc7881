"""The Python state that a forward pass may read, and whether it has changed."""

from uqkernels.tracing.state.model import ModelState as ModelState
