"""How tokens are to be chosen. For a model of transformers, its own `generate` prepares that."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from uqkernels._core.checks import check_count
from uqkernels.hf.adapters import PREFIXES, active_adapter, needs_whole_sequence
from uqkernels.hf.caches import is_cache, with_tensors
from uqkernels.hf.generation.steps import DecodingStep, TransformersStep, arguments_of
from uqkernels.hf.generation.transformers_internals import decoding_loop, is_stateful
from uqkernels.hf.labels import pretrained
from uqkernels.tracing.replica import copy_tree

# Takes the sequences so far and [B, vocabulary] scores, as transformers' processors and criteria do.
Rule = Callable[[Tensor, Tensor], Tensor]

# Arguments for the model that hold nothing uncertain, so that every pass can take them as they are.
_PASSED_ON = frozenset({"attention_mask", "decoder_attention_mask", "task_ids", "use_cache"})
_ATTENTION_LAYERS = frozenset({"full_attention", "sliding_attention", "chunked_attention"})


class Plan(NamedTuple):
    """What a loop needs to continue `prompt`, the [B, T] ids that the decoder starts from.

    Attributes:
        model: a copy of the model's modules, with the hooks that peft sets for the time of its `generate`.
        step: calls that model for the next tokens.
        process: turns logits into the scores from which a token is chosen.
        has_ended: says which sequences end with their last token.
        pad: the token that follows an end.
        own_loop: runs transformers' decoding loop, with two rules for `process` and `has_ended`.
    """

    model: nn.Module
    prompt: Tensor
    step: DecodingStep
    do_sample: bool
    process: Rule
    has_ended: Rule
    pad: int
    num_beams: int = 1
    own_loop: Callable[[Rule, Rule], Any] | None = None


class _Finished(Exception):
    """Carries a result out of the model's `generate`, past whatever that would do with its sequences."""


def with_plan(
    model: nn.Module, inputs: Tensor, mask: Tensor | None, settings: dict[str, Any], work: Callable
) -> Any:
    """`work(plan)`. For a model of transformers it runs inside `generate`, in place of the decoding loop.

    `settings` are the arguments of `generate` that the user gave. `model` is a replica, as peft changes it.
    """
    _check_sampling(settings)
    inner = pretrained(model)
    can_generate = inner is not None and inner.can_generate()
    if can_generate and inner.config.is_encoder_decoder:
        if not isinstance(inputs, Tensor) or inputs.dim() < 2 or inputs.numel() == 0:
            raise ValueError("input_ids must be the encoder's input: a tensor [B, ...] that is not empty")
        _check_one_segment(inner, inputs)
    else:
        mask = _checked_mask(inputs, mask, arguments_of(model))
        inputs = inputs.long()
    if not can_generate:
        return work(_from_settings(model, inputs, mask, **settings))

    settings = dict(settings)
    if isinstance(ends := settings.get("eos_token_id"), Sequence):
        settings["eos_token_id"] = list(ends) or None
    # Transformers hands the tokenizer only to a loop of its own, so the stop strings are added here.
    strings = settings.pop("stop_strings", inner.generation_config.stop_strings)
    tokenizer = settings.pop("tokenizer", None)
    if strings is not None and tokenizer is None:
        raise ValueError("stop_strings needs the model's tokenizer: pass tokenizer=")
    given = {inner.main_input_name: inputs} | ({} if mask is None else {"attention_mask": mask})

    def loop(
        _: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **arguments: Any,
    ) -> None:
        _check_config(generation_config, settings, arguments)
        if strings is not None:
            from transformers import StopStringCriteria

            stopping_criteria.append(StopStringCriteria(tokenizer, strings))
        prepared = input_ids, logits_processor, stopping_criteria, generation_config, arguments
        raise _Finished(work(_from_transformers(model, given, *prepared)))

    owner: Any = model if _has_own_generate(model) else inner
    try:
        owner.generate(**given, **settings, stop_strings=None, custom_generate=loop)
    except _Finished as finished:
        return finished.args[0]
    raise TypeError(f"{type(inner).__name__}.generate does not use transformers' decoding loop")


