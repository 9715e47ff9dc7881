"""Whether an output is probabilities, and of which logits.

An output is probabilities if it lies from 0 to 1 whatever the model's last layers give. Logits that only
happen to lie there do not. So the steps after those layers are judged by what they make of random numbers.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from uqkernels._core.precision import widened
from uqkernels._core.torch_internals import is_fake
from uqkernels._core.trees import find
from uqkernels.structure import probes
from uqkernels.structure.constants import known_values, value_of
from uqkernels.structure.products import PRODUCTS
from uqkernels.structure.record import Chain
from uqkernels.structure.steps import Step
from uqkernels.tracing.errors import UnsupportedOpError
from uqkernels.tracing.traced import Deferred

_TOLERANCE = 2e-4
# A clamp after a softmax or a sigmoid may reach this far in from 0 and from 1.
_CLAMP = 0.05
# A label's probability can come at least this near to 0 or to 1.
_NEAR = 0.15
# What a step raises if it cannot run on a probe.
_CANNOT_RUN = (RuntimeError, TypeError, IndexError, ValueError)

_REMEDY = (
    "If they are probabilities, pass their logits with output=. If they are logits, say so with "
    "output=lambda y: y.softmax(-1), or y.sigmoid() for labels: that ending is left off again."
)
_NO_DISTRIBUTION = (
    'the outputs always lie from 0 to 1 but do not sum to 1, as after a sigmoid, and "classification" '
    f'needs logits or one distribution. For independent labels use likelihood="multilabel". {_REMEDY}'
)
_UNKNOWN = f"the outputs lie from 0 to 1, and the model's last steps do not show what they are. {_REMEDY}"
_NO_RULE = (
    "the output is probabilities that have no logits inside the model, such as a mixture or a probit, and "
    'this method cannot take their logarithm. Use method="auto".'
)
_NEEDS_VALUES = (
    "whether the output is logits or probabilities depends on a tensor whose values are unknown in a trace, "
    "such as one that the model fills in place. Keep it in a buffer, or call the Predictor once first."
)


class Ending(NamedTuple):
    """How to get logits from a chain that ends in probabilities.

    Attributes:
        start: the link that, times `scale`, gives the logits. With None, they are computed from the output.
        dim: the dimension that sums to 1, or None for independent labels.
        is_log: whether the output is the logarithm of the probabilities.
        objection: why the output cannot be read at all.
    """

    start: int | None = None
    scale: int = 1
    dim: int | None = None
    is_log: bool = False
    objection: str | None = None

    def logits(self, chain: Chain, output: Tensor) -> Tensor:
        """In the layout of `output`, which is the chain's last tensor."""
        error = chain[-1 if self.start is None else self.start].step.error
        if error:
            raise error
        if self.objection:
            return output
        if self.start is None:
            try:
                return self._inverted(output)
            except UnsupportedOpError as refusal:
                raise UnsupportedOpError(_NO_RULE) from refusal
        logits = chain[self.start].value
        assert logits is not None
        for link in chain[self.start + 1 :]:
            logits = link.step.applied(logits) if link.step.is_move else logits
        return logits if self.scale == 1 else self.scale * logits

    def first_functions(self, chain: Chain) -> frozenset[Callable]:
        """Those that were applied to the logits themselves."""
        if self.start is None:
            return frozenset()
        logits = chain[self.start].step
        return frozenset(x.func for x in probes.ancestors(chain[-1].step) if x.func and logits in x.parents)

    def _inverted(self, output: Tensor) -> Tensor:
        """The logarithm of a distribution, or the log-odds of labels. Both stay finite at 0 and at 1."""
        own = torch.finfo(output.dtype)
        output = widened(output)
        wide = torch.finfo(output.dtype)
        # The slope of the logarithm, 1 / p, must fit the model's dtype, and its square the wide one.
        least = max(own.tiny, wide.tiny**0.5)
        if self.dim is not None:
            return output.clamp_min(least).log()
        if not self.is_log:
            return output.logit(max(least, wide.eps))
        log_yes = output.clamp(math.log(wide.tiny), -least)
        return log_yes - (-log_yes.expm1()).log()


