"""The launches and waits of the default call on real architectures, with a GPU's control flow.

The mock device works out only shapes here, and Triton's launches are counted and not run. `test_devices.py`
runs this in a process of its own.
"""

import functools
from dataclasses import replace

import pytest
import torch
import transformers
import triton.runtime.interpreter
from torch import nn

import uqkernels as uq
from tests.support import mock_device
from uqkernels._core import memory
from uqkernels.backends import selection, trust
from uqkernels.backends import triton as backend
from uqkernels.calibration.result import Calibration

mock_device.install()
mock_device.fuse_like_a_gpu()
DEVICE = mock_device.NAME
pytestmark = pytest.mark.filterwarnings("ignore:.*mutual information")
LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "num_attention_heads": 16}
MODELS = {
    "ResNet-50": (transformers.ResNetForImageClassification, {"num_labels": 1000}),
    "ViT-B": (transformers.ViTForImageClassification, {"num_labels": 1000}),
    "BERT": (transformers.BertForSequenceClassification, {}),
    "Llama": (transformers.LlamaForSequenceClassification, LLAMA | {"pad_token_id": 0, "use_cache": False}),
}


@pytest.fixture(autouse=True)
def _like_a_gpu(monkeypatch):
    monkeypatch.setattr(mock_device.state, "has_values", False)
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    monkeypatch.setitem(selection._AUTOMATIC, DEVICE, "triton")
    monkeypatch.setattr(backend, "DEVICE_TYPES", (DEVICE,))
    monkeypatch.setattr("uqkernels.posteriors.diagonal._checked_copy", lambda name, var: var)
    monkeypatch.setattr(trust, "holds", lambda *_: True)
    monkeypatch.setattr(trust, "note_launch", lambda _: None)
    monkeypatch.setattr(triton.runtime.interpreter.InterpretedFunction, "run", mock_device.launch)
    monkeypatch.setattr(memory, "_GPUS", {DEVICE})
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", torch.get_device_module(DEVICE).get_device_properties
    )


@functools.lru_cache(1)
def built(name):
    kind, options = MODELS[name]
    with torch.device("meta"):
        model = kind(kind.config_class(**options)).eval().requires_grad_(False).bfloat16()
    model.to_empty(device=DEVICE)
    for x in model.buffers():
        x.copy_(torch.zeros(x.shape))
    layers = [(path, x) for path, x in model.named_modules() if isinstance(x, (nn.Linear, nn.Conv2d))]
    variances = {f"{path}.weight": torch.empty_like(x.weight, dtype=torch.float32) for path, x in layers}
    return model, uq.DiagonalPosterior(variances)


@pytest.mark.parametrize("is_calibrated", [True, False], ids=["calibrated", "not calibrated"])
@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_the_default_call(name, batch, is_calibrated):
    model, posterior = built(name)
    is_text = name in ("BERT", "Llama")
    x = torch.ones(batch, 128).long() if is_text else torch.empty(batch, 3, 224, 224, dtype=torch.bfloat16)
    x = x.to(DEVICE)
    predictor = uq.Predictor(model, posterior, likelihood="classification")
    if is_calibrated:  # Nothing can be fitted without values, so this stands for what `calibrate` finds.
        found = Calibration(scale=2.0, temperature=1.5, bulk=torch.tensor([-1.0, 0.9, 0.5, 1.1]))
        predictor.pipeline = replace(predictor.pipeline, calibration=found)
    predictor(x).mutual_information()
    with mock_device.launches() as plain, mock_device.waits() as plain_waits:
        model(x)
    with mock_device.launches() as ours, mock_device.waits() as waits:
        predictor(x).mutual_information()
    print(f"{name}, batch {batch}: {ours.total()} launches, beside the model's {plain.total()}")
    assert len(waits) - len(plain_waits) <= 2, waits
    assert ours.total() <= 5 * plain.total(), ours.most_common(10)
