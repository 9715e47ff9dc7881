"""How tokens are to be chosen. For a model of transformers, its own `generate` prepares that."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core.checks import check_count
from uqkernels._core.labels import pretrained


class Plan(NamedTuple):
    """What a loop needs to continue `prompt`, the [B, T] ids that the decoder starts from.

    Attributes:
        mask: the prompt's.
        encoder_inputs: the keyword arguments of an encoder, if the model has one.
        process: from the ids so far and [B, vocabulary] logits, those from which a token is chosen.
        stops: from the ids and those logits, which sequences end for any other reason than `ends`.
        search: for a beam search, gives the whole sequences.
    """

    prompt: Tensor
    mask: Tensor
    encoder_inputs: dict[str, Any]
    steps: int
    do_sample: bool
    process: Callable[[Tensor, Tensor], Tensor]
    stops: Sequence[Callable[[Tensor, Tensor], Any]]
    ends: Tensor
    pad: int
    search: Callable[[], Tensor] | None = None


class _Prepared(Exception):  # It carries what `generate` has prepared out of it, before any token is chosen.
    pass


def plan_for(model: nn.Module, inputs: Tensor, mask: Tensor | None, settings: dict[str, Any]) -> Plan:
    """`settings` are the arguments of `generate` that the user gave."""
    _check_sampling(settings)
    inner = pretrained(model)
    if inner is not None and inner.can_generate() and inner.config.is_encoder_decoder:
        if not isinstance(inputs, Tensor) or inputs.dim() < 2 or inputs.numel() == 0:
            raise ValueError("input_ids must be the encoder's input: a tensor [B, ...] that is not empty")
        _check_one_segment(inner, inputs)
        return _from_transformers(inner, inputs, mask, settings)
    mask = _checked_mask(inputs, mask, arguments_of(model))
    if (steps := settings.get("max_new_tokens")) is not None:
        _check_length(inner or model, mask, steps)
    if inner is not None and inner.can_generate():
        return _from_transformers(inner, inputs, mask, settings)
    return _from_settings(model, inputs, mask, **settings)


def arguments_of(model: nn.Module) -> set[str]:
    """The names that the model's `forward` takes, or passes on to a model inside it, as PEFT's does."""
    names: set[str] = set()
    for module in model.modules():
        parameters = inspect.signature(module.forward).parameters
        if module is model or "input_ids" in parameters:
            names |= parameters.keys()
            if all(x.kind is not x.VAR_KEYWORD for x in parameters.values()):
                break
    return names


def _from_transformers(model: Any, inputs: Tensor, mask: Tensor | None, settings: dict[str, Any]) -> Plan:
    def stop(
        _: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **rest: Any,
    ) -> None:
        raise _Prepared(input_ids, logits_processor, stopping_criteria, generation_config, rest)

    if isinstance(ends := settings.get("eos_token_id"), Sequence):
        settings = settings | {"eos_token_id": list(ends) or None}
    settings = settings | ({} if mask is None else {"attention_mask": mask})
    # Transformers hands a tokenizer only to a loop of its own, which is needed here for nothing else.
    strings = {name: settings.pop(name) for name in ("stop_strings", "tokenizer") if name in settings}
    try:
        model.generate(inputs, **settings, stop_strings=None, custom_generate=stop)
        raise TypeError(f"{type(model).__name__}.generate does not use transformers' decoding loop")
    except _Prepared as prepared:
        prompt, processors, criteria, config, rest = prepared.args
    _check_sampled(config.do_sample, settings)
    if config.num_return_sequences > 1:
        raise ValueError("num_return_sequences must be 1. Repeat the prompts in the batch instead.")
    if (wanted := strings.get("stop_strings", model.generation_config.stop_strings)) is not None:
        if "tokenizer" not in strings:
            raise ValueError("stop_strings needs the model's tokenizer: pass tokenizer=")
        from transformers import StopStringCriteria

        criteria.append(StopStringCriteria(strings["tokenizer"], wanted))
    if config.num_beams > 1 and config.do_sample:
        raise ValueError("a beam search cannot sample. Pass num_beams=1 or do_sample=False.")

    def search() -> Tensor:
        return model.generate(inputs, **settings | strings | {"return_dict_in_generate": True}).sequences

    prompt, encoder_inputs = prompt[:: config.num_beams], {}
    if model.config.is_encoder_decoder:
        encoder_inputs = {model.main_input_name: inputs} | ({} if mask is None else {"attention_mask": mask})
        own = rest.get("decoder_attention_mask")
        mask = torch.ones_like(prompt) if own is None else own[:: config.num_beams].long()
    if others := settings.keys() & rest.keys() - {"attention_mask", "decoder_attention_mask"}:
        raise TypeError(f"generate cannot pass {', '.join(sorted(others))} on to the model")
    assert mask is not None
    return Plan(
        prompt,
        mask,
        encoder_inputs,
        config.max_length - prompt.shape[1],
        config.do_sample,
        processors,
        criteria,
        *_special_tokens(config.eos_token_id, config.pad_token_id, prompt),
        search if config.num_beams > 1 else None,
    )


def _from_settings(model: nn.Module, prompt: Tensor, mask: Tensor, **settings: Any) -> Plan:
    _check_sampled(do_sample := settings.pop("do_sample", False), settings)
    if (steps := settings.pop("max_new_tokens", None)) is None:
        raise TypeError("max_new_tokens is needed for a model that has no generation_config")
    temperature, top_k, top_p = (settings.pop(*x) for x in _SAMPLING.items())
    config = getattr(model, "generation_config", None)
    special = [settings.pop(name, getattr(config, name, None)) for name in ("eos_token_id", "pad_token_id")]
    if settings:
        raise TypeError(f"only a model of transformers takes {', '.join(settings)}")

    def process(_: Tensor, logits: Tensor) -> Tensor:
        logits = logits / temperature
        if top_k and top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -math.inf)
        if top_p < 1:
            ranked, order = logits.softmax(1).sort(descending=True)
            is_cut = ranked.cumsum(1) - ranked >= top_p
            logits = logits.masked_fill(is_cut.scatter(1, order, is_cut), -math.inf)
        return logits

    return Plan(
        prompt, mask, {}, steps, do_sample, process, (), *_special_tokens(special[0], special[1], prompt)
    )


# Each with the value that changes nothing.
_SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}


def _check_sampling(settings: dict[str, Any]) -> None:
    check_count("max_new_tokens", settings.get("max_new_tokens"))
    check_count("top_k", settings.get("top_k") or None)
    if not 0 < (temperature := settings.get("temperature", 1)) < math.inf:
        raise ValueError(f"temperature must be positive and finite, got {temperature}")
    if not 0 < (top_p := settings.get("top_p", 1)) <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")


def _check_sampled(do_sample: bool, settings: dict[str, Any]) -> None:
    if not do_sample and any(settings.get(name, x) != x for name, x in _SAMPLING.items()):
        raise ValueError("temperature, top_k and top_p shape the draws of do_sample=True, which is not set")


def _check_one_segment(model: Any, inputs: Tensor) -> None:
    """Whisper would transcribe longer audio in several rounds, each with a prompt of its own."""
    if model.config.model_type == "whisper" and inputs.shape[-1] > (
        most := 2 * model.config.max_source_positions
    ):
        raise ValueError(
            f"Whisper reads {most} frames at a time, not {inputs.shape[-1]}. Cut the audio into pieces."
        )


def _checked_mask(input_ids: Tensor, mask: Tensor | None, accepted: set[str]) -> Tensor:
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int64, torch.int32):
        got = input_ids.dtype if isinstance(input_ids, Tensor) else type(input_ids).__name__
        raise TypeError(f"input_ids must be a tensor of int64 or int32, got {got}")
    if input_ids.dim() != 2 or input_ids.numel() == 0:
        raise ValueError(f"input_ids must have shape [B, T] and not be empty, got {tuple(input_ids.shape)}")
    if mask is None:
        return torch.ones_like(input_ids, dtype=torch.int64)
    if not isinstance(mask, Tensor) or mask.shape != input_ids.shape or (mask != mask.bool()).any():
        raise ValueError(
            f"attention_mask must be a tensor of zeros and ones of shape {tuple(input_ids.shape)}"
        )
    if not mask[:, -1].all():
        raise ValueError('a prompt ends in padding. Pad on the left: tokenizer.padding_side = "left"')
    if "attention_mask" not in accepted and not mask.all():
        raise ValueError("the model takes no attention_mask, so the prompts cannot be padded")
    return mask.to(input_ids.device, torch.int64)


def _check_length(model: nn.Module, mask: Tensor, max_new_tokens: int) -> None:
    limit = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    longest = int(mask.sum(1).max())
    # The last token is never passed through the model.
    if limit is not None and longest + max_new_tokens - 1 > limit:
        raise ValueError(
            f"the model has {limit} positions and the longest prompt takes {longest}, "
            f"so max_new_tokens can be at most {max(limit - longest + 1, 0)}, not {max_new_tokens}"
        )


def _special_tokens(eos: Any, pad: int | None, like: Tensor) -> tuple[Tensor, int]:
    ends = torch.as_tensor(() if eos is None else eos, dtype=torch.int64).flatten()
    return ends.to(like.device), int(ends[:1].sum() if pad is None else pad)
