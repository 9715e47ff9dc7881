"""What calibration finds, and the form in which files and state dicts hold it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from uqkernels.prediction.risks import RiskCurve


@dataclass(frozen=True, eq=False)
class Calibration:
    """What `Predictor.calibrate` found.

    Attributes:
        scale: multiplies the variance of the output.
        layer_scales: for "moments", multiply the variance entering each activation and norm, by its path.
        temperature: divides the logits. Only temperature scaling fits it.
        noise_var: for "regression", the observation noise of each output along the last dimension.
        risks: the held-out risk at each threshold of confidence, which `Prediction.abstain` reads.
        nll: the held-out negative log-likelihood per decision.
    """

    scale: float = 1.0
    layer_scales: Mapping[str, float] = field(default_factory=dict)
    temperature: float = 1.0
    noise_var: Tensor | None = None
    risks: RiskCurve | None = field(default=None, repr=False)
    nll: float = math.nan


def as_tensors(calibration: Calibration) -> dict[str, Tensor]:
    """The form in which files and state dicts hold a calibration."""
    flat: dict[str, Any] = {x: getattr(calibration, x) for x in ("scale", "temperature", "noise_var", "nll")}
    flat |= {f"layer_scales.{site}": x for site, x in calibration.layer_scales.items()}
    if calibration.risks is not None:
        flat |= {f"risks.{x.name}": getattr(calibration.risks, x.name) for x in fields(RiskCurve)}
    return {
        key: x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64, device="cpu")
        for key, x in flat.items()
        if x is not None
    }


def from_tensors(flat: Mapping[str, Tensor]) -> Calibration:
    def under(prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): x.clone() for key, x in flat.items() if key.startswith(prefix)}

    return Calibration(
        **{name: float(flat[name]) for name in ("scale", "temperature", "nll")},
        layer_scales={site: float(x) for site, x in under("layer_scales.").items()},
        noise_var=under("noise_var").get(""),
        risks=RiskCurve(**risks) if (risks := under("risks.")) else None,
    )
