import pytest
import torch
from torch import nn
from torch.testing import assert_close

from uqkernels.nn import BayesConv2d, BayesLinear, to_bayes
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.posteriors.sources.bayes import without_own_noise
from uqkernels.predictor import Predictor
from uqkernels.tracing.tree import ModelTree


def test_each_mean_gets_its_layers_variance():
    model = nn.Sequential(BayesConv2d(1, 2, 1, bias=False), nn.Linear(2, 2), BayesLinear(2, 2)).half()
    model[2].bias_log_var.data.fill_(-30)
    expected = {
        name: model.get_parameter(f"{name}_log_var").detach().double().exp().float()
        for name in ("0.weight", "2.weight", "2.bias")
    }
    assert_close(dict(DiagonalPosterior.from_bayes(model).variances), expected, rtol=1e-6, atol=0)
    assert list(DiagonalPosterior.from_bayes(model, subset=["0"]).variances) == ["0.weight"]


@pytest.mark.parametrize("local_reparam", [False, True])
@pytest.mark.parametrize("method", ["auto", "moments", "margin", "adjoint", "tangents", "mc"])
def test_a_predictor_counts_the_noise_once(method, local_reparam):
    layer, x = BayesLinear(3, 40, local_reparam=local_reparam).eval(), torch.randn(2, 3)
    layer.weight_log_var.data.normal_(), layer.bias_log_var.data.normal_()
    expected = (x.square() @ layer.weight_log_var.exp().T + layer.bias_log_var.exp()).detach()
    options = {"num_samples": 200} if method in ("auto", "tangents", "mc") else {}
    var = Predictor(layer, DiagonalPosterior.from_bayes(layer), method, **options)(x).var
    assert float((var / expected).mean()) == pytest.approx(1, abs=0.06 if options else 1e-5)
    assert layer.mode == "sample"


def test_a_converted_transformer_predicts_what_its_own_sampling_gives():
    model = to_bayes(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), initial_var=1e-4).eval()
    x = torch.randn(2, 3, 8)
    with torch.no_grad():
        expected = torch.stack([model(x) for _ in range(400)]).var(0)
    var = Predictor(model, DiagonalPosterior.from_bayes(model), "adjoint")(x).var
    assert_close(var, expected, rtol=0.3, atol=0)


def test_only_layers_that_the_posterior_covers_stop_drawing():
    model = nn.Sequential(BayesLinear(2, 2), BayesLinear(2, 2))
    replica = without_own_noise(
        ModelTree(model), dict(enumerate([model[0].weight, model[0].bias, model[1].weight]))
    ).model
    assert [layer.mode for layer in (*replica, *model)] == ["mean", "sample", "sample", "sample"]
    assert without_own_noise(ModelTree(model), {}).model is model


def test_refusals_name_their_cause():
    with pytest.raises(ValueError, match="model has no BayesLinear"):
        DiagonalPosterior.from_bayes(nn.Linear(2, 2))
    model = nn.Sequential(BayesLinear(2, 2), BayesLinear(2, 2))
    model[0].bias_log_var.data[0] = 100
    with pytest.raises(ValueError, match=r"'0\.bias' has values that are not finite"):
        DiagonalPosterior.from_bayes(model)
    model[1].weight = model[0].weight
    with pytest.raises(ValueError, match="'1' shares a mean"):
        DiagonalPosterior.from_bayes(model)
