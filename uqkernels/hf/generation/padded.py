"""Steps of decoding whose shapes stay the same, so that one step's ops can be recorded and replayed.

The sequences, their mask and their cache are padded on the left, as a short prompt is in a batch. Each step
adds one position on the right, and drops one of padding. It is then a pure function of plain tensors.
"""

import copy
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels.engines import registry
from uqkernels.engines.tangents.dual import Dual
from uqkernels.estimators.pipeline import Pipeline
from uqkernels.hf.adapters import needs_whole_sequence
from uqkernels.hf.caches import is_cache, tensors_in
from uqkernels.hf.generation.passes import Passes
from uqkernels.hf.generation.plan import Plan
from uqkernels.hf.generation.steps import Past, TransformersStep
from uqkernels.hf.generation.writing import Text
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.prediction import Prediction
from uqkernels.serving.replay.replayer import Replayer
from uqkernels.structure.readout import Reading
from uqkernels.tracing.replica import writes_buffers
from uqkernels.tracing.traced import Memory, Traced

# The shortest padded cache. Each length is recorded anew, and each position of padding is copied and read.
_SHORTEST = 32
# The elements of the largest padded cache. Copying a larger one takes longer than tracing does, and a step
# that is to stay pure must hold two of them.
_LARGEST = 1 << 27

# Keys or values, [B, heads, positions, features], and then their tangents if they are uncertain.
Entry = tuple[Tensor, ...]


class PaddedPast(NamedTuple):
    """What the passes of a step leave for the next one.

    Attributes:
        mask, positions: they cover the cached tokens and the next one, along their last dimension.
        entries: for each pass and each layer, the keys and the values.
    """

    mask: Tensor
    positions: Tensor
    entries: list[list[tuple[Entry, ...]]]

    def padded(self, count: int) -> "PaddedPast":
        """With `count` more positions of padding, or with fewer if it is negative."""

        def pad(x: Tensor, dim: int) -> Tensor:
            if count <= 0:
                return x.narrow(dim, -count, x.shape[dim] + count)
            return F.pad(x, (0, 0) * (-1 - dim) + (count, 0)).contiguous()

        def pad_layer(layer: tuple[Entry, ...]) -> tuple[Entry, ...]:
            return tuple(tuple(pad(x, -2) for x in entry) for entry in layer)

        entries = [list(map(pad_layer, layers)) for layers in self.entries]
        return PaddedPast(pad(self.mask, -1), pad(self.positions, -1), entries)


class PaddedSteps:
    """Continues some `Passes` a token at a time. `can_pad` says which can be continued."""

    def __init__(self, passes: Passes, plan: Plan, replayer: Replayer) -> None:
        self._passes, self._replayer = passes, replayer
        pasts: list[Past] = passes.caches.pasts
        length, arguments, _ = pasts[0]
        self._cache_name = _cache_name(pasts[0])
        self._blank_cache = _with_contents(arguments[self._cache_name], None)
        self._settings = {name: x for name, x in arguments.items() if not _holds_tensors(x)}
        # Transformers may leave out a mask that hides nothing.
        mask = F.pad(plan.step.mask, (0, length + 1 - plan.step.mask.shape[1]), value=1)
        self._past = PaddedPast(mask, arguments["position_ids"], self._entries(pasts))
        self._padding = 0
        passes.caches.restart([])

    def follow(self, text: Text) -> Prediction | None:
        """For the text's one step. After None, the `Passes` are ready to take that step themselves."""
        # One position of padding always stays, as a model may take another way on a mask that hides nothing.
        if self._padding < 2:
            length = self._past.mask.shape[1]
            longer = _next_length(length + 1)
            if sum(x.numel() for x in tensors_in(self._past)) * longer > _LARGEST * length:
                self._hand_back()
                return None
            self._past = self._past.padded(longer - length)
            self._padding += longer - length
        sequences = F.pad(text.sequences[:, :-1], (self._padding - 1, 0))
        try:
            estimate, reading, past = self._replayer(self._step, (sequences, self._past, self._settings))
            prediction = self._passes.checked(estimate, reading, text, is_exact=False)
        except Exception:
            # With padding, a model may give other logits, or fail in any way. A real fault will come again.
            self._hand_back()
            return None
        self._past, self._padding = past, self._padding - 1
        return prediction

    def _hand_back(self) -> None:
        self._passes.caches.restart(self._pasts(self._past.padded(-self._padding), self._settings))

    def _step(
        self, sequences: Tensor, past: PaddedPast, settings: dict[str, Any]
    ) -> tuple[Estimate, Reading, PaddedPast]:
        self._passes.caches.restart(self._pasts(past.padded(-1), settings))
        # A summary of the draws is no plain tensor. The draws of one token are small beside their cache.
        estimate, reading = self._passes.estimate(sequences, 1, keeps_draws=True)
        pasts = self._passes.caches.pasts
        self._passes.caches.restart([])
        mask, positions = (pasts[0].arguments[name] for name in ("attention_mask", "position_ids"))
        return estimate, reading, PaddedPast(mask, positions, self._entries(pasts))

    def _entries(self, pasts: list[Past]) -> list[list[tuple[Entry, ...]]]:
        caches = (past.arguments[self._cache_name] for past in pasts)
        return [[(_entry(x.keys), _entry(x.values)) for x in cache.layers] for cache in caches]

    def _pasts(self, past: PaddedPast, settings: dict[str, Any]) -> list[Past]:
        """The inverse of `_entries`."""
        arguments = settings | {"attention_mask": past.mask, "position_ids": past.positions}
        caches = (_with_contents(self._blank_cache, layers) for layers in past.entries)
        return [Past(past.mask.shape[1] - 1, arguments | {self._cache_name: x}) for x in caches]


