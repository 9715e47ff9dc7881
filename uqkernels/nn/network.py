"""An ordinary model as an assumed-density network."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from uqkernels.engines.moments import products
from uqkernels.engines.moments.engine import RULES, MomentsTrace
from uqkernels.engines.moments.gaussian import REGISTERED, Gaussian
from uqkernels.moments import Moments
from uqkernels.tracing.call import Call, Output, check_model
from uqkernels.tracing.rules.tables import spellings


class MomentNetwork(nn.Module):
    """Takes and returns `Moments` through an unmodified model, with gradients in its parameters and inputs.

    Call it with the model's own arguments, any of which may be `Moments`. As in `method="moments"`, the
    activations count as independent. In training mode, dropout layers draw their masks as usual. Batch
    normalization must be in evaluation mode.

    Args:
        output: maps the model's result to one tensor. The default is the result itself, or its `.logits`.
    """

    def __init__(self, model: nn.Module, *, output: Output = None) -> None:
        super().__init__()
        check_model(model, output)
        self.model, self.output, self.training = model, output, model.training

    def forward(self, *args: Any, **kwargs: Any) -> Moments:
        call = Call(self.model, args, kwargs, self.output)
        trace = MomentsTrace(self.model, {}, _RULES | REGISTERED)
        return trace.moments(call)


def _dropout(func: Callable, input: Any, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
    if not isinstance(input, Gaussian):
        return func(input, *args, **kwargs)
    mask = func(torch.ones_like(input.mean), *args, **kwargs)
    return Gaussian(input.mean * mask, input.var * mask.square(), input.lineage)


_DROPOUTS = {
    func: functools.partial(_dropout, func) for func in spellings("dropout dropout1d dropout2d dropout3d")
}
_RULES = RULES | products.rules(products.LayerContext({}, is_trained=True)) | _DROPOUTS
