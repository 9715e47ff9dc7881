"""An ordinary model as an assumed-density network."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from uqkernels.engines.moments import activations, products
from uqkernels.engines.moments.engine import RULES, MomentsTrace
from uqkernels.engines.moments.gaussian import REGISTERED, Gaussian
from uqkernels.moments import Moments
from uqkernels.tracing.call import Call, Output, check_model
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.rules.tables import spellings
from uqkernels.tracing.tree import ModelTree


class MomentNetwork(nn.Module):
    """Takes and returns `Moments` through an unmodified model, with gradients in its parameters and inputs.

    Call it with the model's own arguments, any of which may be `Moments`. As in `method="moments"`, the
    activations count as independent. In training mode, dropout layers draw their masks as usual, and batch
    normalization takes the batch's expected statistics and updates its running ones.

    Args:
        output: maps the model's result to one tensor. The default is the result itself, or its `.logits`.
    """

    # Kept from call to call, so that the model's replica is built once.
    _tree: ModelTree | None = None

    def __init__(self, model: nn.Module, *, output: Output = None) -> None:
        super().__init__()
        check_model(model, output)
        self.model, self.output, self.training = model, output, model.training

    def forward(self, *args: Any, **kwargs: Any) -> Moments:
        tree = self._tree
        if tree is None or tree.model is not self.model or not tree.is_current():
            tree = self._tree = ModelTree(self.model, keeps_modes=True, shares_buffers=True)
        try:
            trace = MomentsTrace(self.model, {}, _RULES | REGISTERED if REGISTERED else _RULES)
            return trace.moments(Call(tree, args, kwargs, self.output))
        except UnsupportedOpError as error:
            error.args = (_with_training_remedies(str(error)),)
            raise

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_tree": None}


def _with_training_remedies(message: str) -> str:
    """The rules name a Predictor's remedies, and a Predictor gives its model's parameters no gradients."""
    message = message.replace("model.eval() first", ".eval() on that layer alone, which still trains")
    return re.sub(r'se method="\w+"', "se the plain model on inputs drawn by uqkernels.reparam_kl", message)


def _dropout(func: Callable, input: Any, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
    if not isinstance(input, Gaussian):
        return func(input, *args, **kwargs)
    mask = func(torch.ones_like(input.mean), *args, **kwargs)
    return Gaussian(input.mean * mask, input.var * mask.square(), input.lineage)


_DROPOUTS = {
    func: functools.partial(_dropout, func) for func in spellings("dropout dropout1d dropout2d dropout3d")
}
_RULES = RULES | products.rules(products.LayerContext({}, is_trained=True)) | _DROPOUTS
_RULES[F.batch_norm] = activations.batch_norm