def spelling(chain: Chain) -> Hashable:
    """Two chains of one model with the same spelling have the same ending."""

    def numbers(step: Step) -> tuple:
        args, kwargs = ((), {}) if step.is_move else step.arguments
        return tuple(x for x in (*args, *kwargs.values()) if isinstance(x, (int, float)))

    return tuple((x.step.func, len(x.step.shape), x.is_intact, numbers(x.step)) for x in chain)


def find_ending(chain: Chain, output: Tensor, is_softmax: bool) -> Ending | None:
    """How to read an output as a softmax, or else as sigmoids. None if it is no probabilities."""
    last = chain[-1].step
    values = _values(output, last)
    # Most outputs show at once that they are neither probabilities nor their logarithms.
    if values is not None and not (_lies_in(values, -0.01, 1.01) or _lies_in(values, -math.inf, 0.01)):
        return None
    if not all(last.shape):
        return None
    if ending := find_logits(chain, is_softmax):
        return ending
    if last.func is None and last.value is None:  # Native code made it.
        return _by_values(values, is_softmax)
    try:
        with _probing():
            _follow_mixtures(last)
            if not _depends_on_unknowns(last):
                return _by_construction(last, is_softmax)
    except _CANNOT_RUN:
        return _by_values(values, is_softmax)
    raise ValueError(_NEEDS_VALUES)


def find_logits(chain: Chain, is_softmax: bool) -> Ending | None:
    """The ending that starts at the earliest link of which the output is a softmax, or else a sigmoid."""
    if not all(chain[-1].step.shape):
        return None
    with _probing():
        for start, link in enumerate(chain[:-1]):
            if link.is_intact and (ending := _from_logits(chain, start, is_softmax)):
                return ending
    return None


def was_found_by_format_2(ending: Ending, last: Step) -> bool:
    """Whether the release that wrote format 2 knew this ending. It took the others for logits."""
    if ending.start is not None:
        return abs(ending.scale) == 1
    steps = probes.ancestors(last)
    has_mixing_matrix = any(x.func in PRODUCTS and x.parents and find(Tensor, x.arguments) for x in steps)
    is_squashed = any(word in x.name for x in steps for word in ("softmax", "sigmoid", "exp"))
    return not (ending.is_log or has_mixing_matrix) and (ending.dim is not None or is_squashed)


@contextlib.contextmanager
def _probing() -> Iterator[None]:
    """The same random numbers each time, with no effect on the user's generator."""
    with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False), torch.no_grad():
        torch.default_generator.manual_seed(0)
        yield


def _values(output: Tensor, step: Step) -> Tensor | None:
    """The output's values, unless they are unknown."""
    values = value_of(output)
    is_unknown = step.error or isinstance(getattr(output, "value", None), Deferred)
    return None if is_unknown or is_fake(values) or values.is_meta else values.detach()


def _from_logits(chain: Chain, start: int, is_softmax: bool) -> Ending | None:
    """The ending, if the output is a softmax or a sigmoid of the link `start`."""
    first, last = chain[start].step, chain[-1].step
    links = [x.step for x in chain[start:]]
    steps = probes.ancestors(last)
    if any(not b.is_move and a.shape != b.shape for a, b in itertools.pairwise(links)):
        return None
    dims = probes.class_dims(last.shape) if is_softmax else [None]
    # A scale of 2 is that of (tanh(z) + 1) / 2.
    readings = itertools.product((1, -1, 2, -2), dims, (False, True))
    endings = [Ending(start, *reading) for reading in readings]
    # Each try rules some of them out. A tiny output takes several, so that none is left by chance.
    for _ in range(math.ceil(16 / math.prod(last.shape))):
        logits = 3 * torch.randn(first.shape, dtype=torch.float32)
        try:
            output = probes.replayed(steps, {first: logits})
        except _CANNOT_RUN:
            return None
        if output is None:
            return None
        for step in links[1:]:
            logits = step.on_probes({step.parents[0]: logits}) if step.is_move else logits
        endings = [x for x in endings if _agrees(output, logits, x)]
        if not endings:
            return None
    return endings[0]


def _agrees(output: Tensor, logits: Tensor, ending: Ending) -> bool:
    """Whether `output` is what this `ending` makes of `logits`, apart from a clamp near 0 and 1."""
    probs = output.exp() if ending.is_log else output
    logits = ending.scale * logits
    expected = logits.sigmoid() if ending.dim is None else logits.softmax(ending.dim)
    low, high = min(float(probs.min()), _CLAMP), max(float(probs.max()), 1 - _CLAMP)
    return torch.allclose(probs, expected.clamp(low, high), _TOLERANCE, _TOLERANCE)


