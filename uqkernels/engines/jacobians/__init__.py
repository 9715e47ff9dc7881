"""A model's Jacobian in its uncertain parameters, on one batch."""
