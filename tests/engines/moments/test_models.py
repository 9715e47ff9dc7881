"""Whole models from torch.nn."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from tests.support.costs import flops
from tests.support.truths.sampled_models import assert_agrees_with_monte_carlo, by_moments, everywhere
from uqkernels.moments import Moments
from uqkernels.ops.moments.attention import attention_moments
from uqkernels.ops.moments.linear import linear_moments
from uqkernels.ops.moments.norms import layer_norm_moments, rms_norm_moments
from uqkernels.posteriors.diagonal import DiagonalPosterior

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")
PADDING = torch.arange(5) >= torch.tensor([[5], [3]])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("activation", [nn.ReLU, nn.GELU, nn.Tanh, nn.Sigmoid, nn.SiLU])
def test_one_hidden_layer_agrees_with_monte_carlo(activation):
    model = nn.Sequential(nn.Linear(3, 8), activation(), nn.Linear(8, 2))
    assert_agrees_with_monte_carlo(model, everywhere(model, 0.3), torch.randn(4, 3))


def test_embeddings_and_bare_parameters_agree_with_monte_carlo():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(5, 3)
            self.position = nn.Parameter(torch.randn(4, 3))
            self.head = nn.Parameter(torch.randn(2, 3))

        def forward(self, ids):
            return (self.embed(ids) + self.position[: len(ids)]) @ self.head.T

    model = Model()
    assert_agrees_with_monte_carlo(model, everywhere(model, 0.3), torch.tensor([4, 0, 4]))


def test_pooling_over_repeated_tokens_treats_them_as_independent():
    var, ids = torch.rand(5, 3), torch.tensor([1, 1, 2])
    posterior = DiagonalPosterior({"weight": var})
    got = by_moments(nn.Embedding(5, 3), posterior, output=lambda tokens: tokens.T.sum(1))(ids)
    assert_close(got.var, var[ids].sum(0))


def test_tied_weight_is_uncertain_in_both_uses():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    model[1].weight = weight = model[0].weight
    var, ids = torch.rand(5, 3), torch.tensor([1, 2])
    got = by_moments(model, DiagonalPosterior({"1.weight": var}))(ids)
    assert_close(got.var, linear_moments(weight[ids], var[ids], weight, weight_var=var).var)


@pytest.mark.parametrize(("norm", "op"), [(nn.LayerNorm, layer_norm_moments), (nn.RMSNorm, rms_norm_moments)])
@pytest.mark.parametrize("var", [None, torch.full((2, 6), 0.2)])
def test_norm_parameters_may_be_uncertain(norm, op, var):
    model, mean = norm(6, eps=1e-3), torch.randn(2, 6)
    posterior = everywhere(model, 0.1)
    variances = {f"{name}_var": x for name, x in posterior.variances.items()}
    got = by_moments(model, posterior)(Moments(mean, var))
    assert_close((got.mean, got.var), tuple(op(mean, var, (6,), *model.parameters(), eps=1e-3, **variances)))


def test_mlp_at_zero_variance():
    layers = [nn.Flatten(), nn.Linear(6, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout()]
    model = nn.Sequential(*layers, nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU("tanh"), nn.Linear(8, 2))
    x = torch.randn(4, 2, 3)
    model(x)
    got = by_moments(model.eval(), everywhere(model, 0.0))(x)
    assert_close(got.mean, model(x), atol=1e-4, rtol=0)
    assert not got.var.any()


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, **options)
    return nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).eval()


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    "masks",
    [
        {},
        {"src_key_padding_mask": PADDING},
        {"mask": nn.Transformer.generate_square_subsequent_mask(5), "is_causal": True},
        {"mask": torch.ones(4, 5, 5, dtype=torch.bool).triu(2), "src_key_padding_mask": PADDING},
    ],
)
def test_transformer_encoder_at_zero_variance(batch_first, norm_first, masks):
    model = encoder(batch_first=batch_first, norm_first=norm_first, activation="gelu")
    x = torch.randn((2, 5, 8) if batch_first else (5, 2, 8))
    got = by_moments(model, everywhere(model, 0.0))(Moments(x, torch.zeros(())), **masks)
    assert_close(got.mean, model(x, **masks), atol=1e-4, rtol=0)
    assert not got.var.any()


@pytest.mark.parametrize("name", ["layers.0.self_attn.in_proj_weight", "layers.1.linear2.weight"])
def test_fast_path_does_not_bypass_the_engine_and_padding_changes_nothing(name):
    model, x = encoder(batch_first=True), torch.randn(2, 5, 8)
    predictor = by_moments(model, DiagonalPosterior({name: 0.01 * model.get_parameter(name) ** 2}))
    with torch.inference_mode():
        padded, alone = predictor(x, src_key_padding_mask=PADDING), predictor(x[1, :3])
    assert (padded.var > 0).all()
    assert_close(padded.mean[1, :3], alone.mean)
    assert_close(padded.var[1, :3], alone.var, rtol=1e-4, atol=0)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("is_cross", [False, True])
def test_multihead_attention_splits_its_packed_variance(need_weights, is_cross):
    model = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    x = Moments(torch.randn(2, 5, 8), 0.01 * torch.rand(2, 5, 8))
    memory = Moments(torch.randn(2, 5, 8), x.var) if is_cross else x
    var = 0.01 * torch.rand(24, 8)

    projections = (
        linear_moments(*source, w, weight_var=s)
        for source, w, s in zip((x, memory, memory), model.in_proj_weight.chunk(3), var.chunk(3), strict=True)
    )
    q, k, v = (Moments(*(t.view(2, 5, 2, 4).transpose(1, 2) for t in p)) for p in projections)
    heads = attention_moments(q, k, v, ~PADDING[:, None, None])
    expected = linear_moments(*(t.transpose(1, 2).flatten(2) for t in heads), model.out_proj.weight)

    predictor = by_moments(model, DiagonalPosterior({"in_proj_weight": var}), output=lambda out: out[0])
    got = predictor(x, memory, memory, key_padding_mask=PADDING, need_weights=need_weights)
    assert_close((got.mean, got.var), tuple(expected), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("index", [0, 1])
def test_multihead_attention_with_separate_projections(index):
    model = nn.MultiheadAttention(8, 2, kdim=3, vdim=4).eval()
    args = torch.randn(5, 2, 8), torch.randn(6, 2, 3), torch.randn(6, 2, 4)
    got = by_moments(model, everywhere(model, 0.0), output=lambda out: out[index])(*args)
    assert_close(got.mean, model(*args)[index])


@pytest.mark.parametrize(("names", "products"), [((), 3), (("2",), 4), (("0",), 6), (("0", "1", "2"), 8)])
def test_certain_layers_cost_no_extra_products(names, products):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    predictor = by_moments(model, DiagonalPosterior({f"{name}.weight": torch.ones(4, 4) for name in names}))
    assert flops(lambda: predictor(torch.ones(5, 4))) <= products * 2 * 5 * 4 * 4


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_tiny_variances_survive_half_precision(half, autocast):
    model, x = encoder(activation=F.gelu), torch.randn(5, 2, 8)
    predictor = by_moments(model, everywhere(model, 1e-10))
    expected = predictor(x)
    with torch.autocast("cpu", half, enabled=autocast):
        got = predictor(x) if autocast else predictor.to(half)(x.to(half))
    assert_close(got.var, expected.var, rtol=0.1, atol=0)