def _has_own_generate(model: nn.Module) -> bool:
    """Whether `generate` speaks for the whole model. Any other wrapper may change the logits in `forward`."""
    is_peft = any(cls.__module__.startswith("peft.") for cls in type(model).__mro__)
    if not is_peft:
        return model is pretrained(model)
    # X-LoRA's `generate` is its `forward` without a cache, through hooks that no copy of it can run.
    return hasattr(type(model), "generate") and getattr(active_adapter(model), "peft_type", "") != "XLORA"


def _from_transformers(
    model: nn.Module,
    given: dict[str, Tensor],
    input_ids: Tensor,
    processors: Any,
    criteria: Any,
    config: Any,
    arguments: dict[str, Any],
) -> Plan:
    """The plan from what `generate` hands to its decoding loop. That has a row for each beam."""
    inner = pretrained(model)
    beams = config.num_beams
    prompt = input_ids[::beams]
    start = {name: _first_beams(x, beams) for name, x in arguments.items()}
    start.pop("encoder_outputs", None)
    if config.cache_implementation is not None:
        # A static or an offloaded cache holds the same values as the plain one that the model then makes.
        start = {name: x for name, x in start.items() if not is_cache(x)}

    has_encoder = inner.config.is_encoder_decoder
    mask = start.get("decoder_attention_mask" if has_encoder else "attention_mask")
    mask = torch.ones_like(prompt) if mask is None else mask.long()
    if not has_encoder and config.max_new_tokens is not None:
        _check_length(inner, mask, config.max_new_tokens)
    encoder_inputs = given if has_encoder else {}

    # Peft's loop keeps a tuned prefix in the cache. Without a cache, only its `forward` sees the prefix.
    has_prefix = getattr(active_adapter(model), "peft_type", "") in PREFIXES
    is_own = _has_own_generate(model) and (config.use_cache or not has_prefix)
    step: DecodingStep
    if is_own:
        # The loop will fill the cache that is in `start`.
        start = with_tensors(start, Tensor.clone)
        step = TransformersStep(
            mask, arguments_of(model), encoder_inputs, config.use_cache, _is_recurrent(inner), start
        )
    else:
        use_cache = config.use_cache and not needs_whole_sequence(model)
        step = DecodingStep(mask, arguments_of(model), encoder_inputs, use_cache, _is_recurrent(inner))

    def own_loop(process: Rule, has_ended: Rule) -> Any:
        # The loop calls the criteria, but also reads them one by one, so `has_ended` must pose as their list.
        watched = type("Watched", (type(criteria),), {"__call__": staticmethod(has_ended)})(criteria)
        # `process` makes the draws, from a generator of its own.
        config.do_sample = False
        config.return_dict_in_generate = config.disable_compile = True
        loop = decoding_loop(inner, beams)
        return loop(input_ids, process, watched, config, synced_gpus=False, **arguments)

    _, pad = _special_tokens(config.eos_token_id, config.pad_token_id, prompt)
    has_loop = beams > 1 or is_own
    return Plan(
        _copy(model),
        prompt,
        step,
        config.do_sample,
        processors,
        criteria,
        pad,
        beams,
        own_loop if has_loop else None,
    )


