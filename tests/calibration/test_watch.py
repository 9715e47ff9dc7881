"""A guarantee ends when the model stops being the one that was calibrated, and only then."""

import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import uqkernels as uq
from tests.support.models.watched import X, holds, network, train
from tests.support.stored import STORED, fixed_model
from tests.support.stored import X as STORED_X
from uqkernels.calibration import watch


def uncalibrated(model, likelihood="classification"):
    posterior = uq.DiagonalPosterior({"4.weight": torch.full((2, 100), 1e-3)})
    return uq.Predictor(model, posterior, "adjoint", likelihood=likelihood)


def calibrated(likelihood="classification"):
    y = torch.randn(60, 2) if likelihood == "regression" else torch.randint(2, (60,))
    return uncalibrated(network(), likelihood).calibrate([(X, y)])


@pytest.mark.parametrize("path", ["", "2"])
def test_a_switch_of_the_users_own_ends_the_guarantee(path):
    model = network()
    module = model.get_submodule(path)
    module.use_adapter = True
    predictor = uncalibrated(model).calibrate([(X, torch.randint(2, (60,)))])
    module.use_adapter = False
    assert not holds(predictor)
    module.use_adapter = True
    model.is_new = True
    assert holds(predictor)


CHANGES = {
    "training": train,
    "other weights": lambda m: m.load_state_dict(network().state_dict()),
    "batch statistics": lambda m: torch.optim.swa_utils.update_bn([X], m),
    "a parameter": lambda m: setattr(m[0], "bias", nn.Parameter(m[0].bias + 0.1)),
    "a layer": lambda m: m.__setitem__(3, nn.Linear(200, 100)),
    "an activation": lambda m: m.__setitem__(2, nn.Tanh()),
    "an activation's slope": lambda m: m.__setitem__(2, nn.LeakyReLU(0.3)),
    "a layer more": lambda m: m.append(nn.Tanh()),
    "new data": lambda m: setattr(m[3].weight, "data", -m[3].weight.data),
    "one element through .data": lambda m: m[0].weight.data[77, 2].add_(0.1),
    "one row of a large weight through .data": lambda m: m[3].weight.data[41].neg_(),
    "one element of a large weight": lambda m: m[3].weight.detach()[41, 157].add_(0.1),
    "a buffer through NumPy": lambda m: m[1].running_var.numpy().fill(2),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.sampled(7)
def test_a_change_ends_the_guarantee_until_the_model_is_restored(change):
    predictor = calibrated("regression" if len(change) % 2 else "classification")
    before, layers = copy.deepcopy(predictor.model.state_dict()), list(predictor.model)
    earlier = predictor(X)
    CHANGES[change](predictor.model)
    assert not holds(predictor)
    assert holds(lambda _: earlier)
    del predictor.model[:]
    predictor.model.extend(layers).load_state_dict(before)
    assert holds(predictor)


def through_a_file(predictor, path):
    predictor.save(path)
    return uq.Predictor.load(path, copy.deepcopy(predictor.model))


def through_a_state_dict(predictor, _):
    fresh = uncalibrated(network())
    fresh.load_state_dict(predictor.state_dict())
    return fresh


@pytest.mark.parametrize(
    "copied",
    [
        through_a_file,
        through_a_state_dict,
        lambda x, _: pickle.loads(pickle.dumps(x)),
        lambda x, _: copy.deepcopy(x),
    ],
    ids=["file", "state_dict", "pickle", "deepcopy"],
)
def test_a_copy_knows_the_calibrated_model(copied, tmp_path):
    predictor = calibrated()
    twin = copied(predictor, tmp_path / "file")
    assert holds(twin)
    train(twin.model)
    assert holds(predictor)
    assert not holds(twin)
    assert not holds(copied(twin, tmp_path / "file"))
    assert holds(twin.calibrate([(X, X[:, 0] > 0)]))


def test_casts_and_equal_copies_keep_the_guarantee():
    predictor = calibrated()
    predictor.model[3] = copy.deepcopy(predictor.model[3])
    assert holds(predictor)
    for dtype in torch.float64, torch.float16, torch.bfloat16, torch.float32:
        predictor.model.to(dtype)
        with torch.autocast("cpu", torch.bfloat16):
            assert not predictor.pipeline.is_stale(predictor.model)
        assert holds(predictor, X.to(dtype))


def test_a_small_change_in_half_precision_is_seen():
    predictor = uncalibrated(network().bfloat16()).calibrate([(X.bfloat16(), X[:, 0] > 0)])
    predictor.model[3].weight.detach()[5, 7].neg_()
    assert not holds(predictor, X.bfloat16())


def test_the_weights_are_compared_only_after_a_sign_of_change(monkeypatch):
    predictor, comparisons, difference = calibrated(), [], watch.difference
    monkeypatch.setattr(watch, "difference", lambda *args: comparisons.append(1) or difference(*args))
    predictor.model[1].register_buffer("cache", torch.zeros(3), persistent=False)
    for _ in range(3):
        predictor.model[1].cache += 1
        with torch.inference_mode():
            assert holds(predictor)
    assert not comparisons
    train(predictor.model)
    assert not any(holds(predictor) for _ in range(3))
    assert len(comparisons) == 1


def test_an_old_calibration_belongs_to_the_weights_that_were_stored_with_it():
    path, other = STORED / "v2/margin.safetensors", fixed_model()
    other[0].bias.data += 0.1
    assert not holds(uq.Predictor.load(path, other, check_weights=False), STORED_X)
    loaded = uq.Predictor.load(path, fixed_model(), check_weights=False)
    restored = uq.Predictor(
        other, loaded.posterior, "margin", likelihood="classification", check_weights=False
    )
    restored.load_state_dict(load_file(STORED / "v2/state_dict.safetensors"))
    for predictor in loaded, restored:
        assert holds(predictor, STORED_X)
        predictor.model[0].bias.data += 0.1
        assert not holds(predictor, STORED_X)


@pytest.mark.filterwarnings("ignore")  # peft imports whichever quantization packages it finds.
def test_an_adapter_that_is_switched_off_is_another_model():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(
        network(), peft.LoraConfig(target_modules=["0"], init_lora_weights=False)
    ).eval()
    posterior = uq.DiagonalPosterior({"base_model.model.4.bias": torch.ones(2)})
    predictor = uq.Predictor(model, posterior, likelihood="classification").calibrate([(X, X[:, 0] > 0)])
    with model.disable_adapter():
        assert not holds(predictor)
    assert holds(predictor)
