"""What a model's output means. Everything below a `Readout` sees only logits, with the classes last."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core.arguments import tensors_of
from uqkernels._core.torch_internals import has_forward_hooks, modules_of, without_modes
from uqkernels.prediction.likelihoods import LIKELIHOODS, Likelihood
from uqkernels.structure import signatures
from uqkernels.structure.endings import Ending, find_ending, find_logits, spelling, was_found_by_format_2
from uqkernels.structure.layouts import feature_dims, squeezes_channels
from uqkernels.structure.record import Chain, EndingRecorder, Recorder
from uqkernels.structure.steps import Step
from uqkernels.tracing.traced import Traced

Output = Callable[[Any], Tensor] | None

_SWITCHES = bool, str, FunctionType, BuiltinFunctionType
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
    """What the first pass showed.

    Attributes:
        dims: those in which the classes may lie, counted from the end.
        is_certain: whether that is one dimension, which the targets may not overrule.
        has_ending: whether the output is probabilities, so that later passes must be recorded too.
        objection: as for `Reading`.
        squeezes: whether the model squeezes an output that has its channels first.
        first_functions: those that the ending applies to its logits. Empty if it has none.
    """

    dims: tuple[int, ...] = ()
    is_certain: bool = False
    has_ending: bool = False
    objection: str | None = None
    squeezes: bool = False
    first_functions: frozenset[Callable] = frozenset()


@dataclass(frozen=True, eq=False)
class Readout:
    """Takes the tensor to describe from a model's result, and learns on the first pass what that means.

    Attributes:
        class_dim: the dimension that the user named.
        fit: the facts of the posterior's fit, whose output must be this one. None for a fit's own readout.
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
    _endings: dict[Hashable, Ending] = field(default_factory=dict, init=False)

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
        """What is stored beside a calibration, which holds for one reading."""
        state = {
            "class_dim": self.learned.get("class_dim", 0),
            "is_literal": self.is_literal,
            "knows_mixtures": self.knows_mixtures,
        }
        return {name: torch.tensor(x, device="cpu") for name, x in state.items()}

    def restored(self, state: Mapping[str, Tensor]) -> "Readout":
        """This readout, as it was when a calibration stored its `state`."""
        dim = int(state["class_dim"])
        return replace(
            self,
            learned={"class_dim": dim} if dim else {},
            is_literal=bool(state["is_literal"]),
            knows_mixtures=bool(state["knows_mixtures"]),
        )

    def facts(self) -> Facts:
        """What a fit's readout knows once it has read a batch."""
        return Facts(self.output is not None, **self.learned, knows_mixtures=True)

    def read(
        self, run: Callable[[], Any], inputs: tuple, key: Hashable, targets: Tensor | None
    ) -> tuple[Tensor, Reading]:
        """The output of one pass, `run`. Passes with the same `key` take the same way through the model."""
        if self.is_known:
            found: _Finding | None = _Finding((-1,), is_certain=True)
        else:
            found = self._findings.get(key) if self.likelihood else _Finding()
        if found is None or found.has_ending:
            output, found = self._recorded_pass(run, inputs, key, targets)
        else:
            output = self._with_examples(_selected(self.output, run()), inputs, targets, found.squeezes)
        reading = self._reading(found, output.shape, targets)
        return output if reading.class_dim == -1 else output.movedim(reading.class_dim, -1), reading

    @property
    def _family(self) -> Likelihood:
        return LIKELIHOODS[str(self.likelihood)]

    def _recorded_pass(
        self, run: Callable[[], Any], inputs: tuple, key: Hashable, targets: Tensor | None
    ) -> tuple[Tensor, _Finding]:
        """The first pass, or one of a model that ends in probabilities, which must show that each time."""
        found = self._findings.get(key)
        if found and found.first_functions:
            recorder: Recorder = EndingRecorder(found.first_functions)
        else:
            recorder = Recorder(tensors_of(inputs), self._family.has_logits)
        with recorder:
            result = run()
            output = _selected(self.output, result)
            with without_modes():
                squeezes = found.squeezes if found else squeezes_channels(recorder.step_of(output))
            output = self._with_examples(output, inputs, targets, squeezes)
        chain = recorder.finish(output)
        is_empty = not all(chain[-1].step.shape)  # Such an output shows nothing.
        ending = self._ending(chain, output, key, is_whole=type(recorder) is Recorder)

        if found is None:
            with without_modes(), torch.no_grad():
                found = self._find(chain[-1].step, ending, result)._replace(squeezes=squeezes)
                if self.fit is None and self.output and "signature" not in self.learned:
                    self._sign(result, self._reading(found, output.shape, targets).class_dim)
            found = found._replace(first_functions=ending.first_functions(chain)) if ending else found
            if not is_empty:
                self._findings[key] = found
        elif found.first_functions and not ending and not is_empty:
            # The model has ended in another way. This pass is repeated, and all are recorded whole from here.
            self._findings[key] = found._replace(first_functions=frozenset())
            return self._recorded_pass(run, inputs, key, targets)

        if ending and found.has_ending:
            return ending.logits(chain, output), found
        if recorder.refusal:
            raise recorder.refusal
        return output, found

    def _with_examples(self, output: Tensor, inputs: tuple, targets: Tensor | None, squeezes: bool) -> Tensor:
        """Gives a batch of one its first dimension back, if the model has squeezed that away.

        Targets show the size of the batch. Without them, the inputs are asked, but only where the classes
        would otherwise be misread.
        """
        is_one_row = output.dim() == 1 and self.likelihood is not None and self._family.is_along_classes
        if targets is not None:
            has_one_example = targets.shape[:1].numel() == 1
        elif squeezes or is_one_row:
            has_one_example = next((x.shape[0] == 1 for x in tensors_of(inputs) if x.dim()), False)
        else:
            return output
        return output[None] if has_one_example and output.shape[:1] != (1,) else output

    def _ending(self, chain: Chain, output: Tensor, key: Hashable, is_whole: bool = True) -> Ending | None:
        """A record that is not whole can show only an ending that has logits."""
        if not self._family.has_logits:
            return None
        spelled, is_softmax = (key, is_whole, spelling(chain)), self._family.couples_outputs
        if spelled in self._endings:
            return self._endings[spelled]
        # If a plain tensor took uncertain values in place, only the trace knows what it holds.
        output = output if isinstance(output, Traced) else output.detach()
        with without_modes():
            ending = find_ending(chain, output, is_softmax) if is_whole else find_logits(chain, is_softmax)
        if ending:
            self._endings[spelled] = ending
        return ending

    def _find(self, last: Step, ending: Ending | None, result: Any) -> _Finding:
        """What the model's `last` step shows, with what the user, the fit and the calibration say."""
        rank, fit, family = len(last.shape), self.fit or Facts(), self._family
        if ending and ending.dim is not None:
            found = _Finding((ending.dim,), is_certain=True, has_ending=True)
        elif self.output is None and _has_spans(result):
            found = _Finding((-1,), is_certain=True)
        else:
            dims = feature_dims(last) if rank > 2 else ()
            dims = tuple(dim for dim in dims if family.may_lie_in(last.shape[dim]))
            found = _Finding(dims, has_ending=ending is not None, objection=ending and ending.objection)

        # Files from earlier releases hold for the way in which those read the output.
        is_new = ending is not None and not was_found_by_format_2(ending, last)
        if self.is_literal or (is_new and not self.knows_mixtures):
            if ending or (family.is_along_classes and found.dims and -1 not in found.dims):
                warnings.warn(_MISREAD_CALIBRATION, stacklevel=2)
            return _Finding((-1,), is_certain=True) if self.is_literal else _Finding()
        is_fit_of_format_2 = fit.had_output is not None and not fit.knows_mixtures
        if ending and (fit.is_literal or (is_new and is_fit_of_format_2)):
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
        return self._like_the_fit(found, fit, result, rank)

    def _like_the_fit(self, found: _Finding, fit: Facts, result: Any, rank: int) -> _Finding:
        """`found`, with the fit's dimension of classes, or with an objection if the output is another."""
        is_unsigned = fit.had_output and fit.signature is None
        if fit.had_output is None or (is_unsigned and self.output):
            return found  # There is nothing to compare.
        own = [dim if dim == -1 else dim + rank for dim in found.dims or (-1,)]
        fitted = -1 if fit.class_dim is None else fit.class_dim
        # Noise is stored in the layout of the fit's output, so no other dimension would do.
        candidates = [fitted] if self._family.has_noise else [fitted, *own]
        dims = own if found.is_certain else candidates

        if is_unsigned:
            same = []
        elif not fit.had_output and self.output is None:
            same = [dim for dim in dims if fit.class_dim in (None, dim) or rank <= 2]
        else:
            same = self._dims_with_the_signature(fit, fitted, result, dims)
        if not same:
            dims_in_use = (-1,) if self.class_dim is None else found.dims
            return _Finding(dims_in_use, is_certain=True, objection=_OTHER_OUTPUT)
        if fit.class_dim is None or rank <= 2 or not -rank < same[0] < rank:
            return found
        return found._replace(dims=(same[0] % rank - rank,), is_certain=True)

    def _dims_with_the_signature(self, fit: Facts, fitted: int, result: Any, dims: list[int]) -> list[int]:
        """Those of `dims` that, as the classes, make this `output` the fit's, whose classes were `fitted`."""
        for shapes in [fit.shapes] if fit.shapes else signatures.probe_shapes(result):
            with contextlib.suppress(Exception):  # A function that fails on the fit's probe is another.
                wanted = fit.signature or signatures.signature(self._probe(None, result, shapes), fitted)
                probe = self._probe(self.output, result, shapes)
                return [dim for dim in dims if signatures.agree(signatures.signature(probe, dim), wanted)]
        return []

    def _sign(self, result: Any, dim: int) -> None:
        """Learns the signature of a fit's `output`, unless that fails on every probe."""
        self.learned["signature"] = None
        for shapes in signatures.probe_shapes(result):
            with contextlib.suppress(Exception):
                signature = signatures.signature(self._probe(self.output, result, shapes), dim)
                self.learned.update(shapes=shapes, signature=signature)
                return

    def _probe(self, output: Output, result: Any, shapes: signatures.Shapes) -> Tensor:
        """What `output` makes of a fixed random result, without any ending of its own."""
        result, probes = signatures.probed(result, shapes)
        with Recorder(probes, keeps_chains=True) as recorder:
            selected = _selected(output, result)
        chain = recorder.finish(selected)
        ending = self._ending(chain, selected, None)
        return ending.logits(chain, selected) if ending else selected

    def _reading(self, found: _Finding, shape: torch.Size, targets: Tensor | None) -> Reading:
        """Where `found` leaves a choice, these targets or earlier ones make it."""
        rank, objection = len(shape), found.objection
        if self.likelihood is None and self.class_dim is not None:
            found = _Finding((self._named(rank),), is_certain=True)
        if rank <= 2:
            return Reading(shape, -1, objection)
        dims = [dim % rank for dim in found.dims] or [rank - 1]
        if self.likelihood is not None and not found.is_certain:
            learned = self.learned.get("class_dim")
            if learned and -rank < learned < rank:
                dims = [learned % rank]
            elif targets is not None and (fitting := self._family.class_dims(shape, targets)):
                dims = [dim for dim in dims if dim in fitting] or fitting
            if len(dims) > 1 and self._family.is_along_classes:
                objection = objection or _AMBIGUOUS.format(list(shape))
        dim = dims[0] if len(dims) == 1 and dims[0] < rank - 1 else -1
        if targets is not None and objection is None:
            self.learned["class_dim"] = dim
        return Reading(shape, dim, objection)

    def _named(self, rank: int) -> int:
        """The user's `class_dim`, if the output has that dimension."""
        assert self.class_dim is not None
        if not -rank < self.class_dim < rank and (self.class_dim, rank) != (-1, 1):
            raise ValueError(f"class_dim is {self.class_dim}, but the output has {rank} dimensions")
        return self.class_dim


def outline(model: nn.Module) -> int:
    """A number that changes with the modules, hooks and switches by which a model may end in another way.

    A copy of the model has the same, so it is not searched again.
    """
    parts: list[Hashable] = []
    for module in modules_of(model):
        parts += [type(module), has_forward_hooks(module)]
        parts += [x for x in vars(module).values() if isinstance(x, _SWITCHES)]
    return hash(tuple(parts))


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
