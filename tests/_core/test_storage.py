"""Saving and loading: round trips, refusals, interrupted writes, and files from earlier releases."""

import copy
import json
import multiprocessing
import os
import signal

import pytest
import scipy.stats
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

import uqkernels as uq
from tests.support.stored import STORED, X, fixed_model
from uqkernels._core import storage


def calibrated(model, method="moments", likelihood="classification", **options):
    x = torch.arange(160.0).view(40, 4).square().cos()
    y = model(x).detach() + 1.5 * torch.arange(120.0).view(40, 3).square().sin()
    y = y.argmax(-1) if likelihood == "classification" else y
    posterior = uq.DiagonalPosterior.relative(model, 0.2)
    return uq.Predictor(model, posterior, method, likelihood=likelihood, **options).calibrate(
        [(x, y)], max_steps=3
    )


@pytest.fixture
def saved(tmp_path):
    calibrated(fixed_model(), "adjoint").save(tmp_path / "saved.safetensors")
    return tmp_path / "saved.safetensors"


@pytest.mark.parametrize("compress", [False, True])
def test_a_posterior_comes_back_whole(compress, tmp_path):
    shared = torch.rand(3, 2, 2, dtype=torch.float64)
    posterior = uq.DiagonalPosterior({"a": shared.mT, "b/é \n": shared, "c": torch.tensor(2.0)})
    posterior = posterior.compress() if compress else posterior
    posterior.save(str(tmp_path / "saved"))
    loaded = uq.DiagonalPosterior.load(tmp_path / "saved")
    (tmp_path / "saved").write_bytes(b"")
    assert_close(dict(loaded.variances), dict(posterior.variances), rtol=0, atol=0)
    assert repr(loaded) == repr(posterior)


@pytest.mark.parametrize("likelihood", ["classification", "regression"])
@pytest.mark.parametrize(
    ("method", "options"),
    [("moments", {}), ("auto", {"num_samples": 4}), ("mc", {"num_samples": 5, "seed": 7})],
)
@pytest.mark.sampled(3)
def test_a_calibrated_predictor_comes_back_whole(method, options, likelihood, tmp_path):
    predictor = calibrated(fixed_model(), method, likelihood, **options)
    predictor.save(tmp_path / "saved")
    loaded = uq.Predictor.load(tmp_path / "saved", fixed_model())
    assert loaded.method == predictor.method != "auto"
    a, b = loaded(X), predictor(X)
    rule = {"risk": 0.2, "tolerance": 1.5 if likelihood == "regression" else None}
    assert_close(*((x.var, x.confidence(), x.abstain(**rule)) for x in (a, b)), rtol=0, atol=0)


def test_the_same_model_may_be_cast_or_compiled(saved):
    expected = uq.Predictor.load(saved, fixed_model())(X).var
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        got = uq.Predictor.load(saved, fixed_model().to(dtype))(X.to(dtype)).var
        assert_close(got.float(), expected, rtol=0.2, atol=0)
    assert_close(uq.Predictor.load(saved, torch.compile(fixed_model(), backend="eager"))(X).var, expected)


def test_a_different_model_is_refused(saved):
    model = fixed_model()
    wider, tuned = copy.deepcopy(model), copy.deepcopy(model)
    wider[3] = nn.Linear(5, 4)
    tuned[3].weight.data *= 1.001
    for other, message in [
        (model[:3], "'3.weight' is missing"),
        (nn.Sequential(*model, nn.Linear(3, 3)), "'4.weight' is only in this one"),
        (wider, r"'3.weight' had shape \(3, 5\)"),
        (tuned, "'3.weight' has other values"),
    ]:
        with pytest.raises(ValueError, match=f"different model: {message}"):
            uq.Predictor.load(saved, other)
    assert uq.Predictor.load(saved, tuned, check_weights=False).calibration is not None


def test_an_output_function_must_be_given_again(tmp_path):
    uq.Predictor(fixed_model(), output=lambda y: y[:, 0]).save(tmp_path / "saved")
    with pytest.raises(ValueError, match="output function"):
        uq.Predictor.load(tmp_path / "saved", fixed_model())
    assert uq.Predictor.load(tmp_path / "saved", fixed_model(), output=lambda y: y[:, 0])(X).mean.shape == (
        6,
    )


