"""The forms in which a Gaussian over parameters is held."""
