"""The uncertain passes of one generation, and the check that they see the logits that chose the tokens."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from uqkernels._core.precision import product_dtype, widened
from uqkernels.estimators.pipeline import Pipeline
from uqkernels.hf.generation.caches import RollingCaches
from uqkernels.hf.generation.plan import Plan
from uqkernels.hf.generation.writing import Text
from uqkernels.hf.labels import pretrained
from uqkernels.prediction.estimate import Estimate
from uqkernels.prediction.likelihoods import Classification
from uqkernels.prediction.prediction import Prediction
from uqkernels.structure.readout import Facts, Output, Reading, Readout
from uqkernels.tracing.errors import UnsupportedOpError


def for_tokens(pipeline: Pipeline, model: nn.Module, output: Output) -> Pipeline:
    """The pipeline with `output` for its own, as logits over a vocabulary."""
    is_literal, is_known = pipeline.readout.is_literal, pretrained(model) is not None
    return replace(
        pipeline, readout=Readout(output, Classification.name, -1, Facts(), is_literal, {}, is_known)
    )


class Passes:
    """One walk along the sequences. With a cache, each pass reads only the tokens that are new to it."""

    def __init__(self, pipeline: Pipeline, plans: Sequence[Plan]) -> None:
        """There is a plan for each member of an ensemble, or one for the model."""
        models = [plan.model for plan in plans]
        self._model = models[0] if len(models) == 1 else nn.ModuleList(models)
        self.caches = RollingCaches([plan.step for plan in plans])
        self._use_cache = any(plan.step.use_cache for plan in plans)
        # A last layer's closed form reads its rows as they lie.
        is_head = pipeline.posterior.form.subspace.is_head
        # The tree of these replicas holds their state, so it must not stay with the Predictor.
        pipeline = replace(pipeline, derived=replace(pipeline.derived, tree=None))
        self._pipeline = for_tokens(pipeline, models[0], None if is_head else lambda x: x.flatten(0, 1))
        self._rounding = _rounding(self._model)

    def estimate(self, sequences: Tensor, count: int, keeps_draws: bool = False) -> tuple[Estimate, Reading]:
        """For the token after each of the last `count` of the `sequences`, with B x count decisions."""
        request = self._pipeline.request(self._model, (sequences, count), {})
        request.call.caches = self.caches
        # Otherwise a summary of the draws may need a second pass, for which there is no cache.
        may_summarize = self._pipeline.estimator.keeps_mean or not self._use_cache
        if keeps_draws or not may_summarize:
            request = replace(request, sink=None)
        estimate = self._pipeline.estimate(request)
        self.caches.advance()
        return estimate, request.call.reading

    def predict(self, sequences: Tensor, count: int) -> Prediction:
        return self._pipeline.prediction(*self.estimate(sequences, count))

    def follow(self, text: Text, *, is_exact: bool) -> Prediction:
        """For the steps of `text`, whose last token is never passed through the model."""
        found = self.estimate(text.sequences[:, :-1], text.mask.shape[1])
        return self.checked(*found, text, is_exact=is_exact)

    def checked(self, estimate: Estimate, reading: Reading, text: Text, *, is_exact: bool) -> Prediction:
        """It raises unless the mean has the logits from which the tokens of `text` were chosen.

        A pass that `is_exact` repeats the writer's own call. Only a gross difference is then a fault, as
        rounding can send a token to another expert.
        """
        prediction = self._pipeline.prediction(estimate, reading)
        logits = prediction.mean.reshape(*text.mask.shape, -1)
        tolerance = max(32 * self._rounding, 0.02) if is_exact else max(4 * self._rounding, 1e-4)
        if (error := _relative_error(logits, text)) > tolerance:
            raise UnsupportedOpError(
                f"an uncertain pass of {type(self._model).__name__} gives logits that differ by {error:.0%} "
                "from those that chose the tokens. The model draws noise, or keeps a state that its cache "
                "does not hold exactly. Try use_cache=False."
            )
        return prediction


def _relative_error(logits: Tensor, text: Text) -> float:
    """The root mean square over a sequence's largest logits, for the sequence where that is worst."""
    got = widened(logits.gather(2, text.top_tokens))
    counts = text.mask[..., None] & text.top_logits.isfinite()
    # A beam search shows log-probabilities, so each step may have its own shift.
    errors = got - text.top_logits
    errors = errors - errors[..., :1]
    error, size = (x.where(counts, 0).norm(dim=(1, 2)) for x in (errors, got))
    return float((error / size).where(error != 0, 0).nan_to_num(1).max())


def _rounding(model: nn.Module) -> float:
    """The coarsest relative rounding of the model's products. Quantized weights are taken for bfloat16."""
    dtypes = {product_dtype(x) if x.is_floating_point() else torch.bfloat16 for x in model.parameters()}
    return max((torch.finfo(x).eps for x in dtypes if x.itemsize > 1), default=0.0)
