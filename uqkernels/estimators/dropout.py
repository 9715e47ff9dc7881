"""A model with its dropout turned on, whether that is a layer or a function, and the rest left as it is."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from uqkernels.tracing.replica import replicate
from uqkernels.tracing.rules.composites import RANDOM

DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout, nn.FeatureAlphaDropout)
_NO_DROPOUT = "model has no dropout with a rate above zero"


class WithDropout(nn.Module):
    """Holds a replica, so the model keeps its own mode."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = replicate(model, may_draw=True)
        self.training = model.training
        self._has_rate = any(map(_has_rate, model.modules()))
        for module in self.model.modules():
            # Attention layers read their dropout's rate, and apply it if they themselves are training.
            module.training |= any(map(_has_rate, (module, *module.children())))

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        with _Dropping() as dropping:
            result = self.model(*args, **kwargs)
            if self._has_rate or dropping.has_dropped:
                return result
            # The dropout may stand under `if self.training`. A new replica protects the model's buffers.
            for module in filter(_may_hide_dropout, self.model.modules()):
                module.training = True
            result = replicate(self.model, may_draw=True)(*args, **kwargs)
        if not dropping.has_dropped:
            raise ValueError(_NO_DROPOUT)
        return result


class _Dropping(TorchFunctionMode):
    """Runs each dropout function as in training, and batch normalization on its running statistics."""

    has_dropped = False

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in RANDOM:
            # The functions of `F` arrive with `training=`. Those of `torch` take `train`, maybe by position.
            kwargs["training" if "training" in kwargs else "train"] = True
            args = args[:2]
            self.has_dropped |= bool((args[1] if len(args) > 1 else kwargs["p"]) > 0)
        elif func is F.scaled_dot_product_attention:
            self.has_dropped |= bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
        elif func is F.batch_norm and args[1] is not None:
            kwargs["training"] = False
        return func(*args, **kwargs)


def check_may_drop(model: nn.Module) -> None:
    """Refuses a model that has no dropout, where that shows without running it."""
    if not any(_has_rate(x) or _may_hide_dropout(x) for x in model.modules()):
        raise ValueError(_NO_DROPOUT)


def _has_rate(module: nn.Module) -> bool:
    if isinstance(module, DROPOUTS):
        return module.p > 0
    return any("dropout" in name and isinstance(x, float) and x > 0 for name, x in vars(module).items())


def _may_hide_dropout(module: nn.Module) -> bool:
    """Whether it has code of its own, and is no norm that would learn from the batch in training mode."""
    is_torchs = type(module).__module__.startswith("torch.")
    return not is_torchs and not getattr(module, "track_running_stats", False)
