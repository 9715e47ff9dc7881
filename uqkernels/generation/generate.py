"""Generating tokens from a language model, with the uncertainty of each.

A linearized method's mean is the model's own. So ordinary passes choose the text, and uncertain ones then
measure many tokens at once, with their products at full speed. Other methods choose from their own mean.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core import checks
from uqkernels._core.labels import pretrained
from uqkernels._core.precision import widened
from uqkernels.generation.passes import Passes
from uqkernels.generation.plan import Plan, plan_for
from uqkernels.likelihoods import Classification
from uqkernels.pipeline import Pipeline
from uqkernels.prediction.prediction import Prediction
from uqkernels.predictor import Predictor
from uqkernels.tracing.names import canonical_modules

# One uncertain pass measures about this many tokens, over all sequences.
_TOKENS_PER_PASS = 128


@dataclass(frozen=True, eq=False)
class Generation:
    """B sequences, and for each of N steps the uncertainty of the next token given the tokens before it.

    The measures are [B, N], in float32 or wider, and NaN after the end of a sequence.

    Attributes:
        sequences: [B, prompt + N], the prompts and their continuations. Padding follows an end. With an
            encoder, the prompt is the tokens that the decoder starts from.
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
    max_new_tokens: int | None = None,
    do_sample: bool | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int = 0,
    eos_token_id: int | Sequence[int] | None = None,
    pad_token_id: int | None = None,
    use_cache: bool = True,
    streamer: Callable[[Generation], Any] | None = None,
    **settings: Any,
) -> Generation:
    """Continues each prompt as `model.generate` would, and measures the uncertainty of each new token.

    What is None comes from the model's `generation_config`. The predictor's calibration applies to every
    token, and its `output` is not used.

    Args:
        predictor: with the method "tangents", "moments" or "mc". "adjoint" serves only a
            `LinearizedPosterior` of the last layer, and elsewhere "auto" means "tangents".
        input_ids, attention_mask: [B, T], padded on the left. For a model with an encoder, its input, such
            as Whisper's features.
        do_sample: whether to draw each token, instead of taking the likeliest.
        temperature, top_k, top_p: shape those draws as in transformers. They leave the measures alone.
        seed: decides those draws. The predictor's seed decides the draws of the parameters.
        eos_token_id: the tokens that end a sequence. With `()`, none does.
        pad_token_id: follows an end. Without one, the first `eos_token_id` does.
        use_cache: with False, every pass reads the whole sequence.
        streamer: is called with a `Generation` of one step, as soon as that token is chosen.
        settings: further arguments of a transformers model's `generate`, such as `repetition_penalty`.
    """
    pipeline = checked_pipeline(predictor)
    pipeline = replace(pipeline, estimator=pipeline.estimator.for_generation(pipeline.posterior.form))
    member = next(canonical_modules(predictor.model))[1]
    if type(member) is nn.ModuleList:  # An ensemble.
        member = next(canonical_modules(member[0]))[1]
    if streamer is not None and not callable(streamer):
        raise TypeError(f"streamer must be a function of a Generation, got {type(streamer).__name__}")
    named = {"max_new_tokens": max_new_tokens, "do_sample": do_sample, "temperature": temperature}
    given = named | {
        "top_k": top_k,
        "top_p": top_p,
        "eos_token_id": eos_token_id,
        "pad_token_id": pad_token_id,
    }
    plan = plan_for(
        member, input_ids, attention_mask, settings | {k: x for k, x in given.items() if x is not None}
    )
    generator = torch.Generator(plan.prompt.device).manual_seed(int(checks.count("seed", seed)) % 2**63)
    plain, uncertain = (Passes(pipeline, predictor.model, member, plan, use_cache) for _ in range(2))

    # A pass over many tokens needs a causal model. One with a cache is, and so is one of transformers.
    is_causal = use_cache or pretrained(member) is not None
    if pipeline.estimator.keeps_mean and is_causal and streamer is None:
        return _measured(uncertain, *(_searched(plan) if plan.search else _written(plan, plain, generator)))
    if plan.search:
        raise ValueError(
            'a beam search needs method="tangents" or "adjoint", and no streamer. Pass num_beams=1.'
        )
    predictions, steps = [], []

    def mean_logits(sequences: Tensor) -> Tensor:
        predictions.append(uncertain.predict(sequences, 1))
        return predictions[0].mean.flatten(0, -2)

    for sequences, is_running in _steps(plan, mean_logits, generator):
        steps.append(_measures(predictions.pop(), sequences[:, -1:], is_running[:, None]))
        if streamer is not None:
            streamer(Generation(sequences, *steps[-1]))
    return _joined(sequences, steps)


