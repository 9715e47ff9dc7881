"""The log-probability of given answers. It is one number, so one backward pass gives its variance."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from uqkernels._core.data import Batch
from uqkernels._core.precision import widened, without_autocast
from uqkernels.engines.jacobians.jacobian import Jacobian, jacobian_at
from uqkernels.engines.linearization import differentiating
from uqkernels.estimators.base import Request
from uqkernels.estimators.perturbations import perturbations
from uqkernels.hf.generation.generate import checked_pipeline
from uqkernels.hf.generation.passes import for_tokens
from uqkernels.hf.generation.steps import arguments_of
from uqkernels.hf.labels import IGNORED, NextTokens, inputs_and_targets, keywords_of, pretrained
from uqkernels.moments import Moments
from uqkernels.prediction.likelihoods import Classification
from uqkernels.predictor import Predictor


@differentiating()
def score(
    predictor: Predictor, input_ids: Tensor, attention_mask: Tensor | None = None, *, labels: Tensor
) -> Moments:
    """The model's log-probability of each example's labels, [B], and its variance in the linearized model.

    A calibration's scale applies to the variance. The predictor's `output` is not used, and of its
    method only the precision.

    Each row is scored as it would be alone, in one backward pass. A calibration's temperature does not apply.

    Args:
        input_ids, attention_mask: [B, T], padded anywhere. For a model with an encoder, its input.
        labels: as the model's own loss takes them. For a causal model they are the ids, with −100 for the
            prompt and the padding, and for a model with an encoder the answer's ids.
    """
    pipeline, model = checked_pipeline(predictor), predictor.model
    if not pipeline.posterior.form.subspace.shapes:
        raise ValueError("score needs a Predictor with a posterior")
    if pipeline.calibration is not None and pipeline.estimator.has_layer_scales:
        raise ValueError('score linearizes the model, so it cannot use a calibration for method="moments"')
    batch = _batch(model, input_ids, attention_mask, labels)
    request = for_tokens(pipeline, model, None).request(model, *batch)
    jacobian = jacobian_at(request.form.subspace, request.call, rounding=pipeline.estimator.rounding(request))
    with without_autocast(jacobian.mean.device):
        total, gradient = _log_probability(jacobian.mean, batch.targets)
        var = _variance(request, jacobian, gradient, pipeline.estimator.count)
    return Moments(total, var.to(total) * (pipeline.calibration.scale if pipeline.calibration else 1))


def _batch(model: nn.Module, inputs: Tensor, mask: Tensor | None, labels: Tensor) -> Batch:
    """The model's arguments, and a target for each position of its logits."""
    if not isinstance(labels, Tensor) or labels.dim() != 2 or labels.is_floating_point():
        raise TypeError("labels must be a tensor of token ids, [B, T]")
    labels = labels.long()  # In uint8, 156 would equal -100.
    inner, accepted = pretrained(model), arguments_of(model)
    kwargs: dict[str, Any] = {} if mask is None else {"attention_mask": mask}
    if "use_cache" in accepted:
        kwargs["use_cache"] = False
    if inner is not None and inner.config.is_encoder_decoder:
        return Batch(
            (), *inputs_and_targets(model, kwargs | {inner.main_input_name: inputs, "labels": labels})
        )
    if labels.shape != inputs.shape:
        raise ValueError(
            f"labels must have the shape of input_ids, {tuple(inputs.shape)}, got {tuple(labels.shape)}"
        )
    next_tokens = NextTokens(model)
    next_tokens.observe(kwargs | {"input_ids": inputs}, labels)
    if mask is None:
        targets = next_tokens.targets(labels)
    else:
        inputs, kwargs["attention_mask"], targets = _padded_on_the_right(inputs, mask, labels, next_tokens)
    # A model that can count its positions does so itself.
    positions = keywords_of(model).get("position_ids")
    if positions is not None and positions.default is positions.empty:
        kwargs["position_ids"] = torch.arange(inputs.shape[1], device=inputs.device).expand_as(inputs)
    return Batch((inputs,), kwargs, targets)


def _padded_on_the_right(
    ids: Tensor, mask: Tensor, labels: Tensor, next_tokens: NextTokens
) -> tuple[Tensor, Tensor, Tensor]:
    """The ids, their mask and their targets. A causal model then reads each row as it would read it alone."""
    if mask.shape != ids.shape:
        raise ValueError(f"attention_mask must have shape {tuple(ids.shape)}, got {tuple(mask.shape)}")
    is_before_a_token = mask.flip(1).cumsum(1).flip(1) > 0
    is_moved = (mask == 0) & is_before_a_token
    order = is_moved.argsort(stable=True)
    ids, mask, labels = (x.gather(1, order) for x in (ids, mask, labels.masked_fill(is_moved, IGNORED)))
    targets = next_tokens.targets(labels)
    # Nothing is predicted from padding. The virtual tokens of a soft prompt come first, and have no mask.
    virtual = targets.shape[1] - mask.shape[1]
    targets = targets.masked_fill(F.pad(mask == 0, (virtual, 0)), IGNORED)
    # The model may have no positions for columns that hold only padding.
    longest = max(int(mask.count_nonzero(1).max()), 1)
    return ids[:, :longest], mask[:, :longest], targets[:, : virtual + longest]


def _log_probability(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The sum over each example's counted tokens, and its gradient in the logits."""
    if logits.dim() != 3 or targets.shape != logits.shape[:2]:
        raise ValueError(f"labels of shape {tuple(targets.shape)} do not fit logits of {tuple(logits.shape)}")
    targets = Classification().targets(logits, targets)[..., None]
    is_ignored = targets == IGNORED
    log_probs = widened(logits).log_softmax(-1)
    total = log_probs.gather(2, targets.clamp_min(0)).masked_fill_(is_ignored, 0).sum((1, 2))
    gradient = (
        log_probs.exp_().neg_().scatter_add_(2, targets.clamp_min(0), torch.ones_like(targets).to(total))
    )
    return total, gradient.masked_fill_(is_ignored, 0)


def _variance(request: Request, jacobian: Jacobian, gradient: Tensor, count: int) -> Tensor:
    if request.form.has_covariance:
        return request.form.covariance(jacobian.releasing(), gradient[None])[:, 0, 0].clamp_min(0)
    # A posterior that is known only through its draws takes them forward instead.
    changes = [
        (piece * gradient).sum((2, 3))
        for parameters, inputs, draws in perturbations(request.form, request.call, 0, count)
        for _, piece in jacobian.tangents(parameters, inputs, draws, repeats=True).pieces()
    ]
    return torch.cat(changes).square().mean(0)
