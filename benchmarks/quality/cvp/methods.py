"""The methods that are compared: their predictions on the test data, and their cost."""

import time

import torch
from torch import nn

import uqkernels as uq
from uqkernels import baselines
from uqkernels.prediction.estimate import Estimate

RISK = 0.05  # What `abstain` is asked for.
REFERENCE_BATCHES = 8

ABLATIONS = {
    "exact activations": "exact_activations",
    "the norm rule": "expected_norms",
    "per-layer scales": "per_layer_scales",
}


def predictors(model, task, seed):
    posterior, common = task.posterior, {"likelihood": "classification"}
    yield "Mean network", baselines.MeanNetwork(model, **common)
    yield "Temperature scaling", baselines.TemperatureScaling(model, **common)
    common["seed"] = seed
    yield "Streamlining", baselines.Streamlining(model, posterior, **common)
    yield "CVP", uq.Predictor(model, posterior, "moments", precision="full", **common)
    for precision in "full", "fast":
        compressed = uq.Predictor(model, posterior.compress(), "moments", precision=precision, **common)
        yield f"CVP at rank one, {precision}", compressed
    for part, switch in ABLATIONS.items():
        # BatchNorm is affine in evaluation, so without a LayerNorm that row would repeat CVP's.
        if switch != "expected_norms" or any(isinstance(x, nn.LayerNorm) for x in model.modules()):
            switches = {name: name != switch for name in ABLATIONS.values()}
            yield f"CVP without {part}", baselines.Streamlining(model, posterior, **common, **switches)
    for passes in 2, 4, 32:
        yield f"Monte Carlo {passes}", uq.Predictor(model, posterior, "mc", num_samples=passes, **common)
    yield "Margin", uq.Predictor(model, posterior, "margin", **common)
    yield "Adjoint", uq.Predictor(model, posterior, "adjoint", **common)
    yield "Adjoint at rank one", uq.Predictor(model, posterior.compress(), "adjoint", **common)
    yield "Tangents 8", uq.Predictor(model, posterior, "tangents", num_samples=8, **common)


def leaders(task):
    """For each test batch, the [N, 2] classes that the mean network ranks highest."""
    with torch.no_grad():
        return [task.model(*x).topk(2).indices for x, _ in task.test]


def describe(prediction, pair):
    """What the tables need. The margin is the difference between the logits of a pair of classes."""
    signs = torch.zeros_like(prediction.var).scatter(1, pair, torch.tensor([1.0, -1]).expand(len(pair), 2))
    cov = prediction.var.diag_embed() if prediction.cov is None else prediction.cov
    return {
        "probs": prediction.probs(),
        "margin_var": torch.einsum("ni,nij,nj->n", signs, cov, signs).clamp(min=0),
    }


def joined(parts):
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def evaluate(predictor, task, pairs, max_steps):
    """The predictions before and after calibration."""
    is_only_scaled = predictor.method not in ("moments", "mean", "margin")
    before = None if is_only_scaled else [predictor(*x) for x, _ in task.test]
    found = predictor.calibrate(task.validation, max_steps=max_steps).calibration
    after = [predictor(*x) for x, _ in task.test]
    before = before or [unscaled(prediction, found.scale) for prediction in after]
    return {
        "before": joined(list(map(describe, before, pairs))),
        "after": joined(list(map(describe, after, pairs))),
        "kept": torch.cat([~prediction.abstain(RISK) for prediction in after]),
        "scale": found.scale,
        "calibration": {
            key: x for key, x in predictor.state_dict().items() if key.startswith("calibration.")
        },
    }


def unscaled(prediction, scale):
    """Undoes the one scale and leaves the temperature off, which saves running the model again."""
    estimate = Estimate(*(getattr(prediction, name) for name in Estimate._fields)).scaled(1 / scale)
    return uq.Prediction(**estimate._asdict(), likelihood="classification", seed=prediction.seed)


def reference(task, pairs, passes, seed):
    """Monte Carlo with draws of its own, on batches spread over the test data. `rows` says where they lie."""
    step = max(len(task.test) // REFERENCE_BATCHES, 1)
    sizes = [len(pair) for pair in pairs]
    rows, parts = torch.arange(sum(sizes)).split(sizes), []
    for i in range(0, len(pairs), step):
        predictor = uq.Predictor(
            task.model,
            task.posterior,
            "mc",
            likelihood="classification",
            num_samples=passes,
            seed=1000 * (seed + 1) + i,
        )
        prediction = predictor(*task.test[i][0])
        margins = prediction.samples.gather(2, pairs[i].expand(passes, -1, -1)).diff()[..., 0]
        halves = torch.stack([half.var(0) for half in margins.chunk(2)], 1)
        parts.append(describe(prediction, pairs[i]) | {"rows": rows[i], "halves": halves})
    return joined(parts)


@torch.no_grad()
def cost(predictor, arguments):
    """The time of a call, over the model's own. Each is the best of a few runs, taken in turns."""

    def seconds(work):
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    plain, own = [], []
    while len(own) < 2 or (len(own) < 20 and sum(own) + sum(plain) < 0.6):
        plain.append(seconds(lambda: predictor.model(*arguments)))
        own.append(seconds(lambda: predictor(*arguments)))
    return min(own) / min(plain)