def _by_construction(last: Step, is_softmax: bool) -> Ending | None:
    """The ending of probabilities that have no logits, such as a mixture or a probit."""
    if not last.parents:
        return None
    if bounds := _bounds(probes.extremes(last)):
        if is_softmax:
            dim = probes.summing_dim(last)
            return Ending(objection=_NO_DISTRIBUTION) if dim is None else Ending(dim=dim)
        return Ending() if bounds[0] < _NEAR or bounds[1] > 1 - _NEAR else Ending(objection=_UNKNOWN)
    if is_softmax:  # The logarithms of a distribution serve as its logits.
        return None
    # Minus a distance is never positive either, but it does not level off at 0.
    bounds = _bounds(x.exp() for x in probes.extremes(last))
    return Ending(is_log=True) if bounds and bounds[1] > 1 - _NEAR else None


def _by_values(values: Tensor | None, is_softmax: bool) -> Ending | None:
    """For steps that cannot be probed: an output that looks like probabilities is not taken for logits."""
    if values is None or not _lies_in(values, 0, 1):
        return None
    is_distribution = any(probes.sums_to_one(values, dim) for dim in probes.class_dims(values.shape))
    return Ending(objection=_UNKNOWN) if is_distribution or not is_softmax else None


def _follow_mixtures(last: Step) -> None:
    """Gives parents to each product before `last` that only sums or averages probabilities.

    The record takes every product with a fixed matrix for a layer, also `softmax(z) @ groups`.
    """
    for step in probes.ancestors(last):
        if step.parents or step.func not in PRODUCTS:
            continue
        operands, weights = find(Step, step.arguments), find(Tensor, step.arguments)
        if not operands or not weights or any(map(_is_learned, weights)):
            continue
        for operand in operands:
            _follow_mixtures(operand)
        if all(_bounds(probes.extremes(x)) for x in operands):
            step.parents = operands
            if _is_mixture(step):
                continue
        step.parents = []
        step.forget_operands()


def _is_learned(weight: Tensor) -> bool:
    """Whether its least element is a negative fraction, as in no matrix that sums, averages or subtracts."""
    values = known_values(weight)
    if values is None or values.layout is not torch.strided:
        return False
    least = float(values.min())
    return least < 0 and not least.is_integer()


def _is_mixture(product: Step) -> bool:
    """Whether a product of values from 0 to 1 sums or averages them.

    A layer after sigmoid units does not, even if its weights are so small that it stays from 0 to 1.
    """
    if _has_unknown_constant(product):
        return True  # It may. If that matters, `find_ending` raises.
    takes_distribution = any(probes.summing_dim(x) is not None for x in product.parents)
    bounds = _bounds(probes.extremes(product))
    return bounds is not None and (takes_distribution or bounds[1] > 1 - _TOLERANCE)


def _depends_on_unknowns(last: Step) -> bool:
    """Whether some step combines probabilities with a tensor whose values are unknown."""
    for step in probes.ancestors(last):
        computed = [x for x in step.parents if x.value is None]
        is_open = computed and not step.is_move and _has_unknown_constant(step)
        if is_open and all(_bounds(probes.extremes(x)) for x in computed):
            return True
    return False


def _has_unknown_constant(step: Step) -> bool:
    constants = find(Tensor, step.arguments) + [x.value for x in step.parents if x.value is not None]
    return any(value_of(x).is_floating_point() and known_values(x) is None for x in constants)


def _bounds(outcomes: Iterable[Tensor]) -> tuple[float, float] | None:
    """The least and the greatest element, if all lie from 0 to 1. NaN is passed over."""
    low, high = 1.0, 0.0
    for outcome in outcomes:
        least, greatest = map(float, outcome.nan_to_num(0.5).aminmax())
        if least < -_TOLERANCE or greatest > 1 + _TOLERANCE:
            return None
        low, high = min(low, least), max(high, greatest)
    return low, high


def _lies_in(values: Tensor, low: float, high: float) -> bool:
    return not ((values < low) | (values > high)).any()