def test_a_truncated_file_is_refused(saved):
    whole = saved.read_bytes()
    for size in (0, 4, 100, len(whole) - 1):
        saved.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="truncated"):
            uq.Predictor.load(saved, fixed_model())


@pytest.mark.parametrize(
    ("old", "new"), [('"adjoint"', '"adjoinx"'), ('"seed": 0', '"seed": 1'), ('"calibration"', '"x"')]
)
def test_a_file_with_a_damaged_field_is_refused(saved, old, new):
    with safe_open(saved, "pt") as file:
        tensors, metadata = {key: file.get_tensor(key).clone() for key in file.offset_keys()}, file.metadata()
    save_file(tensors, saved, metadata)
    uq.Predictor.load(saved, fixed_model())
    save_file(tensors, saved, metadata | {"state": metadata["state"].replace(old, new)})
    with pytest.raises(ValueError, match="damaged"):
        uq.Predictor.load(saved, fixed_model())


def test_a_file_with_one_wrong_bit_in_a_tensor_is_refused(saved):
    whole = bytearray(saved.read_bytes())
    whole[-2] ^= 1
    saved.write_bytes(whole)
    with pytest.raises(ValueError, match="damaged"):
        uq.Predictor.load(saved, fixed_model())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_head_with_two_classes_swapped_is_a_different_model(dtype, tmp_path):
    model = nn.Linear(256, 100, bias=False)
    uq.Predictor(model).save(tmp_path / "saved")
    uq.Predictor.load(tmp_path / "saved", model.to(dtype))
    model.weight.data[[3, 4]] = model.weight.data[[4, 3]]
    with pytest.raises(ValueError, match="'weight' has other values"):
        uq.Predictor.load(tmp_path / "saved", model)


def test_other_files_are_refused(saved, monkeypatch):
    with pytest.raises(ValueError, match="holds a Predictor, not a DiagonalPosterior"):
        uq.DiagonalPosterior.load(saved)
    torch.save(fixed_model(), saved)
    with pytest.raises(ValueError, match="not a safetensors file"):
        uq.DiagonalPosterior.load(saved)
    save_file({"x": X}, saved)
    with pytest.raises(ValueError, match="not saved by uqkernels"):
        uq.DiagonalPosterior.load(saved)
    save_file({"x": X}, saved, {"uqkernels": str(storage.VERSION + 1)})
    with pytest.raises(ValueError, match="Upgrade uqkernels"):
        uq.DiagonalPosterior.load(saved)
    with pytest.raises(FileNotFoundError):
        uq.DiagonalPosterior.load(saved.with_name("absent"))


def test_a_process_killed_while_saving_leaves_the_old_file(saved):
    def die_half_way(tensors, path, metadata):
        save_file(tensors, path, metadata)
        os.truncate(path, 50)
        os.kill(os.getpid(), signal.SIGKILL)

    def work():
        storage.save_file = die_half_way
        uq.Predictor(fixed_model()).save(saved)

    whole = saved.read_bytes()
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert saved.read_bytes() == whole


def test_saving_keeps_links_and_permissions_and_leaves_nothing_else(saved):
    link, ordinary = saved.with_name("link"), saved.with_name("ordinary")
    ordinary.touch()
    assert saved.stat().st_mode == ordinary.stat().st_mode
    link.symlink_to(saved)
    saved.chmod(0o640)
    uq.Predictor(fixed_model()).save(link)
    assert link.is_symlink()
    assert saved.stat().st_mode & 0o777 == 0o640
    assert uq.Predictor.load(saved, fixed_model()).posterior is None
    assert set(saved.parent.iterdir()) == {saved, link, ordinary}


def save_another(path):
    uq.Predictor(fixed_model()).save(path)


