import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import uqkernels as uq

relative = uq.DiagonalPosterior.relative
pytestmark = [
    pytest.mark.filterwarnings("error:these layers"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


def holding(**shapes):
    module = nn.Module()
    for name, shape in shapes.items():
        module.register_parameter(name, nn.Parameter(torch.randn(shape)))
    return module


CASES = {
    "lstm": (
        lambda: nn.LSTM(2, 3, proj_size=1),
        ["weight_ih_l0", "weight_hh_l0", "weight_hr_l0"],
    ),
    "cell": (lambda: nn.GRUCell(1, 2), ["weight_ih", "weight_hh"]),
    "bilinear": (lambda: nn.Bilinear(1, 2, 1), ["weight"]),
    "narrow": (lambda: nn.ConvTranspose1d(3, 1, 1), ["weight"]),
    "attention": (
        lambda: nn.MultiheadAttention(2, 1, add_bias_kv=True),
        ["in_proj_weight", "out_proj.weight"],
    ),
    "weight_norm": (
        lambda: parametrizations.weight_norm(nn.Linear(2, 3)),
        ["parametrizations.weight.original1"],
    ),
    "hooked_weight_norm": (lambda: nn.utils.weight_norm(nn.Linear(2, 3)), ["weight_v"]),
    "spectral_norm": (
        lambda: parametrizations.spectral_norm(nn.Conv1d(2, 3, 2)),
        ["parametrizations.weight.original"],
    ),
    "pruned": (lambda: prune.identity(nn.Linear(2, 3), "weight"), ["weight_orig"]),
    "bayes": (lambda: uq.nn.BayesConv1d(2, 3, 2), ["weight"]),
    "bare": (
        lambda: holding(
            w_v=(2, 3), row=(1, 3), experts=(2, 3, 4), token_mixer=(3, 3), gain=(3, 1, 1), b=(3,)
        ),
        ["w_v", "row", "experts", "token_mixer"],
    ),
    "added": (
        lambda: holding(w=(2, 3), pos_embed=(1, 2, 3), cls_token=(1, 3), down_proj_bias=(2, 3)),
        ["w"],
    ),
    "by_design": (
        lambda: nn.Sequential(
            nn.Linear(2, 2),
            nn.LayerNorm((2, 2)),
            nn.EmbeddingBag(2, 2),
            parametrizations.weight_norm(nn.Embedding(2, 2)),
        ),
        ["0.weight"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_which_parameters_are_weights(case):
    build, names = CASES[case]
    model = build()
    expected = {name: (0.1 * model.get_parameter(name).detach()).square() for name in names}
    assert_close(dict(relative(model, 0.1).variances), expected)


def test_experts_and_routers():
    config = transformers.MixtralConfig(
        vocab_size=8,
        hidden_size=4,
        intermediate_size=4,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=3,
    )
    model = transformers.MixtralForCausalLM(config)
    names = [name for name, _ in model.named_parameters() if "norm" not in name and "embed" not in name]
    assert any(model.get_parameter(name).dim() == 3 for name in names)
    assert list(relative(model, 0.1).variances) == names


def test_a_normalized_weight_varies_as_much_as_a_plain_one():
    plain, x = nn.Linear(64, 3).eval(), torch.randn(20, 64)
    expected = uq.Predictor(plain, relative(plain, 0.1), "adjoint")(x).var
    normalized = parametrizations.weight_norm(plain)
    var = uq.Predictor(normalized, relative(normalized, 0.1), "adjoint")(x).var
    assert float((var / expected).mean()) == pytest.approx(1, abs=0.1)


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_weights_that_cannot_vary_are_named():
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("plain", "integer", "buffer")})
    model["complex"] = nn.Linear(2, 2, dtype=torch.complex64)
    model["packed"] = torch.ao.nn.quantized.dynamic.Linear(2, 2)
    model["integer"].weight = nn.Parameter(torch.ones(2, 2, dtype=torch.int8), requires_grad=False)
    del model["buffer"].weight
    model["buffer"].register_buffer("weight", torch.ones(2, 2))
    with pytest.warns(UserWarning, match="Linear at 'integer', 'buffer', 'complex', 'packed'.$") as caught:
        assert list(relative(model, 0.1).variances) == ["plain.weight"]
    assert caught[0].filename == __file__
