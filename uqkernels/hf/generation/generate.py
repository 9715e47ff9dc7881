"""Generating tokens from a language model, with the uncertainty of each.

A linearized method's mean is the model's own. So the model's own loop writes the text, and uncertain passes
measure it, many tokens at once where that gives the same logits. Other methods choose from their own mean.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core import checks
from uqkernels.estimators.pipeline import Pipeline
from uqkernels.hf.adapters import is_activated_lora
from uqkernels.hf.generation.padded import PaddedSteps, can_pad, replayer_of
from uqkernels.hf.generation.passes import Passes
from uqkernels.hf.generation.plan import Plan, with_plan
from uqkernels.hf.generation.writing import Text, Writer, own_logits
from uqkernels.hf.labels import pretrained
from uqkernels.prediction.likelihoods import Classification
from uqkernels.prediction.prediction import Prediction
from uqkernels.predictor import Predictor
from uqkernels.serving.replay.replayer import Replayer
from uqkernels.tracing.names import canonical_modules
from uqkernels.tracing.overrides import override_for
from uqkernels.tracing.replica import replicate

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

    A length past the model's `max_position_embeddings` is refused. A beam search needs "tangents" or
    "adjoint", and can neither sample nor stream. For several sequences from one prompt, repeat the prompt.

    A module that is not from transformers must take token ids first, and return [B, T, vocabulary] logits,
    bare or as `.logits`. It gets `attention_mask`, `position_ids`, `use_cache` and `logits_to_keep` if it
    takes them. A field `cache` or `past_key_values` of its result is passed back under that name. It needs
    `max_new_tokens`, and takes no further `settings`.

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
    replayer = replayer_of(pipeline, predictor.model)
    pipeline = replace(pipeline, estimator=pipeline.estimator.for_generation(pipeline.posterior.form))
    if streamer is not None and not callable(streamer):
        raise TypeError(f"streamer must be a function of a Generation, got {type(streamer).__name__}")
    seed = int(checks.count("seed", seed)) % 2**63
    named = {
        "max_new_tokens": max_new_tokens,
        "do_sample": do_sample,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "eos_token_id": eos_token_id,
        "pad_token_id": pad_token_id,
        "use_cache": bool(use_cache),
    }
    settings |= {name: x for name, x in named.items() if x is not None}
    first, *others = _members(pipeline, predictor.model)
    other_plans = [with_plan(x, input_ids, attention_mask, settings, lambda plan: plan) for x in others]

    def work(plan: Plan) -> Generation:
        if plan.num_beams > 1 and (streamer is not None or not pipeline.estimator.keeps_mean):
            raise ValueError(
                'a beam search needs method="tangents" or "adjoint", and no streamer. Pass num_beams=1.'
            )
        # A pass over many tokens needs a causal model. Models with a cache, or of transformers, are causal.
        is_causal = use_cache or pretrained(first) is not None
        if pipeline.estimator.keeps_mean and is_causal and streamer is None:
            return _measured(pipeline, plan, Writer(plan, seed).write(own_logits(first, plan)))
        return _token_by_token(pipeline, first, [plan, *other_plans], seed, streamer, replayer)

    return with_plan(first, input_ids, attention_mask, settings, work)


def checked_pipeline(predictor: Predictor) -> Pipeline:
    """The Predictor's pipeline, after checking that its outputs may be tokens."""
    if not isinstance(predictor, Predictor):
        raise TypeError(f"predictor must be a Predictor, got {type(predictor).__name__}")
    if predictor.likelihood not in (None, Classification.name):
        raise ValueError(f"tokens are classes, but the predictor's likelihood is {predictor.likelihood!r}")
    return predictor.pipeline


def _members(pipeline: Pipeline, model: nn.Module) -> list[nn.Module]:
    """A replica of the model, or of each member of an ensemble, which rounds exactly as the original does."""
    model = _unwrapped(pipeline.request(model, (), {}).call.model)
    members = list(map(_unwrapped, model)) if type(model) is nn.ModuleList else [model]
    replicas = [replicate(x, may_draw=not pipeline.estimator.keeps_mean) for x in members]
    for member, replica in zip(members, replicas, strict=True):
        for name in _fused(member):
            vars(replica.get_submodule(name)).pop("forward", None)
    return replicas


