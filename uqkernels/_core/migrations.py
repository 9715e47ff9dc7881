"""All that is known of older formats: functions from what a release stored to what this one stores.

State dicts and exported programs carry no version, so each function goes by the keys that are missing. It
leaves a state of today's format as it is. docs/reference/files.md says how older files behave.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

State = dict[str, Any]

# A layer with this many input directions that no example reached has seen sparse inputs, or few.
_UNSEEN_INPUTS = 16
# Of a larger parameter, a fit of format 2 read about this many elements, and at least so many of each row.
_ELEMENTS_READ, _FEWEST_COLUMNS_READ = 1 << 16, 16


def predictor(state: State) -> State:
    """What `Predictor.save` wrote. Its posterior and its calibration have functions of their own."""
    # Format 1 took no shortcut.
    return {"precision": "full", "class_dim": None} | state | {"model": fingerprint(state["model"])}


def posterior(state: State) -> State:
    """What `posteriors.base.packed` gave. Where `holds_examples` is None, ask `may_hold_examples`."""
    # A fit of format 1 took any output for logits with the classes last.
    readout = {"had_output": state.get("had_output"), "is_literal": state["likelihood"] is not None}
    contents = {"prior_precision": None, "scales": None} | state["contents"]
    if contents.get("form") not in (None, "draws"):
        # In format 1, only a kernel's form held the prior precision.
        contents["state"] = {"precision": contents["prior_precision"]} | contents["state"]
    missing = {"readout": readout, "is_overfitted": False, "holds_examples": None, "features": None}
    return missing | state | {"contents": contents, "weights": fingerprint(state.get("weights", {}))}


def may_hold_examples(loaded: Any) -> bool:
    """For a posterior of format 1 or 2. Sparse or few examples leave input directions without curvature."""
    precision = loaded.prior_precision
    return precision is not None and loaded.form.unseen_inputs(precision) >= _UNSEEN_INPUTS


def calibration(flat: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that a file or a state dict holds for a calibration."""
    missing = {
        "is_fast": False,
        "class_dim": 0,
        "is_literal": "class_dim" not in flat,  # Format 1 took any output for logits with the classes last.
        "knows_mixtures": False,  # Format 2 took some probabilities for logits.
    }
    return {name: torch.tensor(x, device="cpu") for name, x in missing.items()} | dict(flat)


def calibration_for(loaded: Any, of_model: State, real_members: int | None) -> Any:
    """A Calibration of format 1 or 2, which does not say what model it is for, with that model's fingerprint.

    Args:
        real_members: for an ensemble with real targets, the number of its members.
    """
    if real_members is None:
        return replace(loaded, fingerprint=of_model)
    # The scores were measured with the members' unbiased variance, and not with that of their mixture.
    return replace(loaded, fingerprint=of_model, scale=loaded.scale * real_members / (real_members - 1))


def with_counts(curve: Any) -> Any:
    """A RiskCurve of format 1, which is right only if each example was one class or one label.

    Each threshold keeps at least one decision more than the one before it.
    """
    counts = torch.arange(1.0, len(curve.risks) + 1, dtype=torch.float64, device=curve.risks.device)
    return replace(curve, counts=counts, errors=(curve.risks * counts - 1e-6).ceil())


def fingerprint(saved: State) -> State:
    """Formats 1 and 2 read less of a model. Their summaries become `is_partial`."""

    def summary(x: State) -> State:
        if "precision" in x:
            return x
        return {
            "projections": [],
            **x,
            "precision": "half" if x.get("is_half") else "full",
            "is_partial": True,
        }

    return {name: summary(x) for name, x in saved.items()}


def in_partial_fingerprint(model: nn.Module, tensors: Mapping[str, Tensor]) -> list[str]:
    """Which of the model's `tensors` such a fingerprint lists: the floating-point ones of the state dict."""
    floats = {name: x for name, x in tensors.items() if x.is_floating_point()}
    stored = set(map(id, model.state_dict(keep_vars=True).values())) if floats else set()
    return [name for name, x in floats.items() if id(x) in stored]


def read_by_partial_fit(x: Tensor) -> Tensor:
    """The part of a parameter that a fit's partial fingerprint has read: the start of every row."""
    if x.dim() < 2 or x.numel() <= _ELEMENTS_READ:
        return x
    return x.detach().flatten(1)[:, : max(_ELEMENTS_READ // len(x), _FEWEST_COLUMNS_READ)]
