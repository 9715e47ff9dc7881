"""The softmax of Gaussian logits, and the steps of the method "margin"."""

from uqkernels.backends.triton.softmax.gaussian import sigmoid_statistics, softmax_statistics
from uqkernels.backends.triton.softmax.margin import margin_covariance, margin_directions
from uqkernels.backends.triton.softmax.sums import softmax_sums

__all__ = [
    "margin_covariance",
    "margin_directions",
    "sigmoid_statistics",
    "softmax_statistics",
    "softmax_sums",
]