def _fused(model: nn.Module) -> list[str]:
    """The modules for which a replica has a fused function. That rounds in another way than their own."""
    return [name for name, x in model.named_modules() if _is_fused(x)]


def _is_fused(module: nn.Module) -> bool:
    method, _ = override_for(type(module)) or (None, None)
    return method == "forward" and "forward" not in vars(module) and not isinstance(module, nn.Dropout)


def _unwrapped(model: nn.Module) -> Any:
    return next(canonical_modules(model))[1]


def _token_by_token(
    pipeline: Pipeline,
    model: nn.Module,
    plans: list[Plan],
    seed: int,
    streamer: Callable | None,
    replayer: Replayer,
) -> Generation:
    """Measures each token before the next one is chosen."""
    passes = Passes(pipeline, plans)
    padded: PaddedSteps | None = None
    steps: list[tuple[Tensor, ...]] = []
    predictions: list[Prediction] = []
    # A last layer is measured by an ordinary pass, which a second one would only repeat.
    is_ordinary = pipeline.posterior.form.subspace.is_head and not _fused(model)
    mean_chooses = is_ordinary or not pipeline.estimator.keeps_mean

    def mean_logits(sequences: Tensor) -> Tensor:
        predictions.append(passes.predict(sequences, 1))
        return predictions[0].mean.flatten(0, -2)

    def after_own_pass(text: Text) -> Prediction:
        nonlocal padded
        if len(steps) == 1 and can_pad(passes, plans[0]):
            padded = PaddedSteps(passes, plans[0], replayer)
        if padded is not None and (prediction := padded.follow(text)) is not None:
            return prediction
        padded = None
        return passes.follow(text, is_exact=True)

    def measure(text: Text) -> None:
        steps.append(_measures(predictions.pop() if mean_chooses else after_own_pass(text), text))
        if streamer is not None:
            streamer(Generation(text.sequences, *steps[-1]))

    logits_after = mean_logits if mean_chooses else own_logits(model, plans[0])
    return _joined(Writer(plans[0], seed, measure).write(logits_after), steps)


def _measured(pipeline: Pipeline, plan: Plan, text: Text) -> Generation:
    """Measures a finished text, by the fastest route that gives the logits from which it was written."""

    def in_passes(size: int) -> Generation:
        passes = Passes(pipeline, [plan])
        steps = []
        done = 0
        while done < text.mask.shape[1]:
            # Given several tokens, some models ignore their recurrent state.
            count = 1 if done and plan.step.is_recurrent and plan.step.use_cache else size
            part = text.steps(done, done + count)
            steps.append(_measures(passes.follow(part, is_exact=count == 1), part))
            done += count
        return _joined(text, steps)

    size = min(_TOKENS_PER_PASS // len(text.mask), text.mask.shape[1])
    if size > 1 and not is_activated_lora(plan.model):
        # On many tokens a model may give other logits, or fail in any way. A real fault is raised below.
        with contextlib.suppress(Exception):
            return in_passes(size)
    return in_passes(1)


def _measures(prediction: Prediction, text: Text) -> tuple[Tensor, ...]:
    """The fields of a `Generation` after its sequences."""
    mask = text.mask
    column = text.sequences[:, -mask.shape[1] :].where(mask, 0).reshape(-1, 1)
    chosen = (x.flatten(0, -2).gather(1, column) for x in (prediction.probs(), prediction.var))
    each = *chosen, prediction.entropy(), prediction.mutual_information()
    return mask, *(x.view(mask.shape).where(mask, math.nan) for x in each)


def _joined(text: Text, steps: list[tuple[Tensor, ...]]) -> Generation:
    return Generation(text.sequences, *(torch.cat(x, 1) for x in zip(*steps, strict=True)))
