"""How a language model is called for its next tokens, given what its last call left behind."""

import inspect
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels.hf.caches import with_tensors
from uqkernels.hf.generation.transformers_internals import extended
from uqkernels.hf.labels import pretrained

# What transformers calls the argument and the result's field. Older releases have only the second name.
_CACHE_NAMES = ("cache", "past_key_values")


class Past(NamedTuple):
    """What a call of the model leaves for the next one.

    Attributes:
        length: the number of tokens that the model has read.
        arguments: keyword arguments for the next call, with the cache among them.
        attributes: for a model that keeps a state on its modules, the tensors of each module.
    """

    length: int
    arguments: dict[str, Any]
    attributes: tuple[dict[str, Tensor], ...] = ()


@dataclass(frozen=True)
class DecodingStep:
    """Calls a model's `forward` on the tokens that are new to it.

    Attributes:
        mask: the prompt's.
        accepted: the names that `forward` takes.
        encoder_inputs: the keyword arguments of an encoder, if the model has one.
        is_recurrent: whether the model has a state other than keys and values.
    """

    mask: Tensor
    accepted: frozenset[str]
    encoder_inputs: dict[str, Any]
    use_cache: bool
    is_recurrent: bool

    def __call__(
        self, model: nn.Module, sequences: Tensor, count: int, past: Past | None
    ) -> tuple[Tensor, Past | None]:
        """The logits after each of the last `count` tokens, [B, count, vocabulary], and the new past."""
        # RecurrentGemma keeps its state on its modules, and each uncertain pass runs new copies of those.
        for module, tensors in zip(model.modules(), past.attributes if past else (), strict=False):
            vars(module).update(tensors)
        result, arguments = self.run(model, sequences, count, past)
        logits = getattr(result, "logits", result)
        if not isinstance(logits, Tensor) or logits.dim() != 3 or logits.shape[1] < count:
            raise TypeError("the model must return [B, T, vocabulary] logits, or a result with such .logits")
        if logits.shape[1] > count:
            logits = logits[:, -count:]
        if not self.use_cache:
            return logits, None
        attributes = tuple(map(_own_tensors, model.modules())) if self.is_recurrent else ()
        return logits, Past(sequences.shape[1], arguments, attributes)

    def run(self, model: nn.Module, sequences: Tensor, count: int, past: Past | None) -> tuple[Any, dict]:
        """The model's result, and the arguments that continue from it."""
        read, kept = (past.length, past.arguments) if past else (0, {})
        mask = F.pad(self.mask, (0, sequences.shape[1] - self.mask.shape[1]), value=1)
        offered: dict[str, Any] = {"use_cache": self.use_cache}
        if self.encoder_inputs:
            args: tuple = ()
            offered |= {"decoder_input_ids": sequences[:, read:], "decoder_attention_mask": mask}
        else:
            args = (sequences[:, read:],)
            # Padding shifts no position, as in transformers' `generate`.
            positions = (mask.cumsum(1) - 1).clamp_min(0)[:, read:]
            offered |= {"attention_mask": mask, "position_ids": positions, "logits_to_keep": count}
        kwargs = {name: x for name, x in offered.items() if name in self.accepted}
        result = model(*args, **self.encoder_inputs, **kwargs, **kept)
        return result, _caches_of(result) if self.use_cache else {}


@dataclass(frozen=True)
class TransformersStep(DecodingStep):
    """Calls a model as transformers' decoding loop does, with the inputs that the model itself prepares.

    That is where peft adds a soft prompt or a prefix, and where LongRoPE drops its cache at the limit.

    Attributes:
        start: the keyword arguments with which that loop begins.
    """

    start: dict[str, Any]

    def run(self, model: nn.Module, sequences: Tensor, count: int, past: Past | None) -> tuple[Any, dict]:
        inner = pretrained(model)
        has_encoder = inner.config.is_encoder_decoder
        if past is None:
            arguments = with_tensors(self.start, Tensor.clone)
            new, missing = None, sequences.shape[1] - self.mask.shape[1]
        else:
            arguments = past.arguments
            new = sequences.shape[1] - past.length
            missing = new - 1
        if missing:
            arguments = extended(inner, arguments, {}, missing)

        if past is None and has_encoder:
            # The encoder's output in `start` is certain, so this pass runs the encoder again.
            result, caches = super().run(model, sequences, count, None)
            arguments |= caches
        else:
            inputs = inner.prepare_inputs_for_generation(
                sequences, next_sequence_length=new, is_first_iteration=past is None, **arguments
            )
            if past is not None and not has_encoder and inputs["input_ids"].shape[1] < count:
                # With a cache, peft's prompt learning passes only the last token on.
                inputs["input_ids"] = sequences[:, past.length :]
            if "logits_to_keep" in inputs:
                inputs["logits_to_keep"] = count
            result = inner(**inputs, return_dict=True)
        return result, extended(inner, arguments, result, 1)


def arguments_of(model: nn.Module) -> frozenset[str]:
    """The names that the model's `forward` takes, or passes on to a model inside it, as PEFT's does."""
    names: set[str] = set()
    for module in model.modules():
        parameters = inspect.signature(module.forward).parameters
        if module is model or "input_ids" in parameters:
            names |= parameters.keys()
            if all(x.kind is not x.VAR_KEYWORD for x in parameters.values()):
                break
    return frozenset(names)


def _caches_of(result: Any) -> dict[str, Any]:
    name = next((name for name in _CACHE_NAMES if getattr(result, name, None) is not None), None)
    if name is None:
        raise TypeError(
            f"the model returned a {type(result).__name__} without .cache or .past_key_values. "
            "Pass use_cache=False."
        )
    caches = {name: getattr(result, name)}
    if (encoded := getattr(result, "encoder_last_hidden_state", None)) is not None:
        caches["encoder_outputs"] = (encoded,)
    return caches


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Those that are neither parameters nor buffers."""
    return {name: x for name, x in vars(module).items() if isinstance(x, Tensor)}
