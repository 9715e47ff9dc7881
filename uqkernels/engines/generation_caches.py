"""The key-value caches that generation keeps from one step to the next."""

from collections import deque
from collections.abc import Callable
from typing import Any

from uqkernels.engines.moments.gaussian import Gaussian
from uqkernels.tracing.caches import Caches, is_overwritten, tensors_in
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.traced import Owner, Traced

# What transformers calls the argument and the result's field. Older releases have only the second name.
_NAMES = ("cache", "past_key_values")


class RollingCaches(Caches):
    """A cache for each pass of a step, which the same pass of the next step continues.

    An engine makes the same passes in the same order at every step. So a cache holds moments, the tangents
    of the same draws, or the keys and values of one sampled model.
    """

    def __init__(self) -> None:
        self._waiting: deque[dict[str, Any]] = deque()
        self._filled: deque[dict[str, Any]] = deque()

    def advance(self) -> None:
        if self._waiting or not self._filled:
            raise TypeError("this predictor does not run its model with a cache. Pass use_cache=False.")
        self._waiting, self._filled, self.step = self._filled, deque(), self.step + 1

    def hand_over(self, trace: Owner) -> None:
        for x in tensors_in(self._waiting[0]) if self.step else ():
            if isinstance(x, Traced):
                x.owner = trace
                if isinstance(x.value, Gaussian):
                    # Its lineage would gain a link at every step. Like a layer's output, it starts afresh.
                    x.value = Gaussian(x.value.mean, x.value.var)

    def run(self, model: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        result = model(*args, **kwargs, **(self._waiting.popleft() if self.step else {}))
        name = next((name for name in _NAMES if getattr(result, name, None) is not None), None)
        if name is None:
            raise TypeError(
                f"the model returned a {type(result).__name__} without .cache or .past_key_values. "
                "Pass use_cache=False."
            )
        if any(map(is_overwritten, tensors_in(getattr(result, name)))):
            raise UnsupportedOpError("the model adds to its cache in place. Pass use_cache=False.")
        cache = {name: getattr(result, name)}
        if (encoded := getattr(result, "encoder_last_hidden_state", None)) is not None:
            cache["encoder_outputs"] = (encoded,)
        self._filled.append(cache)
        return result
