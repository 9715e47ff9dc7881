"""The Python state that a forward pass may read, and whether it has changed."""
