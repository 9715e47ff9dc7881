"""Models, Predictors and loaders as users hold them: each gives the clean result, or names the cause."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import uqkernels as uq

X = torch.arange(84.0).view(21, 4).square().sin().bfloat16().float()
NOISE = torch.arange(63.0).view(21, 3).square().cos()
FITS = {
    "diagonal": lambda *args, **options: uq.DiagonalPosterior.fit_laplace(*args, **options),
    "last_layer": lambda *args, **options: uq.LinearizedPosterior.fit(*args, **options),
    "all": lambda *args, **options: uq.LinearizedPosterior.fit(*args, subset="all", **options),
}
KINDS = [("diagonal", "moments"), ("diagonal", "auto"), ("last_layer", "auto"), ("all", "auto")]
kinds = pytest.mark.parametrize(("fit", "method"), KINDS)


def network(outputs=3):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Dropout(0.5), nn.Linear(6, outputs)).eval()
    model[-1].weight.data *= 8
    return model


def targets(outputs=3):
    """Real ones, whose noise grows with the input so that calibration has a scale to find."""
    return (network(outputs)(X) + NOISE[:, :outputs] * X.square().sum(1, keepdim=True) / 2).detach()


def job(model, loader, fit, method, likelihood="regression", **options):
    """An uncalibrated and a calibrated Predictor. `loader` makes the batches anew."""
    posterior = FITS[fit](model, loader(), likelihood=likelihood, prior_precision=2.0, **options)
    plain, calibrated = (uq.Predictor(model, posterior, method, **options) for _ in range(2))
    return plain, calibrated.calibrate(loader(), max_steps=2)


def results(predictors, x=X):
    predictions = [predictor(x) for predictor in predictors]
    return [y.flatten().float() for p in predictions for y in (p.mean, p.var, p.confidence())]


def assert_near(got, expected, tolerance=1e-3):
    for a, b in zip(got, expected, strict=True):
        assert_close(a, b, rtol=0, atol=tolerance * float(b.abs().max()))


def pickled(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@kinds
@pytest.mark.sampled(2)
def test_a_predictor_survives_what_a_module_does(fit, method, tmp_path):
    y = targets()
    for predictor in job(network(), lambda: [(X, y)], fit, method):
        expected = results([predictor])
        predictor.save(tmp_path / "saved")
        loaded = uq.Predictor.load(tmp_path / "saved", network())
        nested = nn.ModuleDict({"inner": uq.Predictor(network(), predictor.posterior, method)})
        nested.inner.model[0].reset_parameters()
        results([nested.inner])
        nested.load_state_dict(pickled(nn.ModuleDict({"inner": predictor}).state_dict()))
        copies = [loaded, nested.inner, copy.deepcopy(predictor), pickled(predictor)]
        for other in copies:
            assert_close(results([other]), expected, rtol=0, atol=0)
        assert_near(results([pickled(predictor).double()], X.double()), expected)
        assert_near(results([pickled(predictor).bfloat16()], X.bfloat16()), expected, 0.05)

        # A Predictor that has never seen the old weights is the truth for the new ones.
        unused = uq.Predictor.load(tmp_path / "saved", network())
        for each in (unused, *copies):
            each.model(X).square().mean().backward()
            torch.optim.SGD(each.parameters(), 0.1).step()
        stepped = results([unused])
        assert not torch.allclose(stepped[1], expected[1], rtol=1e-2)
        for other in copies:
            assert_close(results([other]), stepped, rtol=0, atol=0)
        assert_close(results([predictor]), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("fit", "method"), [("diagonal", "moments"), ("last_layer", "tangents")])
def test_a_pickle_holds_nothing_that_a_call_derived(fit, method):
    model = nn.Sequential(nn.Linear(4, 100), nn.ReLU(), nn.Linear(100, 100)).eval()
    posterior = FITS[fit](model, [(X, torch.arange(21))], likelihood="classification")
    predictor, files = uq.Predictor(model, posterior, method), []
    for _ in range(2):
        torch.save(predictor, file := io.BytesIO())
        files.append(file.tell())
        predictor(X)
    assert files[1] < 1.01 * files[0]


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/rendezvous", world_size=1, rank=0)
    yield
    dist.destroy_process_group()


@kinds
@pytest.mark.sampled(2)
def test_a_wrapped_or_cast_model_goes_through_the_whole_job(fit, method, tmp_path, one_rank):
    y = targets()

    def run(model, dtype=torch.float32):
        x = X.to(dtype)
        plain, calibrated = job(model, lambda: [(x, y)], fit, method)
        calibrated.save(tmp_path / "saved")
        bare = uq.Predictor.load(tmp_path / "saved", network())
        ratio = uq.audit(plain, [x], num_samples=4).sd_ratio
        return [*results([plain, calibrated], x), *results([bare]), torch.tensor(ratio)]

    expected = run(network())
    compiled = torch.compile(network(), backend="eager")
    for model in (compiled, DistributedDataParallel(network()), DistributedDataParallel(compiled)):
        assert_close(run(model), expected, rtol=0, atol=0)
    assert_near(run(network().half(), torch.float16), expected, 0.02)
    assert_near(run(network().bfloat16(), torch.bfloat16), expected, 0.1)


@kinds
def test_a_model_in_training_mode_is_named_at_every_step(fit, method):
    model, data = network(), [(X, targets())]
    predictor, _ = job(model, lambda: data, fit, method)
    model.train()
    for step in (
        lambda: FITS[fit](model, data, likelihood="regression"),
        lambda: predictor(X),
        lambda: predictor.calibrate(data),
        lambda: uq.audit(predictor, data),
    ):
        with pytest.raises(uq.UnsupportedOpError, match=r"eval\(\)"):
            step()


def loaders(y, inputs=X):
    """Each makes batches of 10, 10 and 1 rows."""
    encoding = pytest.importorskip("transformers").BatchEncoding
    pairs = list(zip(inputs.split(10), y.split(10), strict=True))
    other = torch.float64 if y.is_floating_point() else torch.int32

    def overwriting():
        a, b = inputs[:10].clone(), y[:10].clone()
        for x, t in pairs:
            yield a[: len(x)].copy_(x), b[: len(x)].copy_(t)

    return {
        "shuffled lists": lambda: DataLoader(TensorDataset(inputs, y), 10, shuffle=True, drop_last=True),
        "dicts and [N, 1]": lambda: [{"input": x, "labels": t[:, None]} for x, t in pairs],
        "BatchEncoding": lambda: [encoding({"input": x, "labels": t.to(other)}) for x, t in pairs],
        "a generator that reuses its tensors": overwriting,
    }


@kinds
@pytest.mark.parametrize("output", ["classes", "[N]", "[N, 1]"])
@pytest.mark.sampled(2)
def test_every_form_of_loader_gives_one_result(fit, method, output):
    model, y = (network(), targets().argmax(1)) if output == "classes" else (network(1), targets(1)[:, 0])
    likelihood = "classification" if output == "classes" else "regression"
    # In float32, the order of a sum moves the point at which calibration stops on a flat loss.
    model, x = model.double(), X.double()
    expected = results(job(model, lambda: [(x, y)], fit, method, likelihood), x)
    options = {"output": lambda y: y[:, 0]} if output == "[N]" else {}
    for loader in loaders(y, x).values():
        assert_near(results(job(model, loader, fit, method, likelihood, **options), x), expected, 1e-5)


def test_the_random_columns_of_a_fit_do_not_depend_on_the_form_of_the_targets():
    y = targets().argmax(1)
    first, *others = (
        dict(FITS["diagonal"](network(), loader(), likelihood="classification", num_samples=1).variances)
        for loader in loaders(y).values()
    )
    for other in others:
        assert_close(other, first, rtol=1e-4, atol=0)


@kinds
@pytest.mark.sampled(2)
def test_a_model_that_writes_to_its_input_leaves_the_data_alone(fit, method):
    model, x, y = network(), X.clone(), targets()
    handle = model.register_forward_pre_hook(lambda _, args: args[0] * 2)
    expected = results(job(model, lambda: [(X, y)], fit, method))
    handle.remove()
    handle = model.register_forward_pre_hook(lambda _, args: args[0].mul_(2))
    predictors = job(model, lambda: [(x, y)], fit, method)
    handle.remove()
    assert torch.equal(x, X)
    assert_near(results(predictors, X * 2), expected)


@pytest.mark.parametrize("fit", FITS)
def test_noise_that_was_fitted_in_other_units_is_not_used_in_silence(fit, tmp_path):
    model, data, scaled = network(), [(X, targets())], {"output": lambda y: 10 * y}
    for there, here in (({}, scaled), (scaled, {})):
        posterior = FITS[fit](model, data, likelihood="regression", **there)
        posterior.save(tmp_path / "saved")
        predictor = uq.Predictor(model, posterior.load(tmp_path / "saved"), **here)
        with pytest.raises(ValueError, match="fitted to another output"):
            predictor(X).interval()
        uq.Predictor(model, posterior, **there)(X).interval()


@kinds
@pytest.mark.sampled(2)
def test_torchs_defaults_change_nothing(fit, method, tmp_path):
    model, y = network(), targets().argmax(1)

    def run():
        plain, calibrated = job(model, lambda: [(X, y)], fit, method, "classification")
        calibrated.save(tmp_path / "saved", include_data=True)
        return results([plain, uq.Predictor.load(tmp_path / "saved", model)])

    expected = run()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.device("meta"):
            got = run()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_near(got, expected)