@pytest.mark.parametrize("mode", [0o444, 0o400, 0o555])
def test_a_read_only_file_is_left_alone_even_by_root(saved, mode):
    whole, link = saved.read_bytes(), saved.with_name("link")
    link.symlink_to(saved)
    saved.chmod(mode)
    for path in saved, link:
        with pytest.raises(PermissionError, match=f"{path} is read-only"):
            save_another(path)
    assert (saved.read_bytes(), saved.stat().st_mode & 0o777) == (whole, mode)
    assert set(saved.parent.iterdir()) == {saved, link}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a file that is another's")
@pytest.mark.parametrize("may_chown", [True, False])
def test_saving_keeps_the_owner_and_the_group(saved, may_chown, monkeypatch):
    def refuse(*_):
        raise PermissionError

    os.chown(saved, 1234, 5678)
    saved.chmod(0o664)
    os.utime(saved, (0, 0))
    if not may_chown:
        monkeypatch.setattr(os, "chown", refuse)
    save_another(saved)
    after = saved.stat()
    assert (after.st_uid, after.st_gid, after.st_mode & 0o777) == (1234, 5678, 0o664)
    assert after.st_mtime > 0
    assert uq.Predictor.load(saved, fixed_model()).posterior is None


def test_a_path_that_is_no_file_is_refused_by_name(saved):
    folder, pipe = saved.parent, saved.with_name("pipe")
    os.mkfifo(pipe)
    for call in save_another, uq.DiagonalPosterior.load, lambda x: uq.Predictor.load(x, fixed_model()):
        for path, error, message in (
            (folder, IsADirectoryError, "is a folder"),
            (f"{folder}/new/", IsADirectoryError, "is a folder"),
            (pipe, OSError, "a pipe"),
            (folder / "absent" / "file", FileNotFoundError, ""),
            (saved / "file", NotADirectoryError, ""),
        ):
            with pytest.raises(error, match=message or None) as caught:
                call(path)
            assert str(path) in str(caught.value)
    assert set(folder.iterdir()) == {saved, pipe}
    assert pipe.is_fifo()


def test_a_failed_write_names_the_file_and_leaves_the_old_one(saved, monkeypatch):
    whole = saved.read_bytes()
    monkeypatch.setattr(storage, "save_file", lambda tensors, path, _: save_file(tensors, path / "absent"))
    with pytest.raises(OSError, match=f"{saved} could not be written"):
        save_another(saved)
    assert saved.read_bytes() == whole
    assert list(saved.parent.iterdir()) == [saved]


@pytest.mark.parametrize("name", ["classification", "regression"])
def test_version_1_predictors_predict_what_they_did(name):
    expected = json.loads((STORED / "v1/expected.json").read_text("utf-8"))[name]
    prediction = uq.Predictor.load(STORED / f"v1/{name}.safetensors", fixed_model())(X)
    assert_close(prediction.var, torch.tensor(expected["var"]), rtol=1e-3, atol=0)
    assert_close(prediction.confidence(), torch.tensor(expected["confidence"]), rtol=0.02, atol=0)
    if name == "regression":
        lowest = prediction.risks.thresholds[prediction.risks.risks <= expected["risk"]].min()
        assert (prediction.confidence() < lowest).tolist() == expected["abstain"]
        with pytest.raises(ValueError, match=r"earlier release.*calibrate"):
            prediction.abstain(0.1, tolerance=1.0)
        return
    curve = prediction.risks
    assert curve.thresholds[curve.risks <= expected["risk"]].min() > prediction.confidence()[2]
    assert prediction.abstain(expected["risk"]).all()  # 40 examples cannot show so low a risk.
    count = len(curve.risks)
    assert scipy.stats.binom.cdf(round(count * float(curve.risks[-1])), count, 0.8) < 0.01
    assert torch.equal(prediction.abstain(0.8), prediction.confidence() < curve.thresholds[-1])


def test_a_version_1_posterior_opens():
    loaded = uq.DiagonalPosterior.load(STORED / "v1/diagonal.safetensors")
    assert_close(
        dict(loaded.variances), dict(uq.DiagonalPosterior.relative(fixed_model(), 0.2).compress().variances)
    )
