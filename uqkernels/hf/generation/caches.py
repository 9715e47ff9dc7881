"""The caches that generation keeps from one step to the next."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from uqkernels.engines.moments.gaussian import Gaussian
from uqkernels.hf.caches import Caches, is_overwritten, tensors_in, with_tensors
from uqkernels.tracing.traced import Owner, Traced


class RollingCaches(Caches):
    """A cache for each pass of a step, which the same pass of the next step continues.

    An engine makes the same passes in the same order at every step. So a cache holds moments, the tangents
    of the same draws, or the keys and values of one sampled model.

    Attributes:
        pasts: the caches that the passes of the next step take, in their order.
    """

    def __init__(self, callers: Sequence[Callable]) -> None:
        """Each of the `callers` serves one member of an ensemble, or the one model.

        It takes the model, the call's arguments and a cache or None, and returns the output and the same.
        """
        self._callers = itertools.cycle(callers)
        self._filled: list[Any] = []
        self.pasts: list[Any] = []

    def restart(self, pasts: list[Any]) -> None:
        """The next step takes these caches, whatever has become of the last one."""
        self.pasts, self._filled = pasts, []

    def advance(self) -> None:
        if self.pasts:
            raise TypeError("this predictor does not run its model with a cache. Pass use_cache=False.")
        self.pasts, self._filled = self._filled, []
        self.step += 1

    def hand_over(self, trace: Owner) -> None:
        for x in tensors_in(self.pasts[0]) if self.pasts else ():
            if isinstance(x, Traced):
                x.owner = trace
                if isinstance(x.value, Gaussian):
                    # Its lineage would gain a link at every step. Like a layer's output, it starts afresh.
                    x.value = Gaussian(x.value.mean, x.value.var)

    def run(self, model: Callable, args: tuple, kwargs: dict[str, Any]) -> Any:
        cache = self.pasts.pop(0) if self.pasts else None
        output, cache = next(self._callers)(model, *args, cache)
        if any(map(_needs_its_trace, tensors_in(cache))):
            cache = with_tensors(cache, _standalone)
        if cache is not None:
            self._filled.append(cache)
        return output


def _needs_its_trace(x: Tensor) -> bool:
    """Whether `x` was written in place, as a recurrent state is, so that only this trace knows its value."""
    return x.memory.writes > 0 if isinstance(x, Traced) else is_overwritten(x)


def _standalone(x: Tensor) -> Tensor:
    if not _needs_its_trace(x):
        return x
    traced: Any = x.detach()
    return Traced(traced.owner, traced.read())
