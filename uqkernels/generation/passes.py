"""The passes of one generation: ordinary ones that give logits, and uncertain ones that give measures."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from uqkernels._core.labels import pretrained
from uqkernels.engines.generation_caches import RollingCaches
from uqkernels.generation.plan import Plan, arguments_of
from uqkernels.likelihoods import Classification
from uqkernels.pipeline import Pipeline
from uqkernels.prediction.prediction import Prediction
from uqkernels.tracing.readout import Facts, Output, Readout
from uqkernels.tracing.replica import replicate


def for_tokens(pipeline: Pipeline, model: nn.Module, output: Output) -> Pipeline:
    """The pipeline with `output` for its own, as logits over a vocabulary."""
    is_literal, is_known = pipeline.readout.is_literal, pretrained(model) is not None
    return replace(
        pipeline, readout=Readout(output, Classification.name, -1, Facts(), is_literal, {}, is_known)
    )


class Passes:
    """One walk along the sequences. With a cache, each pass reads only the tokens that are new to it."""

    def __init__(
        self, pipeline: Pipeline, model: nn.Module, member: nn.Module, plan: Plan, use_cache: bool
    ) -> None:
        """`member` is the model, or for an ensemble one of its members."""
        self._model, self._plan, self._accepted = model, plan, arguments_of(member)
        self._caches, self._read, self._kept = RollingCaches() if use_cache else None, 0, 1
        self._replica: nn.Module | None = None
        # A last layer's closed form reads its rows as they lie.
        self._is_flat = not pipeline.posterior.form.subspace.is_head
        self._pipeline = for_tokens(pipeline, member, self._last_logits)

    def logits(self, sequences: Tensor) -> Tensor:
        """The model's own for the next token, [B, vocabulary]."""
        args, kwargs = self._arguments(sequences, 1)
        if self._replica is None:
            self._replica = replicate(
                self._pipeline.request(self._model, args, kwargs).call.model, lambda x: x
            )
        replica, caches = self._replica, self._caches

        def run() -> Any:
            return caches.run(replica, args, kwargs) if caches else replica(*args, **kwargs)

        logits, _ = self._pipeline.readout.read(run, (args, kwargs), None, None)
        self._advance(sequences)
        return logits.flatten(0, -2)

    def predict(self, sequences: Tensor, count: int) -> Prediction:
        """For the token after each of the last `count` of the `sequences`, with B x count decisions."""
        request = self._pipeline.request(self._model, *self._arguments(sequences, count))
        if self._caches:
            request.call.caches = self._caches
            if not self._pipeline.estimator.keeps_mean:  # Its summary of the draws may need a second pass.
                request = replace(request, sink=None)
        prediction = self._pipeline.prediction(self._pipeline.estimate(request), request.call.reading)
        self._advance(sequences)
        return prediction

    def _arguments(self, sequences: Tensor, kept: int) -> tuple[tuple, dict[str, Any]]:
        plan, new, self._kept = self._plan, sequences[:, self._read :], kept
        mask = torch.nn.functional.pad(plan.mask, (0, sequences.shape[1] - plan.mask.shape[1]), value=1)
        if plan.encoder_inputs:
            own = {"decoder_input_ids": new, "decoder_attention_mask": mask, "use_cache": bool(self._caches)}
            return (), plan.encoder_inputs | {x: own[x] for x in own if x in self._accepted}
        offered = {"attention_mask": mask, "use_cache": bool(self._caches), "logits_to_keep": kept}
        # Padding shifts no position, so a prompt gets the same answer alone and in any batch.
        offered["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)[:, self._read :]
        return (new,), {x: offered[x] for x in offered if x in self._accepted}

    def _advance(self, sequences: Tensor) -> None:
        if self._caches:
            self._caches.advance()
            self._read = sequences.shape[1]

    def _last_logits(self, result: Any) -> Tensor:
        logits = getattr(result, "logits", result)
        if not isinstance(logits, Tensor) or logits.dim() != 3 or logits.shape[1] < self._kept:
            raise TypeError("the model must return [B, T, vocabulary] logits, or a result with such .logits")
        logits = logits if logits.shape[1] == self._kept else logits[:, -self._kept :]
        return logits.flatten(0, 1) if self._is_flat else logits
