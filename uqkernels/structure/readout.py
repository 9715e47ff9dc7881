"""What a model's output means. Everything below a `Readout` sees only logits, with the classes last."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from uqkernels._core.arguments import tensors_of
from uqkernels._core.torch_internals import without_modes
from uqkernels.likelihoods import LIKELIHOODS
from uqkernels.structure import signatures
from uqkernels.structure.endings import Ending, find_ending, spelling, was_found_by_format_2
from uqkernels.structure.layouts import feature_dims, squeezes_channels
from uqkernels.structure.record import Chain, Recorder
from uqkernels.tracing.traced import Traced

Output = Callable[[Any], Tensor] | None

_OTHER_OUTPUT = (
    "the posterior was fitted to another output than this Predictor's, so its likelihood does not apply. "
    "Give the Predictor the same output= and class_dim= as the fit."
)
_MISREAD_FIT = (
    "this posterior was fitted by a release that took the model's probabilities for logits, so its variances "
    "are those of another likelihood. Fit it again."
)
_MISREAD_CALIBRATION = (
    "this calibration is from a release that took the output for logits with the classes last, which it is "
    "not. Its thresholds hold for that reading alone, so it is kept. Call calibrate again."
)
_AMBIGUOUS = (
    "neither the last layer nor the targets say which dimension of the output {} holds the classes. "
    "Name it with class_dim=."
)


class NoOutputError(TypeError):
    """The model has run, but its result holds no tensor to describe."""


class Reading(NamedTuple):
    """How one call's output was read.

    Attributes:
        shape: the output's, in the model's layout.
        class_dim: -1 for the last dimension, and otherwise counted from the front.
        objection: why the likelihood does not apply to this output.
    """

    shape: Sequence[int] = ()
    class_dim: int = -1
    objection: str | None = None

    def noise_with_classes_last(self, noise: Tensor | None) -> Tensor | None:
        """`noise` has an element for each class, or expands to the output in the model's layout."""
        rank, dim = len(self.shape), self.class_dim
        if noise is None or dim == -1 or not 0 < noise.dim() <= rank or noise.shape == (self.shape[dim],):
            return noise
        noise = noise.view(*[1] * (rank - noise.dim()), *noise.shape).movedim(dim, -1)
        return noise.flatten() if noise.numel() == noise.shape[-1] else noise


class Facts(NamedTuple):
    """What a fit's readout knew, as JSON values. Format 1 recorded only `had_output`.

    Attributes:
        class_dim: where the output had more than two dimensions.
        shapes, signature: what the fit's `output` made of a probe with those shapes.
        is_literal: whether the output was taken for logits with the classes last, whatever it was.
        knows_mixtures: whether every kind of probabilities was told from logits, as it is from format 3 on.
    """

    had_output: bool | None = None
    class_dim: int | None = None
    shapes: signatures.Shapes | None = None
    signature: dict[str, Any] | None = None
    is_literal: bool = False
    knows_mixtures: bool = False


class _Finding(NamedTuple):
    """What the first pass showed: where the classes may lie, and whether later passes need a tape."""

    dims: tuple[int, ...] = ()
    is_certain: bool = False
    has_ending: bool = False
    objection: str | None = None
    squeezes: bool = False