def can_pad(passes: Passes, plan: Plan) -> bool:
    """After a pass: whether the model keeps only a key and a value for each token, and is told positions."""
    step, pasts = plan.step, passes.caches.pasts
    if not isinstance(step, TransformersStep) or step.is_recurrent or not pasts or not plan.prompt.is_cpu:
        return False
    # A record would hold this call's own copies of the buffers that a pass may write to.
    if needs_whole_sequence(plan.model) or any(map(writes_buffers, plan.model.modules())):
        return False
    from transformers import DynamicCache, DynamicLayer

    length, arguments, _ = pasts[0]
    name = _cache_name(pasts[0])
    with_tensors = {name for name, x in arguments.items() if _holds_tensors(x)}
    return (
        with_tensors - {"attention_mask"} == {name, "position_ids"}
        and type(arguments[name]) is DynamicCache
        and all(type(x) is DynamicLayer and x.get_seq_length() == length for x in arguments[name].layers)
    )


def replayer_of(pipeline: Pipeline, model: nn.Module) -> Replayer:
    """That of a Predictor's steps. It serves later calls too, until the model or the pipeline changes."""
    replayers = pipeline.tree_of(model).derived(_no_replayers)
    return replayers.setdefault(pipeline, Replayer(model, pipeline.estimator, registry.HISTORY))


def _no_replayers(_: nn.Module) -> WeakKeyDictionary[Pipeline, Replayer]:
    return WeakKeyDictionary()


def _next_length(length: int) -> int:
    """The first above `length` of 32, 64, 96, 128, 192, 256, 384 and so on."""
    step = max(_SHORTEST, 1 << length.bit_length() >> 2)
    return (length // step + 1) * step


def _cache_name(past: Past) -> str:
    return next((name for name, x in past.arguments.items() if is_cache(x)), "")


def _holds_tensors(x: Any) -> bool:
    return next(tensors_in(x), None) is not None


def _entry(x: Tensor) -> Entry:
    if not isinstance(x, Traced):
        return (x,)
    value = x.read()
    return value.mean, value.tangent


def _with_contents(cache: Any, contents: list[tuple[Entry, ...]] | None) -> Any:
    """A cache like this one with other keys and values, or with none."""
    cache = copy.copy(cache)
    cache.layers = list(map(copy.copy, cache.layers))
    for number, layer in enumerate(cache.layers):
        layer.keys, layer.values = map(_cached, contents[number]) if contents else (None, None)
    return cache


def _cached(entry: Entry) -> Tensor:
    """The inverse of `_entry`. It lists no uncertain parameter, as the next token brings the same ones."""
    owner: Any = None  # Each pass takes over the values in its cache.
    return entry[0] if len(entry) == 1 else Traced(owner, Dual(*entry), Memory(0))
