"""Modules: EVE, whose activations are distributions; Bayes by Backprop, whose weights are; and moments."""

from uqkernels.nn.bayes import (
    BayesConv1d,
    BayesConv2d,
    BayesConv3d,
    BayesConvTranspose1d,
    BayesConvTranspose2d,
    BayesConvTranspose3d,
    BayesLinear,
)
from uqkernels.nn.collection import collect
from uqkernels.nn.convert import to_bayes, to_eve
from uqkernels.nn.eve import EVE, EVEFeedForward
from uqkernels.nn.network import MomentNetwork
from uqkernels.nn.variational import set_mode

__all__ = [
    "EVE",
    "BayesConv1d",
    "BayesConv2d",
    "BayesConv3d",
    "BayesConvTranspose1d",
    "BayesConvTranspose2d",
    "BayesConvTranspose3d",
    "BayesLinear",
    "EVEFeedForward",
    "MomentNetwork",
    "collect",
    "set_mode",
    "to_bayes",
    "to_eve",
]
