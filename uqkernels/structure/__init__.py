"""What one recorded call says of a model: what its output means, and which layer gives it."""
