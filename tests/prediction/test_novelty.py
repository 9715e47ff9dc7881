"""`novelty` and `unfamiliar`, against dense algebra on features that the tests take from the model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import uqkernels as uq

LINEARIZED, DIAGONAL = uq.LinearizedPosterior.fit, uq.DiagonalPosterior.fit_laplace


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Model(nn.Module):
    """`ending` takes the head's result, and the model's input."""

    def __init__(self, outputs=3, ending=lambda z, x: z, head=None, body=None):
        super().__init__()
        self.body = body or nn.Sequential(nn.Linear(4, 6), nn.Tanh())
        self.head = head or nn.Linear(6, outputs)
        self.ending = ending
        self.eval()

    def forward(self, x):
        return self.ending(self.head(self.body(x)), x)


@torch.no_grad()
def distance(train, features):
    train, features = (F.normalize(x.double(), dim=-1) for x in (train.flatten(0, -2), features))
    cov = train.T.cov(correction=0)
    precision = (cov + 1e-4 * cov.diagonal().mean() * torch.eye(len(cov))).inverse()
    gaps = features - train.mean(0)
    return ((gaps @ precision) * gaps).mean(-1).float()


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=1e-4)


def classes(count, *shape):
    return torch.randn(count, *shape, 4), torch.randint(3, (count, *shape))


def fitted(model, x, y, likelihood="classification", fit=LINEARIZED, **options):
    loader = list(zip(x.split(40), y.split(40), strict=True))
    return fit(model, loader, likelihood=likelihood, **options)


def calibrated():
    model = Model()
    return uq.Predictor(model, fitted(model, *classes(80))).calibrate([classes(100)])


@pytest.mark.parametrize(
    ("fit", "options", "method"),
    [
        (LINEARIZED, {}, "auto"),
        (LINEARIZED, {"prior_precision": {"head": 9.0}}, "mc"),
        (LINEARIZED, {"subset": "all", "solver": "cg", "prior_precision": 1.0}, "auto"),
        (LINEARIZED, {"subset": ["body"], "solver": "kronecker"}, "adjoint"),
        *((DIAGONAL, {}, method) for method in ("auto", "tangents", "mc")),
    ],
)
def test_every_fit_and_method_gives_the_distance(fit, options, method):
    model = Model(body=nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 6), nn.RMSNorm(6)))
    (x, y), new = classes(80), 2 * torch.randn(5, 4)
    predictor = uq.Predictor(model, fitted(model, x, y, fit=fit, **options), method)
    for _ in range(6):  # The last calls are replayed.
        new = new + 0.1
        assert_close(predictor(new).novelty(), distance(model.body(x), model.body(new)))
    assert method == "mc" or not predictor.pipeline.derived.replays[2].refusals()


@pytest.mark.parametrize(
    ("likelihood", "width"), [("multilabel", 4), ("regression", 4), ("heteroscedastic", 2)]
)
def test_each_label_or_number_gets_its_examples_distance(likelihood, width):
    model, x, new = Model(4), torch.randn(80, 4), torch.randn(5, 4)
    y = torch.randint(2, (80, width)).float()
    predictor = uq.Predictor(model, fitted(model, x, y, likelihood))
    assert_close(predictor(new).novelty(), distance(model.body(x), model.body(new))[:, None].expand(5, width))
    assert predictor.calibrate([(x, y)])(new).unfamiliar().shape == (5, width)


def test_padding_stays_out_and_tokens_follow_a_transpose():
    class TimeFirst(Model):
        def forward(self, x):
            return self.head(self.body(x.transpose(0, 1))).transpose(0, 1).softmax(-1)

    model, (x, y), new = TimeFirst(), classes(40, 5), torch.randn(5, 5, 4)
    x[:, 3:], y[:, 3:] = 9, -100
    found = uq.Predictor(model, fitted(model, x, y))(new).novelty()
    assert_close(found, distance(model.body(x[:, :3]), model.body(new)))


@pytest.mark.parametrize("pools", [False, True])
def test_a_decision_takes_the_token_that_the_model_picks_or_the_mean_of_all(pools):
    def pooled(z, x):
        return z.mean(1) if pools else z[torch.arange(x.shape[0]), x[..., 0].argmax(1)]

    model, x, new = Model(ending=pooled), torch.randn(80, 5, 4), torch.randn(7, 5, 4)
    predictor = uq.Predictor(model, fitted(model, x, classes(80)[1], fit=DIAGONAL))
    assert_close(predictor(new).novelty(), distance(*(pooled(model.body(z), z) for z in (x, new))))


@pytest.mark.parametrize("likelihood", ["classification", "multilabel"])
def test_pixels_take_the_nearest_features(likelihood):
    def enlarged(z, x):
        return F.interpolate(z, scale_factor=2, mode="bilinear")

    model = Model(ending=enlarged, body=nn.Conv2d(4, 6, 1), head=nn.Conv2d(6, 3, 3, padding=1))
    x, new = torch.randn(6, 4, 4, 5), torch.randn(2, 4, 4, 5)
    y = torch.randint(3, (6, 8, 10)) if likelihood == "classification" else torch.ones(6, 3, 8, 10)
    expected = distance(*(model.body(z).movedim(1, -1) for z in (x, new)))
    expected = expected.repeat_interleave(2, 1).repeat_interleave(2, 2)
    found = uq.Predictor(model, fitted(model, x, y, likelihood))(new).novelty()
    assert_close(found, expected if likelihood == "classification" else expected[:, None].expand(2, 3, 8, 10))


def test_the_layer_is_that_of_the_output_and_not_the_last_to_run():
    class TwoHeads(Model):
        def forward(self, x):
            return self.head(self.body(x)), F.linear(self.body(-2 * x), self.head.weight.detach())

    model, (x, y) = TwoHeads(), classes(80)
    posterior = fitted(model, x, y, fit=DIAGONAL, output=lambda result: result[0])
    found = uq.Predictor(model, posterior, output=lambda result: result[0])(x).novelty()
    assert_close(found, distance(model.body(x), model.body(x)))


def test_an_update_equals_one_fit_on_everything():
    model, (x, y) = Model(), classes(83)
    posterior = fitted(model, x[:80], y[:80]).update(model, [(x[80:], y[80:])])
    assert_close(uq.Predictor(model, posterior)(x).novelty(), distance(model.body(x), model.body(x)))


def test_many_features_are_folded_and_still_tell():
    model = Model(body=nn.Sequential(nn.Linear(4, 1100), nn.Tanh()), head=nn.Linear(1100, 3))
    x, y = classes(120)
    x[:, 0] = 0
    predictor = uq.Predictor(model, fitted(model, x[:100], y[:100], solver="kronecker"))
    assert predictor.posterior.record.features.cov.shape == (1024, 1024)
    assert predictor(x[100:] + torch.eye(4)[0]).novelty().min() > predictor(x[100:]).novelty().median()


def test_the_doubt_finds_a_drift_that_only_changes_the_size():
    model, x = nn.Sequential(nn.Linear(4, 1, bias=False)).eval(), torch.randn(300, 4)
    y = model(x).detach() + 0.1 * torch.randn(300, 1)
    predictor = uq.Predictor(model, fitted(model, x[:200], y[:200], "regression"))
    assert_close(predictor(10 * x).novelty(), predictor(x).novelty())
    assert predictor.calibrate([(x[200:], y[200:])])(10 * x).unfamiliar().float().mean() > 0.95


@pytest.mark.parametrize(("is_fitted", "method"), [(True, "auto"), (False, "auto"), (False, "moments")])
def test_false_alarms_come_at_the_stated_rate(is_fitted, method):
    model, new = Model(), classes(2000)[0]
    posterior = fitted(model, *classes(80)) if is_fitted else uq.DiagonalPosterior.relative(model, 0.1)
    predictor = uq.Predictor(model, posterior, method, likelihood="classification")
    prediction = predictor.calibrate([classes(500), classes(500)], max_steps=2)(new)
    # The threshold's own standard error is under 0.02.
    assert 0.14 < prediction.unfamiliar(0.2).float().mean() < 0.26
    assert predictor(new + 5 * torch.eye(4)[0]).unfamiliar(0.2).float().mean() > 0.5


def test_unlabelled_data_set_the_threshold_alone_and_padding_stays_out():
    class Masked(Model):
        def forward(self, x, attention_mask=None):
            return super().forward(x)

    model, x, new = Masked(), torch.randn(300, 3, 4), torch.randn(1000, 2, 4)
    predictor = uq.Predictor(model, fitted(model, *classes(40, 2))).calibrate([classes(40, 2)])
    x[:, 2], before = 9, predictor(new)
    mask = torch.tensor([1, 1, 0]).expand(300, 3)
    after = predictor.calibrate([{"x": x, "attention_mask": mask}], labelled=False)(new)
    assert len(predictor.calibration.novelties.scores) == 600
    assert 0.14 < after.unfamiliar(0.2).float().mean() < 0.26
    assert after.prediction_set().equal(before.prediction_set())


def test_batches_that_are_run_again_give_the_same_threshold(monkeypatch):
    model, loader = Model(), [classes(60), classes(60)]
    predictor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.1), likelihood="classification")
    held = predictor.calibrate(loader).calibration.novelties.scores
    monkeypatch.setattr("uqkernels.calibration.held_out._MOST_HELD", 0)
    assert_close(predictor.calibrate(loader[::-1]).calibration.novelties.scores, held)


def test_nan_is_unfamiliar_and_what_is_missing_is_named():
    predictor, x = calibrated(), torch.randn(2, 4)
    assert predictor(x * torch.nan).unfamiliar().all()
    with pytest.warns(UserWarning, match="at least 999 held-out"):
        assert not predictor(100 * x).unfamiliar(0.001).any()
    with pytest.raises(ValueError, match="between 0 and 1"):
        predictor(x).unfamiliar(5)
    model = predictor.model
    with pytest.raises(ValueError, match="threshold from held-out data"):
        uq.Predictor(model, predictor.posterior).freeze(false_alarm=0.05)
    with pytest.raises(ValueError, match=r"takes them from predictor\.calibrate"):
        uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.1), likelihood="classification")(
            x
        ).novelty()
    with torch.no_grad():
        model.head.bias += 1
    with pytest.raises(ValueError, match="unfamiliar has no guarantee"):
        predictor(x).unfamiliar()


def test_the_statistics_give_back_no_sparse_input():
    model, x = nn.Sequential(nn.Linear(50, 3)).eval(), (torch.rand(200, 50) < 0.1).float()
    x[:, 0] = 0
    x[::100, 0] = x[1, 0] = 1  # A word that three examples have.
    predictor = uq.Predictor(model, uq.DiagonalPosterior.relative(model, 0.1), likelihood="classification")
    stored = predictor.calibrate([(x, classes(200)[1])]).calibration.features
    assert stored.mean[0] == stored.cov[0, 0] == 0 < stored.cov[1:, 1:].trace()
    assert stored.cov.triu(1).abs().max() < 1e-15


@pytest.mark.parametrize("portable", [False, True])
def test_a_frozen_predictor_gives_both_for_any_batch(portable):
    predictor = calibrated()
    served = predictor.freeze(false_alarm=0.3, portable=portable)
    for x in torch.randn(9, 4), torch.randn(30, 4):
        assert_close(served(x)["novelty"], predictor(x).novelty())
        assert served(x)["unfamiliar"].equal(predictor(x).unfamiliar(0.3))