def checked_pipeline(predictor: Predictor) -> Pipeline:
    """That of a Predictor whose outputs may be tokens."""
    if not isinstance(predictor, Predictor):
        raise TypeError(f"predictor must be a Predictor, got {type(predictor).__name__}")
    if predictor.likelihood not in (None, Classification.name):
        raise ValueError(f"tokens are classes, but the predictor's likelihood is {predictor.likelihood!r}")
    return predictor.pipeline


def _steps(
    plan: Plan, logits_after: Callable[[Tensor], Tensor], generator: torch.Generator
) -> Iterator[tuple[Tensor, Tensor]]:
    """The sequences after each step, and which of them were still running."""
    sequences, is_running = plan.prompt, torch.ones_like(plan.prompt[:, 0], dtype=torch.bool)
    for _ in range(plan.steps):
        logits = plan.process(sequences.long(), widened(logits_after(sequences)).clone())
        if plan.do_sample:
            token = torch.multinomial(logits.softmax(1), 1, generator=generator)[:, 0]
        else:
            token = logits.argmax(1)
        sequences = torch.cat([sequences, token.where(is_running, plan.pad).to(sequences.dtype)[:, None]], 1)
        yield sequences, is_running
        is_running = is_running & ~torch.isin(token, plan.ends)
        for stops in plan.stops:
            is_running = is_running & ~torch.as_tensor(stops(sequences, logits), device=token.device)
        if not is_running.any():
            return


def _written(plan: Plan, passes: Passes, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """The finished sequences, and the mask of their new tokens."""
    masks = []
    for sequences, is_running in _steps(plan, passes.logits, generator):  # noqa: B007
        masks.append(is_running)
    return sequences, torch.stack(masks, 1)


def _searched(plan: Plan) -> tuple[Tensor, Tensor]:
    assert plan.search
    sequences = plan.search()
    is_end = torch.isin(sequences[:, plan.prompt.shape[1] :], plan.ends).long()
    return sequences, is_end.cumsum(1) == is_end


def _measured(passes: Passes, sequences: Tensor, mask: Tensor) -> Generation:
    steps, end = [], sequences.shape[1] - mask.shape[1]
    for some in mask.split(max(_TOKENS_PER_PASS // len(mask), 1), 1):
        first, end = end, end + some.shape[1]
        # The last token is never passed through the model.
        prediction = passes.predict(sequences[:, : end - 1], some.shape[1])
        steps.append(_measures(prediction, sequences[:, first:end], some))
        del prediction  # Or it would stand beside the next one.
    return _joined(sequences, steps)


def _measures(prediction: Prediction, tokens: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    """The fields of a `Generation` after its sequences."""
    column = tokens.long().where(mask, 0).reshape(-1, 1)
    chosen = (x.flatten(0, -2).gather(1, column) for x in (prediction.probs(), prediction.var))
    each = *chosen, prediction.entropy(), prediction.mutual_information()
    return mask, *(x.view(mask.shape).where(mask, math.nan) for x in each)


def _joined(sequences: Tensor, steps: list[tuple[Tensor, ...]]) -> Generation:
    return Generation(sequences, *(torch.cat(x, 1) for x in zip(*steps, strict=True)))
