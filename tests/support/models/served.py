"""Tiny models with their posteriors, and the eager answers that a frozen predictor must give."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import transformers
from torch import nn
from torch.testing import assert_close

import uqkernels as uq

RISK, LEVEL, TOLERANCE = 0.5, 0.8, 0.6
_BLOCK = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_BLOCK |= {"initializer_range": 0.3}


def vectors(batch, _):
    return (torch.randn(batch, 4),)


def images(batch, _):
    return (torch.randn(batch, 3, 16, 16),)


def sequences(batch, length):
    return (torch.randn(batch, length, 4),)


def texts(batch, length):
    """Ids and their mask, padded on the right to any length."""
    mask = (torch.arange(length) < torch.randint(1, length + 1, (batch, 1))).long()
    return torch.randint(1, 20, (batch, length)) * mask, mask


def _hf(architecture, task, **settings):
    config, model = (getattr(transformers, architecture + x) for x in ("Config", f"For{task}Classification"))
    return lambda outputs: model(config(num_labels=outputs, **settings))


def _depthwise(outputs):
    layers = (
        nn.Conv2d(3, 6, 3, 2, 1),
        nn.Hardswish(),
        nn.Conv2d(6, 6, 3, padding=1, groups=6),
        nn.AvgPool2d(2),
    )
    return nn.Sequential(*layers, nn.GroupNorm(2, 6), nn.ReLU6(), nn.Flatten(), nn.Linear(96, outputs))


class Recurrent(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 6, batch_first=True), nn.Linear(6, outputs)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Encoder(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 8), nn.Linear(8, outputs)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, batch_first=True), 1)

    def forward(self, ids, mask):
        return self.head(self.encoder(self.embedding(ids), src_key_padding_mask=mask == 0)[:, 0])


class Masked(nn.Module):
    """GPT-2 takes its cache before its mask."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(ids, attention_mask=mask)


def _gpt2(outputs):
    return Masked(
        _hf("GPT2", "Sequence", vocab_size=20, pad_token_id=0, bos_token_id=1, eos_token_id=1, **_BLOCK)(
            outputs
        )
    )


# Each maker takes the number of outputs.
MODELS = {
    "mlp": (lambda outputs: nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, outputs)), vectors),
    "resnet": (_hf("ResNet", "Image", embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1]), images),
    "vit": (_hf("ViT", "Image", image_size=16, patch_size=8, **_BLOCK), images),
    "bert": (_hf("Bert", "Sequence", vocab_size=20, **_BLOCK), texts),
    "llama": (
        _hf("Llama", "Sequence", vocab_size=20, pad_token_id=0, num_key_value_heads=1, **_BLOCK),
        texts,
    ),
    "distilbert": (_hf("DistilBert", "Sequence", vocab_size=20, hidden_dim=24, **_BLOCK), texts),
    "gpt2": (_gpt2, texts),
    "depthwise": (_depthwise, images),
    "convnext": (
        _hf(
            "ConvNext", "Image", num_stages=2, hidden_sizes=[4, 8], depths=[1, 1], layer_scale_init_value=0.5
        ),
        images,
    ),
    "swin": (
        _hf(
            "Swin",
            "Image",
            image_size=16,
            patch_size=2,
            embed_dim=4,
            depths=[2],
            num_heads=[2],
            window_size=4,
        ),
        images,
    ),
    "lstm": (Recurrent, sequences),
    "encoder": (Encoder, texts),
}
POSTERIORS = {
    "last layer": uq.LinearizedPosterior.fit,
    "diagonal": uq.DiagonalPosterior.fit_laplace,
    "compressed": lambda *args, **kwargs: uq.DiagonalPosterior.fit_laplace(*args, **kwargs).compress(),
    "kronecker": functools.partial(uq.LinearizedPosterior.fit, subset="all", solver="kronecker"),
}


class Case(NamedTuple):
    model: str
    posterior: str
    outputs: int = 7
    likelihood: str = "classification"
    is_calibrated: bool = True

    def __str__(self):
        return "-".join([*map(str, self[:4]), *["uncalibrated"] * (not self.is_calibrated)]).replace(" ", "_")


class Built(NamedTuple):
    """`inputs(batch, length)` makes a call's arguments."""

    predictor: uq.Predictor
    inputs: Callable

    def freeze(self, **options):
        if self.predictor.calibration is None:
            return self.predictor.freeze(**options)
        is_real = self.predictor.likelihood == "regression"
        return self.predictor.freeze(RISK, LEVEL, tolerance=TOLERANCE if is_real else None, **options)

    def check(self, got, inputs, rtol=2e-3):
        check(got, self.predictor(*inputs), rtol)


def build(case, dtype=torch.float32, **options):
    torch.manual_seed(0)
    make, float_inputs = MODELS[case.model]
    model = make(case.outputs).eval().to(dtype)

    def inputs(batch, length=6):
        return tuple(x.to(dtype) if x.is_floating_point() else x for x in float_inputs(batch, length))

    def batch(size):
        x = inputs(size)
        with torch.no_grad():
            y = model(*x)
        y = getattr(y, "logits", y).float()
        y = y + torch.randn_like(y) * y.std(0) / 2
        return x, {"classification": y.argmax(1), "multilabel": y > 0, "regression": y}[case.likelihood]

    fit = POSTERIORS[case.posterior]
    posterior = fit(model, [batch(24)], likelihood=case.likelihood, prior_precision=30.0)
    predictor = uq.Predictor(model, posterior, **options)
    return Built(predictor.calibrate([batch(48)]) if case.is_calibrated else predictor, inputs)


def check(got, prediction, rtol=2e-3):
    """Compares a frozen predictor's dict with a Prediction, by the documented keys."""
    is_real = prediction.likelihood in (None, "regression")
    if is_real:
        expected = {"mean": prediction.mean, "var": prediction.var}
    else:
        expected = {
            x: getattr(prediction, x)() for x in ("decision", "probs", "entropy", "mutual_information")
        }
    if prediction.risks is not None:
        expected["abstain"] = prediction.abstain(RISK, tolerance=TOLERANCE if is_real else None)
        if is_real:
            expected["low"], expected["high"] = prediction.interval(LEVEL)
        else:
            expected["prediction_set"] = prediction.prediction_set(LEVEL)
    assert list(got) == list(expected)
    assert prediction.var.min() > 0
    for name, x in expected.items():
        if x.is_floating_point():
            assert_close({name: got[name]}, {name: x}, rtol=rtol, atol=rtol * float(x.abs().mean()) / 10)
        else:
            # Rounding may carry a value across its threshold, which about that share of them are so near.
            assert (got[name].shape, got[name].dtype) == (x.shape, x.dtype)
            assert (got[name] != x).sum() <= round(5 * rtol * x.numel()), name
