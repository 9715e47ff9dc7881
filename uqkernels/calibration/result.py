"""What calibration finds, and the form in which files and state dicts hold it."""

import json
import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from uqkernels.posteriors.features import FeatureStatistics
from uqkernels.prediction.conformal import Quantiles
from uqkernels.prediction.risks import RiskCurve

_NUMBERS = ("scale", "temperature", "nll", "prior_precision", "plain_nll", "temperature_nll", "usual_doubt")
_TENSORS = ("noise_var", "bulk")
_TABLES = {"risks": RiskCurve, "quantiles": Quantiles, "novelties": Quantiles, "features": FeatureStatistics}


@dataclass(frozen=True, eq=False, repr=False)
class Calibration:
    """What `Predictor.calibrate` found. Each NLL is that of the held-out data, in nats per decision.

    Attributes:
        scale: multiplies the variance of the output.
        layer_scales: for "moments", multiply the variance entering each activation and norm, by its path.
        temperature: divides the logits, with their noise, before the softmax or sigmoid.
        noise_var: for "regression", the observation noise of each output along `class_dim`.
        risks: the held-out losses at each threshold of confidence, which `Prediction.abstain` reads.
        nll: that of the calibrated predictor.
        prior_precision: replaces the posterior's, or is None where that stays. If the posterior has one for
            each layer, it is a factor on all of them.
        quantiles: the held-out scores, which `Prediction.interval` and `prediction_set` read.
        plain_nll: that of the model alone. For "regression" it has the best constant noise.
        temperature_nll: for classes and labels, that of the model with the best temperature.
        bulk: the method's own state. For "margin" it is a and b of two lines a + b·x, where x is the log of
            the variance along the margin. They give the log-variance off it, and of a shift of all logits.
        fingerprint: of the calibrated model, for which alone the guarantees hold. Its form is private.
        usual_doubt: the doubt that a tenth of the held-out decisions exceed, for `Prediction.novelty`.
        novelties: the held-out ones, which `Prediction.unfamiliar` reads.
        features: statistics of the last layer's features, if the posterior has none. They are private.
    """

    scale: float = 1.0
    layer_scales: Mapping[str, float] = field(default_factory=dict)
    temperature: float = 1.0
    noise_var: Tensor | None = None
    risks: RiskCurve | None = None
    nll: float = math.nan
    _: KW_ONLY
    prior_precision: float | None = None
    quantiles: Quantiles | None = None
    plain_nll: float = math.nan
    temperature_nll: float = math.nan
    bulk: Tensor | None = None
    fingerprint: Mapping[str, Any] | None = None
    usual_doubt: float | None = None
    novelties: Quantiles | None = None
    features: FeatureStatistics | None = None

    def __repr__(self) -> str:
        facts = [f"scale={self.scale:.3g}", f"temperature={self.temperature:.3g}"]
        if self.prior_precision is not None:
            facts.insert(0, f"prior_precision={self.prior_precision:.3g}")
        if self.noise_var is not None:
            shown = ", ".join(f"{x:.3g}" for x in self.noise_var.flatten()[:4].tolist())
            facts.append(f"noise_var={shown}, …" if self.noise_var.numel() > 4 else f"noise_var={shown}")
        if self.layer_scales:
            facts.append(f"{len(self.layer_scales)} layer_scales")
        nlls = {
            "calibrated": self.nll,
            "one temperature": self.temperature_nll,
            "the plain model": self.plain_nll,
        }
        rows = [f"\n  held-out NLL, {name:<16}{x:8.4f}" for name, x in nlls.items() if not math.isnan(x)]
        return f"Calibration({', '.join(facts)})" + "".join(rows)


def as_tensors(calibration: Calibration) -> dict[str, Tensor]:
    flat: dict[str, Any] = {x: getattr(calibration, x) for x in (*_NUMBERS, *_TENSORS)}
    flat |= {f"layer_scales.{site}": x for site, x in calibration.layer_scales.items()}
    if calibration.fingerprint is not None:
        text = bytearray(json.dumps(calibration.fingerprint), "ascii")
        flat["fingerprint"] = torch.frombuffer(text, dtype=torch.uint8).clone()
    for name in _TABLES:
        if (table := getattr(calibration, name)) is not None:
            flat |= {f"{name}.{x.name}": getattr(table, x.name) for x in fields(table) if x.init}
    return {
        key: x if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.float64, device="cpu")
        for key, x in flat.items()
        if x is not None
    }


def from_tensors(flat: Mapping[str, Tensor]) -> Calibration:
    def under(prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): x.clone() for key, x in flat.items() if key.startswith(prefix)}

    found: dict[str, Any] = {name: float(flat[name]) for name in _NUMBERS if name in flat}
    found |= {name: flat[name].clone() for name in _TENSORS if name in flat}
    for name, kind in _TABLES.items():
        if table := under(f"{name}."):
            found[name] = kind(**table)
    layer_scales = {site: float(x) for site, x in under("layer_scales.").items()}
    if "fingerprint" in flat:
        found["fingerprint"] = json.loads(flat["fingerprint"].cpu().byte().numpy().tobytes())
    return Calibration(**found, layer_scales=layer_scales)
