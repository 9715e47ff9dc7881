"""Passes that are part of a training step: the model may draw noise, and the results may have a graph.

No engine has a rule for noise. So the noise is drawn here, as ordinary tensors, before the engine's trace
sees the call. Dropout is then a product with a constant, which a value shares with all its derivatives.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from uqkernels._core import torch_internals
from uqkernels._core.trees import find
from uqkernels.backends.reference.jvp import written_out_attention
from uqkernels.ops.tangents.autograd_internals import in_function_forward, saved_tensor_hooks
from uqkernels.tracing.call import Call, Output
from uqkernels.tracing.rules.composites import RANDOM, multi_head_attention
from uqkernels.tracing.rules.randomness import DRAWS
from uqkernels.tracing.rules.recurrent import RECURRENT, has_dropout
from uqkernels.tracing.rules.tables import getters, spellings
from uqkernels.tracing.traced import Traced
from uqkernels.tracing.tree import ModelTree

(_REQUIRES_GRAD,) = getters("requires_grad")
_ALPHA_DROPOUTS = frozenset(spellings("alpha_dropout feature_alpha_dropout"))
_FACTORIES = frozenset(spellings("rand randn randint randperm"))
_LIKES = frozenset(spellings("rand_like randn_like randint_like"))
_FILLS = frozenset(spellings("bernoulli_ normal_ uniform_"))
_PLAIN_DRAWS = _FACTORIES | _LIKES | _FILLS | frozenset(spellings("bernoulli"))
_RECURRENT_LAYERS = frozenset({torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu})


class TrainingCall(Call):
    """A call whose modules stay in the mode that they are in. All its passes get the noise of the first."""

    def __init__(self, model: nn.Module, args: Any, kwargs: Mapping[str, Any] | None, output: Output) -> None:
        super().__init__(ModelTree(model, keeps_modes=True), args, kwargs, output)
        self._may_draw = any(module.training for module in self.tree.modules)
        self._draws: list[Any] = []

    def run(self, replica: nn.Module, inputs: Mapping[int, Tensor], *, repeats: bool = False) -> Tensor:
        graph = _Graph() if torch.is_grad_enabled() else nullcontext()
        with graph, _Noise(self._draws) if self._may_draw else nullcontext():
            return super().run(replica, inputs, repeats=repeats)


class _Graph(TorchFunctionMode):
    """Keeps the graph whole where torch would leave its backward pass to the model's own code.

    An `autograd.Function` records nothing of its forward, and a checkpoint would run its part again. Neither
    knows of the derivatives that the engine carries, so the calls within them are recorded as any other.
    """

    def __init__(self) -> None:
        super().__init__()
        self._hooks = saved_tensor_hooks()

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _REQUIRES_GRAD and type(args[0]) is Traced:
            # Code that is told otherwise goes on to hook the gradient, which a stand-in cannot offer.
            return func(*args) and args[0].is_leaf
        is_hidden = in_function_forward() and not torch_internals.sets_grad_mode(func)
        if not is_hidden and saved_tensor_hooks() == self._hooks:
            return func(*args, **kwargs or {})
        with torch.enable_grad() if is_hidden else nullcontext(), self._callers_hooks():
            return func(*args, **kwargs or {})

    def _callers_hooks(self) -> AbstractContextManager:
        if saved_tensor_hooks() == self._hooks:
            return nullcontext()
        return torch.autograd.graph.saved_tensors_hooks(*self._hooks or (Tensor.detach, lambda x: x))


class _Noise(TorchFunctionMode):
    """Draws a pass's noise. It takes the `draws` of an earlier pass in their order, and adds any new ones."""

    def __init__(self, draws: list[Any]) -> None:
        super().__init__()
        self._draws = draws
        self._taken = 0

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in RANDOM:
            return self._dropout(func, *args, **kwargs)
        if func in _PLAIN_DRAWS:
            return self._plain_draw(func, args, kwargs)
        if (steps := _steps_with_dropout(func, args, kwargs)) is None:
            return func(*args, **kwargs)
        with self:
            return steps()

    def _draw(self, draw: Callable[[], Any]) -> Any:
        if self._taken == len(self._draws):
            with torch_internals.unobserved():
                self._draws.append(draw())
        self._taken += 1
        return self._draws[self._taken - 1]

    def _dropout(
        self,
        func: Callable,
        input: Tensor,
        p: float,
        training: bool = True,
        inplace: bool = False,
        train: bool = True,
    ) -> Tensor:
        if p == 0 or not (training and train):
            return input
        ones = torch.ones_like(input)
        if func not in _ALPHA_DROPOUTS:
            mask = self._draw(lambda: func(ones, p, True))
            return input.mul_(mask) if inplace else input * mask

        def affine() -> tuple[Tensor, Tensor]:
            with torch.random.fork_rng(
                [] if ones.is_cpu else [ones.device]
            ):  # Both calls drop the same units.
                shift = func(torch.zeros_like(ones), p, True)
            return func(ones, p, True) - shift, shift

        mask, shift = self._draw(affine)
        return input.mul_(mask).add_(shift) if inplace else input * mask + shift

    def _plain_draw(self, func: Callable, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        """Such as a residual branch's stochastic depth. The trace refuses a draw that reads its values."""
        if func in _LIKES and args:
            args = torch.empty_like(args[0]), *args[1:]
        if find(Traced, (args, kwargs)) or "out" in kwargs:
            return func(*args, **kwargs)
        if func in _FILLS:
            return args[0].copy_(self._draw(lambda: func(torch.empty_like(args[0]), *args[1:], **kwargs)))
        if func in _FACTORIES:  # The default device is a mode, which `_draw` switches off.
            kwargs = {"device": torch.empty(0).device, **kwargs}
        return self._draw(lambda: func(*args, **kwargs)).clone()


def _steps_with_dropout(func: Callable, args: tuple, kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """For a layer that is one call and has active dropout inside: that call, written with `F.dropout`."""
    if func is F.scaled_dot_product_attention and DRAWS[func](*args, **kwargs):
        return lambda: written_out_attention(*args, **kwargs)
    if func is F.multi_head_attention_forward and kwargs["training"] and args[10] > 0:
        return lambda: multi_head_attention(*args, **kwargs, may_drop=True)
    if func in _RECURRENT_LAYERS and has_dropout(*args[1:]):
        return lambda: RECURRENT[func](*args, may_drop=True)
    return None
