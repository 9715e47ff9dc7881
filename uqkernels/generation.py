"""Generating tokens from a causal language model, with the uncertainty of each."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core import checks
from uqkernels._core.checks import check_count
from uqkernels._core.precision import widened
from uqkernels.engines.generation_caches import RollingCaches
from uqkernels.likelihoods import Classification
from uqkernels.pipeline import Pipeline
from uqkernels.prediction.prediction import Prediction
from uqkernels.predictor import Predictor
from uqkernels.tracing.names import canonical_modules
from uqkernels.tracing.readout import Facts, Readout


@dataclass(frozen=True, eq=False)
class Generation:
    """B sequences, and for each of N steps the uncertainty of the next token given the tokens before it.

    The measures are [B, N], in float32 or wider, and NaN after the end of a sequence.

    Attributes:
        sequences: [B, prompt + N], the prompts and their continuations. Padding follows an end.
        mask: [B, N], True for generated tokens, the end-of-sequence token included.
        probability: the expected softmax of the chosen token.
        logit_var: the variance of its logit.
        entropy: of the expected softmax over the vocabulary, in nats.
        mutual_information: the part of that entropy which comes from uncertain parameters.
    """

    sequences: Tensor
    mask: Tensor
    probability: Tensor
    logit_var: Tensor
    entropy: Tensor
    mutual_information: Tensor

    @property
    def tokens(self) -> Tensor:
        """[B, N], the sequences without their prompts."""
        return self.sequences[:, -self.mask.shape[1] :]


@torch.no_grad()
def generate(
    predictor: Predictor,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    *,
    max_new_tokens: int,
    do_sample: bool = False,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    seed: int = 0,
    eos_token_id: int | Sequence[int] | None = None,
    pad_token_id: int | None = None,
    use_cache: bool = True,
) -> Generation:
    """Continues each prompt with tokens chosen from the mean logits.

    The cache carries the uncertainty of its keys and values, so a step passes only its new token through
    the model. The predictor's calibration applies at every step, and its `output` is not used.

    Args:
        predictor: with the method "tangents", "moments" or "mc". "adjoint" serves only a
            `LinearizedPosterior` of the last layer, and elsewhere "auto" means "tangents".
        input_ids, attention_mask: [B, T], padded on the left.
        do_sample: whether to draw each token, instead of taking the likeliest.
        temperature, top_k, top_p: shape those draws as in transformers. They leave the measures alone.
        seed: decides those draws. The predictor's seed decides the draws of the parameters.
        eos_token_id: the tokens that end a sequence. The default is from the model's `generation_config`.
            With `()`, none does.
        pad_token_id: follows an end. The default is from there too, or else the first `eos_token_id`.
        use_cache: with False, every step passes the whole sequence through the model.
    """
    if not isinstance(predictor, Predictor):
        raise TypeError(f"predictor must be a Predictor, got {type(predictor).__name__}")
    check_count("max_new_tokens", checks.count("max_new_tokens", max_new_tokens))
    model = next(canonical_modules(predictor.model))[1]
    if type(model) is nn.ModuleList:  # The members of an ensemble.
        model = next(canonical_modules(model[0]))[1]
    accepted = _arguments_of(model)
    seen = _checked_mask(input_ids, attention_mask, accepted)
    _check_length(model, seen, max_new_tokens)
    choose = _chooser(do_sample, temperature, top_k, top_p, seed, input_ids.device)
    ends, pad = _special_tokens(model, eos_token_id, pad_token_id, input_ids)
    pipeline = _for_next_tokens(predictor.pipeline)

    caches, sequences, steps = RollingCaches(), input_ids, []
    is_running = torch.ones_like(input_ids[:, 0], dtype=torch.bool)
    for step in range(max_new_tokens):
        first = -1 if use_cache and step else 0
        offered = {"attention_mask": seen, "use_cache": use_cache, "logits_to_keep": 1}
        # Padding shifts no position, so a prompt gets the same answer alone and in any batch.
        offered["position_ids"] = (seen.cumsum(1) - 1).clamp_min(0)[:, first:]
        kwargs = {x: offered[x] for x in offered if x in accepted}
        request = pipeline.request(predictor.model, (sequences[:, first:],), kwargs)
        if use_cache:
            # A pass with a cache cannot be repeated, as a summary of the draws may need.
            request.call.caches, request = caches, replace(request, sink=None)
        prediction = pipeline.prediction(pipeline.estimate(request), request.call.reading)
        if use_cache:
            caches.advance()

        token = choose(prediction.mean)
        steps.append((is_running, *(x.where(is_running, math.nan) for x in _measures(prediction, token))))
        sequences = torch.cat([sequences, token.where(is_running, pad).to(sequences.dtype)[:, None]], 1)
        seen = torch.cat([seen, torch.ones_like(seen[:, :1])], 1)
        is_running = is_running & ~torch.isin(token, ends)
        if len(ends) and not is_running.any():
            break
    return Generation(sequences, *(torch.stack(x, 1) for x in zip(*steps, strict=True)))


def _measures(prediction: Prediction, token: Tensor) -> tuple[Tensor, ...]:
    chosen = (x.gather(1, token[:, None])[:, 0] for x in (prediction.probs(), prediction.var))
    return *chosen, prediction.entropy(), prediction.mutual_information()


def _for_next_tokens(pipeline: Pipeline) -> Pipeline:
    """The pipeline for the classes of the last position."""
    if pipeline.likelihood not in (None, Classification.name):
        raise ValueError(f"tokens are classes, but the predictor's likelihood is {pipeline.likelihood!r}")
    estimator = pipeline.estimator.for_generation(pipeline.posterior.form)
    readout = Readout(_last_logits, Classification.name, None, Facts(), pipeline.readout.is_literal)
    return replace(pipeline, estimator=estimator, readout=readout)


def _last_logits(result: Any) -> Tensor:
    logits = getattr(result, "logits", result)
    if not isinstance(logits, Tensor) or logits.dim() != 3:
        raise TypeError("the model must return [B, T, vocabulary] logits, or a result with such .logits")
    return logits[:, -1]


def _arguments_of(model: nn.Module) -> set[str]:
    """The names that the model's `forward` takes, or passes on to a model inside it, as PEFT's does."""
    names: set[str] = set()
    for module in model.modules():
        parameters = inspect.signature(module.forward).parameters
        if module is model or "input_ids" in parameters:
            names |= parameters.keys()
            if all(x.kind is not x.VAR_KEYWORD for x in parameters.values()):
                break
    return names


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


def _special_tokens(model: nn.Module, eos: Any, pad: int | None, like: Tensor) -> tuple[Tensor, int]:
    config = getattr(model, "generation_config", None)
    eos = getattr(config, "eos_token_id", None) if eos is None else eos
    pad = getattr(config, "pad_token_id", None) if pad is None else pad
    ends = torch.as_tensor(() if eos is None else eos, dtype=torch.int64, device=like.device).flatten()
    return ends, int(ends[:1].sum() if pad is None else pad)


def _chooser(
    do_sample: bool, temperature: float, top_k: int | None, top_p: float, seed: int, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """The function from [B, vocabulary] logits to a token for each sequence."""
    if not do_sample:
        if (temperature, top_k, top_p) != (1, None, 1):
            raise ValueError(
                "temperature, top_k and top_p shape the draws of do_sample=True, which is not set"
            )
        return lambda logits: logits.argmax(1)
    check_count("top_k", top_k)
    if not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite, got {temperature}")
    if not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, got {top_p}")
    generator = torch.Generator(device).manual_seed(int(checks.count("seed", seed)) % 2**63)

    def draw(logits: Tensor) -> Tensor:
        logits = widened(logits) / temperature
        if top_k is not None and top_k < logits.shape[1]:
            logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -math.inf)
        probs = logits.softmax(1)
        if top_p < 1:
            ranked, order = probs.sort(descending=True)
            probs = probs.scatter(1, order, ranked.masked_fill(ranked.cumsum(1) - ranked >= top_p, 0))
        return torch.multinomial(probs, 1, generator=generator)[:, 0]

    return draw
