"""Whether an output is probabilities, and of which logits. Steps are judged by what they make of probes."""

import contextlib
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels._core.torch_internals import is_fake
from uqkernels.tracing.tape import Link, Step, value_of
from uqkernels.tracing.traced import Deferred

_TOLERANCE = 2e-4
# A clamp after the ending may reach this far in from 0 and from 1.
_CLAMP = 0.05

_NO_DISTRIBUTION = (
    'the output is probabilities that do not sum to 1, as after a sigmoid, but likelihood="classification" '
    'needs logits or one distribution. For independent labels use likelihood="multilabel". Otherwise give '
    "the logits, or normalize the probabilities, with output=."
)


class Ending(NamedTuple):
    """How to get logits from a chain that ends in probabilities.

    Attributes:
        start: the link that holds the logits times `sign`. With None there are none, so a logarithm is taken.
        dim: the dimension that sums to 1, or None for independent labels.
        objection: why the output cannot be read at all.
    """

    start: int | None = None
    sign: int = 1
    dim: int | None = None
    objection: str | None = None

    def logits(self, chain: Sequence[Link], output: Tensor) -> Tensor:
        """In the layout of `output`, which is the chain's last tensor."""
        if error := chain[-1 if self.start is None else self.start].step.error:
            raise error
        if self.objection:
            return output
        if self.start is None:
            output = widened(output)
            limits = torch.finfo(output.dtype)
            return output.logit(limits.eps) if self.dim is None else (output + limits.tiny**0.5).log()
        logits = chain[self.start].value
        assert logits is not None
        for link in chain[self.start + 1 :]:
            logits = link.step.moved(logits) if link.step.is_move else logits
        return logits if self.sign == 1 else -logits


def spelling(chain: Sequence[Link]) -> Hashable:
    """Two chains of one model with the same spelling have the same ending."""

    def numbers(step: Step) -> tuple:
        args, kwargs = ((), {}) if step.is_move else step.arguments
        return tuple(x for x in (*args, *kwargs.values()) if isinstance(x, (int, float)))

    return tuple((x.step.func, len(x.step.shape), x.is_intact, numbers(x.step)) for x in chain)


def may_be_probabilities(chain: Sequence[Link], output: Tensor) -> bool:
    """Or their logarithms. This spares most models the probes."""
    if not chain[0].step.parents and all(x.step.is_move for x in chain[1:]):
        return False
    values = value_of(output)
    is_unknown = chain[-1].step.error or isinstance(getattr(output, "value", None), Deferred)
    if is_unknown or is_fake(values) or values.is_meta or not values.numel():
        return True
    low, high = map(float, values.detach().aminmax())
    return not (high > 1.01 or (high > 0.01 and low < -0.01))


def find_ending(chain: Sequence[Link], is_softmax: bool) -> Ending | None:
    """The earliest logits of a softmax or else of a sigmoid. None if the output is no probabilities."""
    steps = _ancestors(chain[-1].step)
    with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        for start, link in enumerate(chain[:-1]):
            if link.is_intact and (ending := _from_logits(chain, start, steps, is_softmax)):
                return ending
        with contextlib.suppress(RuntimeError, TypeError, IndexError):  # A step that cannot run on a probe.
            return _without_logits(steps, is_softmax)
    return None


def _from_logits(chain: Sequence[Link], start: int, steps: list[Step], is_softmax: bool) -> Ending | None:
    first, shape = chain[start].step, chain[-1].step.shape
    links = [x.step for x in chain[start:]]
    if any(not b.is_move and a.shape != b.shape for a, b in itertools.pairwise(links)):
        return None
    dims = _dims(shape) if is_softmax else [None]
    readings = itertools.product((False, True), (1, -1), dims)
    endings = [(Ending(start, sign, dim), is_log) for is_log, sign, dim in readings]
    for _ in range(math.ceil(16 / max(math.prod(shape), 1))):
        probes = {first: 3 * torch.randn(first.shape)}
        try:
            output = _replayed(steps, probes)
        except (RuntimeError, TypeError, IndexError):
            return None
        if output is None:
            return None
        logits = probes[first]
        for step in links[1:]:
            logits = step.on_probes({step.parents[0]: logits}) if step.is_move else logits
        endings = [
            (x, is_log) for x, is_log in endings if _agrees(output.exp() if is_log else output, logits, x)
        ]
        if not endings:
            return None
    return endings[0][0]


def _agrees(probs: Tensor, logits: Tensor, ending: Ending) -> bool:
    if not probs.numel():
        return False
    logits = ending.sign * logits
    expected = logits.sigmoid() if ending.dim is None else logits.softmax(ending.dim)
    low, high = min(float(probs.min()), _CLAMP), max(float(probs.max()), 1 - _CLAMP)
    return torch.allclose(probs.float(), expected.clamp(low, high).float(), _TOLERANCE, _TOLERANCE)


def _without_logits(steps: list[Step], is_softmax: bool) -> Ending | None:
    """Probabilities stay probabilities whatever the layers give, and logits that lie in [0, 1] do not."""
    starts = [x for x in steps if x.func is None or not x.parents]
    outputs = [
        _replayed(steps, {x: shift + spread * torch.randn(x.shape) for x in starts})
        for shift, spread in ((0, 8), (-12, 1), (12, 1))
    ]
    probs = torch.stack([x for x in outputs if x is not None]).float()
    low, high = map(float, probs.aminmax())
    if not -_TOLERANCE <= low <= high <= 1 + _TOLERANCE:
        return None
    for dim in _dims(steps[-1].shape) if is_softmax else ():
        if ((probs.sum(dim) - 1).abs() < 0.01).all():
            return Ending(dim=dim)
    is_squashed = any(word in step.name for step in steps for word in ("softmax", "sigmoid", "exp"))
    if not is_squashed or (low > _CLAMP and high - low < 0.5):
        return None
    return Ending(objection=_NO_DISTRIBUTION if is_softmax else None)


def _replayed(steps: list[Step], probes: dict[Step, Tensor]) -> Tensor | None:
    """The last of the `steps`, or None if it needs more than the `probes`."""
    probes = dict(probes)
    for step in steps:
        if step not in probes and step.parents and all(x in probes for x in step.parents):
            probes[step] = step.on_probes(probes)
    return probes.get(steps[-1])


def _ancestors(last: Step) -> list[Step]:
    """With `last`, in the order in which they ran."""
    seen, waiting = {last}, [last]
    while waiting:
        step = waiting.pop()
        new = set(step.parents) - seen if step.func else set()
        seen |= new
        waiting += new
    return sorted(seen, key=lambda x: x.order)


def _dims(shape: tuple[int, ...]) -> list[int | None]:
    """Those that could hold classes, from the last. The first of several holds the examples."""
    return [dim for dim in range(-1, -max(len(shape), 2), -1) if shape and shape[dim] > 1]
