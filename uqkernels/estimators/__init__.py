"""Each way to estimate the distribution of a model's output, written once for all forms."""