def _from_settings(model: nn.Module, prompt: Tensor, mask: Tensor | None, **settings: Any) -> Plan:
    """The plan for a model that has no `generate` of transformers."""
    do_sample = settings.pop("do_sample", False)
    _check_sampled(do_sample, settings)
    steps = settings.pop("max_new_tokens", None)
    if steps is None:
        raise TypeError("max_new_tokens is needed for a model that has no generation_config")
    temperature, top_k, top_p = (settings.pop(*x) for x in _SAMPLING.items())
    config = getattr(model, "generation_config", None)
    eos, pad = (settings.pop(name, getattr(config, name, None)) for name in ("eos_token_id", "pad_token_id"))
    ends, pad = _special_tokens(eos, pad, prompt)
    use_cache = settings.pop("use_cache")
    if settings:
        raise TypeError(f"only a model of transformers takes {', '.join(settings)}")
    mask = torch.ones_like(prompt) if mask is None else mask
    _check_length(pretrained(model) or model, mask, steps)

    def process(_: Tensor, logits: Tensor) -> Tensor:
        logits = logits / temperature
        if top_k and top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -math.inf)
        if top_p < 1:
            ranked, order = logits.softmax(1).sort(descending=True)
            is_cut = ranked.cumsum(1) - ranked >= top_p
            logits = logits.masked_fill(is_cut.scatter(1, order, is_cut), -math.inf)
        return logits

    def has_ended(sequences: Tensor, _: Tensor) -> Tensor:
        return torch.isin(sequences[:, -1], ends) | (sequences.shape[1] >= prompt.shape[1] + steps)

    step = DecodingStep(mask, arguments_of(model), {}, use_cache, is_recurrent=False)
    return Plan(model, prompt, step, do_sample, process, has_ended, pad)


def _first_beams(x: Any, beams: int) -> Any:
    """One row for each prompt. Positions along several axes, as Qwen2-VL has them, are [axes, B, T]."""
    if not isinstance(x, Tensor):
        return x
    return x[:, ::beams] if x.dim() == 3 and not x.is_floating_point() else x[::beams]


def _copy(model: nn.Module) -> nn.Module:
    return copy_tree(list(model.modules()), lambda x: x)


def _is_recurrent(model: Any) -> bool:
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    return is_stateful(model) or not _ATTENTION_LAYERS.issuperset(kinds)


def _check_config(config: Any, settings: dict[str, Any], arguments: dict[str, Any]) -> None:
    _check_sampled(config.do_sample, settings)
    if config.num_return_sequences > 1:
        raise ValueError("num_return_sequences must be 1. Repeat the prompts in the batch instead.")
    if config.num_beams > 1 and config.do_sample:
        raise ValueError("a beam search cannot sample. Pass num_beams=1 or do_sample=False.")
    mode = config.get_generation_mode().value
    if mode not in ("greedy_search", "sample", "beam_search", "assisted_generation"):
        raise ValueError(f"these settings ask for {mode}, but generate is greedy, samples or searches beams")
    if others := (settings.keys() & arguments.keys()) - _PASSED_ON:
        raise TypeError(f"generate cannot pass {', '.join(sorted(others))} on to the model")


# The settings that shape a draw, each with the value that changes nothing.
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
    if model.config.model_type != "whisper":
        return
    most = 2 * model.config.max_source_positions
    if inputs.shape[-1] > most:
        raise ValueError(
            f"Whisper reads {most} frames at a time, not {inputs.shape[-1]}. Cut the audio into pieces."
        )


def _checked_mask(input_ids: Tensor, mask: Tensor | None, accepted: frozenset[str]) -> Tensor | None:
    if not isinstance(input_ids, Tensor) or input_ids.dtype not in (torch.int64, torch.int32):
        got = input_ids.dtype if isinstance(input_ids, Tensor) else type(input_ids).__name__
        raise TypeError(f"input_ids must be a tensor of int64 or int32, got {got}")
    if input_ids.dim() != 2 or input_ids.numel() == 0:
        raise ValueError(f"input_ids must have shape [B, T] and not be empty, got {tuple(input_ids.shape)}")
    if mask is None:
        return None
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
    if limit is not None and limit > 0 and longest + max_new_tokens - 1 > limit:
        raise ValueError(
            f"the model has {limit} positions and the longest prompt takes {longest}, "
            f"so max_new_tokens can be at most {max(limit - longest + 1, 0)}, not {max_new_tokens}"
        )


def _special_tokens(eos: Any, pad: int | None, like: Tensor) -> tuple[Tensor, int]:
    """The tokens that end a sequence, and the one that follows an end."""
    ends = torch.as_tensor(() if eos is None else eos, dtype=torch.int64).flatten()
    return ends.to(like.device), int(ends[:1].sum() if pad is None else pad)