@dataclass(frozen=True, eq=False)
class Readout:
    """Takes the tensor to describe from a model's result, and learns on the first pass what that means.

    Attributes:
        class_dim: that which the user named.
        fit: those of the posterior's fit, whose output must be this one. None for a fit's own readout.
        is_literal: takes the output for logits with the classes last, as an old calibration did.
        learned: the "class_dim" that targets have shown. For a fit, all of its `facts`.
        is_known: whether the output is known to be logits with the classes last, without a search.
        knows_mixtures: False for a calibration of format 2, which took some probabilities for logits.
    """

    output: Output = None
    likelihood: str | None = None
    class_dim: int | None = None
    fit: Facts | None = None
    is_literal: bool = False
    learned: dict[str, Any] = field(default_factory=dict)
    is_known: bool = False
    knows_mixtures: bool = True
    _findings: dict[Hashable, _Finding] = field(default_factory=dict, init=False)
    _endings: dict[Hashable, Ending | None] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.class_dim is None:
            return
        if isinstance(self.class_dim, bool) or not isinstance(self.class_dim, Integral):
            raise TypeError(f"class_dim must be an integer, not {type(self.class_dim).__name__}")
        object.__setattr__(self, "class_dim", int(self.class_dim))
        if self.class_dim == 0:
            raise ValueError("class_dim cannot be 0: the first dimension holds the examples")

    def __reduce__(self) -> tuple:
        """What was found holds torch's functions, some of which cannot be pickled."""
        return Readout, tuple(getattr(self, x.name) for x in fields(self) if x.init)

    def afresh(self) -> "Readout":
        """A readout that has learned nothing yet."""
        return replace(self, learned={}, is_literal=False, knows_mixtures=True)

    def agreed(self, gathered: Callable[[Any], list[Any]]) -> "Readout":
        """This one, with what the first rank that had a batch has learned."""
        self.learned.update(next(filter(None, gathered(self.learned)), {}))
        return self

    def state(self) -> dict[str, Tensor]:
        """What is stored beside a calibration, which holds for one reading. Format 1 stored nothing."""
        if self.is_literal:
            return {}
        state = {"class_dim": self.learned.get("class_dim", 0)}
        if self.knows_mixtures:
            state["knows_mixtures"] = True
        return {name: torch.tensor(x, device="cpu") for name, x in state.items()}

    def restored(self, state: Mapping[str, Tensor]) -> "Readout":
        dim = int(state.get("class_dim", 0))
        return replace(
            self,
            learned={"class_dim": dim} if dim else {},
            is_literal="class_dim" not in state,
            knows_mixtures="knows_mixtures" in state,
        )

    def facts(self) -> Facts:
        """Of a fit's readout, once it has read a batch."""
        return Facts(self.output is not None, **self.learned, knows_mixtures=True)

    def read(
        self, run: Callable[[], Any], inputs: tuple, key: Hashable, targets: Tensor | None
    ) -> tuple[Tensor, Reading]:
        """The output of one pass, `run`. Passes with the same `key` take the same way through the model."""
        result, found = None, self._findings.get(key) if self.likelihood else _Finding()
        found = _Finding((-1,), True) if self.is_known else found
        if found is not None and not found.has_ending:
            output = self._with_examples(_selected(self.output, run()), inputs, targets, found.squeezes)
        else:
            with Recorder(tensors_of(inputs), LIKELIHOODS[str(self.likelihood)].has_logits) as tape:
                output = _selected(self.output, result := run())
                with without_modes():
                    squeezes = squeezes_channels(tape.step_of(output))
                output = self._with_examples(output, inputs, targets, squeezes)
            chain = tape.finish(output)
            # If a plain tensor took uncertain values in place, only the trace knows what it holds.
            current = output if isinstance(output, Traced) else output.detach()
            with without_modes():
                ending = self._ending(chain, current, key)
                if found is None:
                    found = self._find(chain, ending, result)._replace(squeezes=squeezes)
                    if all(chain[-1].step.shape):  # An empty output shows nothing.
                        self._findings[key] = found
            if ending and found.has_ending:
                output = ending.logits(chain, output)
            elif tape.refusal:
                raise tape.refusal
        reading = self._reading(found, output.shape, targets)
        if self.fit is None and self.output and result is not None and "signature" not in self.learned:
            self._sign(result, reading.class_dim)
        return output if reading.class_dim == -1 else output.movedim(reading.class_dim, -1), reading

    def _with_examples(self, output: Tensor, inputs: tuple, targets: Tensor | None, squeezes: bool) -> Tensor:
        """Gives a batch of one its first dimension back, if the model has squeezed that away.

        Targets show it. Without them it is given back only where the classes would otherwise be misread.
        """
        if targets is not None:
            is_lost = targets.shape[:1].numel() == 1
        elif squeezes or (
            output.dim() == 1 and self.likelihood and LIKELIHOODS[self.likelihood].is_along_classes
        ):
            is_lost = next((x.shape[0] == 1 for x in tensors_of(inputs) if x.dim()), False)
        else:
            is_lost = False
        return output[None] if is_lost and output.shape[:1] != (1,) else output

    def _ending(self, chain: Chain, output: Tensor, key: Hashable) -> Ending | None:
        family = LIKELIHOODS[str(self.likelihood)]
        if not family.has_logits:
            return None
        if (spelled := (key, spelling(chain))) in self._endings:
            return self._endings[spelled]
        ending = find_ending(chain, output, family.couples_outputs)
        if ending:
            self._endings[spelled] = ending
        return ending

    def _find(self, chain: Chain, ending: Ending | None, result: Any) -> _Finding:
        rank, fit = len(chain[-1].step.shape), self.fit or Facts()
        family = LIKELIHOODS[str(self.likelihood)]
        if ending and ending.dim is not None:
            found = _Finding((ending.dim,), True, True)
        elif self.output is None and _has_spans(result):
            found = _Finding((-1,), True)
        else:
            dims = feature_dims(chain[-1].step) if rank > 2 else ()
            dims = tuple(dim for dim in dims if family.may_lie_in(chain[-1].step.shape[dim]))
            found = _Finding(dims, False, ending is not None, ending and ending.objection)

        is_new = ending is not None and not was_found_by_format_2(ending, chain[-1].step)
        if self.is_literal or (is_new and not self.knows_mixtures):
            if ending or (family.is_along_classes and found.dims and -1 not in found.dims):
                warnings.warn(_MISREAD_CALIBRATION, stacklevel=2)
            return _Finding((-1,), True) if self.is_literal else _Finding()
        if ending and (fit.is_literal or (is_new and fit.had_output is not None and not fit.knows_mixtures)):
            found = found._replace(objection=_MISREAD_FIT)
        if self.class_dim is not None:
            named = self._named(rank) % rank - rank
            if found.is_certain and named != found.dims[0]:
                raise ValueError(
                    f"class_dim is {self.class_dim}, but the classes lie in {found.dims[0] + rank}"
                )
            found = found._replace(dims=(named,), is_certain=True)
        if rank > 2 and not found.is_certain and fit.is_literal and family.is_along_classes:
            found = found._replace(dims=(-1,), is_certain=True)
        with torch.no_grad():
            return self._like_the_fit(found, fit, result, rank)

    def _like_the_fit(self, found: _Finding, fit: Facts, result: Any, rank: int) -> _Finding:
        """`found`, with the fit's dimension of classes, or an objection if the output is another."""
        own = [dim + rank if dim != -1 else dim for dim in found.dims or (-1,)]
        fitted = -1 if fit.class_dim is None else fit.class_dim
        # Noise is stored in the layout of the fit's output.
        dims = own if found.is_certain else [fitted] + own * (not LIKELIHOODS[str(self.likelihood)].has_noise)
        if fit.had_output is None or (fit.had_output and fit.signature is None and self.output):
            return found
        if not fit.had_output and self.output is None:
            same = [dim for dim in dims if fit.class_dim in (None, dim) or rank <= 2]
        elif fit.had_output and fit.signature is None:
            same = []
        else:
            same = []
            for shapes in [fit.shapes] if fit.shapes else signatures.probe_shapes(result):
                with contextlib.suppress(Exception):  # A function that fails on the fit's probe is another.
                    wanted = fit.signature or signatures.signature(self._probe(None, result, shapes), fitted)
                    probe = self._probe(self.output, result, shapes)
                    same = [dim for dim in dims if signatures.agree(signatures.signature(probe, dim), wanted)]
                    break
        if not same:
            named = found.dims if self.class_dim is not None else (-1,)
            return _Finding(named, True, False, _OTHER_OUTPUT)
        if fit.class_dim is None or rank <= 2 or not -rank < same[0] < rank:
            return found
        return found._replace(dims=(same[0] % rank - rank,), is_certain=True)

    def _sign(self, result: Any, dim: int) -> None:
        self.learned["signature"] = None
        with without_modes(), torch.no_grad():
            for shapes in signatures.probe_shapes(result):
                with contextlib.suppress(Exception):  # Then only `had_output` is known.
                    found = signatures.signature(self._probe(self.output, result, shapes), dim)
                    self.learned.update(shapes=shapes, signature=found)
                    break

    def _probe(self, output: Output, result: Any, shapes: signatures.Shapes) -> Tensor:
        """What `output` makes of a fixed random result, without any ending of its own."""
        result, probes = signatures.probed(result, shapes)
        with Recorder(probes, True) as tape:
            selected = _selected(output, result)
        chain = tape.finish(selected)
        ending = self._ending(chain, selected, None)
        return ending.logits(chain, selected) if ending else selected

    def _reading(self, found: _Finding, shape: torch.Size, targets: Tensor | None) -> Reading:
        rank = len(shape)
        if self.likelihood is None and self.class_dim is not None:
            found = _Finding((self._named(rank),), True)
        if rank <= 2:
            return Reading(shape, -1, found.objection)
        dims, objection = [dim % rank for dim in found.dims] or [rank - 1], found.objection
        if self.likelihood is not None and not found.is_certain:
            family = LIKELIHOODS[self.likelihood]
            if -rank < (known := self.learned.get("class_dim") or rank) < rank:
                dims = [known % rank]
            elif targets is not None and (fitting := family.class_dims(shape, targets)):
                dims = [dim for dim in dims if dim in fitting] or fitting
            if len(dims) > 1 and family.is_along_classes:
                objection = objection or _AMBIGUOUS.format(list(shape))
        dim = dims[0] if len(dims) == 1 and dims[0] < rank - 1 else -1
        if targets is not None and objection is None:
            self.learned["class_dim"] = dim
        return Reading(shape, dim, objection)

    def _named(self, rank: int) -> int:
        assert self.class_dim is not None
        if not -rank < self.class_dim < rank and (self.class_dim, rank) != (-1, 1):
            raise ValueError(f"class_dim is {self.class_dim}, but the output has {rank} dimensions")
        return self.class_dim


def _selected(output: Output, result: Any) -> Tensor:
    selected: Any
    if output is not None:
        selected = output(result)
        if not isinstance(selected, Tensor):
            raise NoOutputError(f"output must return a tensor, got {type(selected).__name__}")
    else:
        selected = result if isinstance(result, Tensor) else getattr(result, "logits", None)
        if selected is None and _has_spans(result):
            selected = torch.stack([result.start_logits, result.end_logits], 1)
        if not isinstance(selected, Tensor):
            raise NoOutputError(
                f"the model returned a {type(result).__name__} without .logits. Pass output=, a function "
                "from that result to the tensor to describe."
            )
    if not selected.is_floating_point():
        raise NoOutputError(f"the output must be a floating-point tensor, got {selected.dtype}")
    return selected


def _has_spans(result: Any) -> bool:
    """A model that answers with a span makes two decisions, its start and its end, among the tokens."""
    return all(isinstance(getattr(result, name, None), Tensor) for name in ("start_logits", "end_logits"))
