import copy
import pickle
import subprocess
import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import uqkernels as uq
from tests.support.models.bert import MASK, TOKENS, bert
from tests.support.models.mixed import Mixed, results
from tests.support.stored import STORED
from tests.support.truths.variational import gradients
from uqkernels.nn import EVE, BayesConv2d, BayesLinear, EVEFeedForward, collect, set_mode, to_bayes, to_eve

pytestmark = [
    pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors"),
    pytest.mark.filterwarnings("ignore:to_bayes left these layers certain. MultiheadAttention"),
]


def encoder_layer(**options):
    return nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True, **options)


def encoder():
    """In evaluation without gradients, this takes both the fast path and nested tensors."""
    x = torch.randn(2, 4, 8)
    return nn.TransformerEncoder(encoder_layer(), 2), lambda model: model(x, src_key_padding_mask=~MASK)


def transformer():
    x = torch.randn(2, 4, 8)
    return nn.Transformer(8, 2, 1, 1, 16, batch_first=True), lambda model: model(x, x)


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(
        vocab_size=10,
        n_embd=8,
        n_inner=8,
        n_layer=2,
        n_head=2,
        bos_token_id=0,
        eos_token_id=0,
        use_cache=False,
    )
    return transformers.GPT2LMHeadModel(config), lambda model: model(TOKENS, attention_mask=MASK).logits


def trained(build):
    model, run = build()
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model.eval(), run


@pytest.mark.parametrize("build", [encoder, transformer, bert, gpt2])
@torch.no_grad()
def test_to_eve_keeps_the_function_and_adds_noise(build):
    model, run = trained(build)
    expected = run(model)[MASK]
    assert to_eve(model) is model
    assert not any(module.training for module in model.modules())
    with collect(model) as collected:
        assert not torch.allclose(run(model)[MASK], expected, atol=1e-3)
    assert [len(uses) for uses in collected.activation_kl().values()] == [1, 1]
    assert collected.mean_kl(mask=MASK) > 0
    assert_close(run(set_mode(model, "mean"))[MASK], expected)
    with pytest.raises(ValueError, match="cannot take a Moments"):
        set_mode(model, "moments")


def test_a_converted_block_is_an_eve_feed_forward():
    layer = to_eve(encoder_layer(activation="gelu", bias=False), initial_var=0.5)
    block, x = EVEFeedForward(8, 16), torch.randn(4, 8)
    block.eve, block.down = layer.linear1, layer.linear2
    torch.manual_seed(1)
    expected = block(x)
    torch.manual_seed(1)
    assert_close(layer._ff_block(x), expected)
    assert_close(layer.linear1.bias, torch.tensor([1.0, 0.5]).log().repeat_interleave(16))


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")
@pytest.mark.parametrize("build", [bert, gpt2])
def test_hugging_face_checkpointing(build):
    model, run = trained(build)
    to_eve(model).train()
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        with collect(model) as collected:
            logits = run(model)
        results.append(gradients(logits.square().mean() + collected.mean_kl(mask=MASK), model))
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_close(*results)


@pytest.mark.parametrize("build", [encoder, transformer])
@torch.no_grad()
def test_to_bayes_keeps_the_function_and_adds_noise(build):
    model, run = trained(build)
    expected = run(model)[MASK]
    to_bayes(model, initial_var=0.01)
    assert not torch.allclose(run(model)[MASK], expected, atol=1e-3)
    assert_close(run(set_mode(model, "mean"))[MASK], expected)
    bayesian = {path.split(".")[-1] for path, x in model.named_modules() if isinstance(x, BayesLinear)}
    assert bayesian == {"linear1", "linear2"}


def test_to_bayes_keeps_parameters_hooks_sharing_and_frozen_layers():
    shared, calls = nn.Linear(3, 3), []
    shared.register_forward_hook(lambda *_: calls.append(1))
    shared.bias.requires_grad = False
    model = nn.Sequential(nn.Conv2d(1, 2, 2), shared, shared, nn.Linear(3, 3).requires_grad_(False)).double()
    before = set(model.parameters())
    to_bayes(model)(torch.randn(1, 1, 4, 4).double())
    assert [type(layer) for layer in model] == [BayesConv2d, BayesLinear, BayesLinear, nn.Linear]
    added = [(name, p.requires_grad) for name, p in model.named_parameters() if p not in before]
    assert added == [
        ("0.weight_log_var", True),
        ("0.bias_log_var", True),
        ("1.weight_log_var", True),
        ("1.bias_log_var", False),
    ]
    assert len(calls) == 2


@pytest.mark.filterwarnings("error")
@torch.no_grad()
def test_to_bayes_converts_every_convolution_and_gpt2_in_silence():
    model, run = trained(gpt2)
    model.mixed, expected = Mixed(), run(model)
    to_bayes(model, exclude=["lm_head"], initial_var=0.01)
    certain = {type(x) for x in model.modules() if hasattr(x, "weight") and not hasattr(x, "gaussians")}
    assert certain == {nn.Embedding, nn.LayerNorm, type(model.lm_head)}
    assert not torch.allclose(run(model), expected, atol=1e-3)
    assert torch.equal(run(set_mode(pickle.loads(pickle.dumps(model)), "mean")), expected)


def test_to_bayes_names_the_layers_that_it_leaves_certain():
    def build():
        left = {"rnn": nn.GRU(2, 2), "pair": nn.Bilinear(2, 2, 2), "attention": nn.MultiheadAttention(2, 1)}
        left |= {"lazy": nn.LazyLinear(2), "pruned": prune.identity(nn.Conv1d(2, 2, 1), "weight")}
        left |= {"normed": nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))}
        left |= {"down": nn.Conv1d(2, 2, 1), "up": nn.ConvTranspose1d(2, 2, 1)}
        left["up"].weight = left["down"].weight
        quiet = {"table": nn.Embedding(2, 2), "scale": nn.LayerNorm((2, 2)), "head": nn.Linear(2, 2)}
        quiet |= {"frozen": nn.LSTM(2, 2).requires_grad_(False), "eve": EVE(2, 2)}
        return nn.ModuleDict(left | quiet), list(left), list(quiet)

    model, left, quiet = build()
    with pytest.warns(UserWarning, match="GRU at 'rnn'") as caught:
        to_bayes(model)
    (warning,) = caught
    assert warning.filename == __file__
    assert [path for path in left + quiet if f"'{path}'" in str(warning.message)] == left
    assert list(uq.DiagonalPosterior.from_bayes(model).variances) == ["head.weight", "head.bias"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        to_bayes(build()[0], exclude=left)
    with pytest.raises(ValueError, match=r"left to convert.*pruned"):
        to_bayes(model["pruned"])


def released_state():
    return load_file(STORED / "v1/bayes_state_dict.safetensors")


@pytest.mark.parametrize("held", ["itself", "copied", "inside", "compiled"])
def test_a_checkpoint_without_variances_for_the_other_convolutions_loads_as_it_was(held):
    model = to_bayes(Mixed(), prior_var=0.5)
    model = copy.deepcopy(model) if held == "copied" else model
    outer = {"inside": nn.Sequential, "compiled": torch.compile}.get(held, lambda x: x)(model)
    prefix = next(iter(outer.state_dict())).removesuffix("line.0.weight")
    with pytest.warns(UserWarning, match=r"no variances.*'.*line\.0'.*gpt2"):
        outer.load_state_dict({prefix + name: x for name, x in released_state().items()})
    assert_close(results(model), load_file(STORED / "v1/bayes_results.safetensors"))
    assert_close(model.state_dict(), released_state(), rtol=0, atol=0)
    assert type(model.line[0]) is nn.Conv1d


@pytest.mark.filterwarnings("ignore:the checkpoint has no variances")
def test_one_model_loads_checkpoints_of_both_kinds_in_turn():
    model, whole = (to_bayes(Mixed(), prior_var=0.5, initial_var=var) for var in (1e-5, 0.01))
    model.load_state_dict(released_state())
    set_mode(model, "mean").load_state_dict(whole.state_dict())
    assert model.line[0].mode == "mean"
    assert_close(results(model), results(whole))
    model.plane.load_state_dict({k[6:]: x for k, x in released_state().items() if k.startswith("plane.")})
    assert type(model.plane[2]) is nn.ConvTranspose2d
    assert to_bayes(model).state_dict().keys() == whole.state_dict().keys()


def test_other_checkpoints_that_lack_variances_change_no_layer():
    model = to_bayes(Mixed())
    before, whole = repr(model), model.state_dict()
    for lacking in ("log_var", "line.0.weight_log_var", "head.weight_log_var"):
        state = {name: x for name, x in whole.items() if lacking not in name}
        with pytest.raises(RuntimeError, match=f"Missing key.*{lacking}"):
            model.load_state_dict(state)
        model.load_state_dict(state, strict=False)
        assert repr(model) == before


def test_a_bayesian_model_gives_a_posterior_to_predictor():
    model, x = to_bayes(nn.Linear(3, 2), initial_var=0.1), torch.randn(4, 3)
    expected = set_mode(model, "moments")(x)
    variances = {"weight": model.weight_log_var.exp(), "bias": model.bias_log_var.exp()}
    prediction = uq.Predictor(set_mode(model, "mean").eval(), uq.DiagonalPosterior(variances))(x)
    assert_close((prediction.mean, prediction.var), tuple(expected))


def test_to_eve_keeps_sharing_and_frozen_layers():
    a, b = encoder_layer().requires_grad_(False), encoder_layer()
    b.linear1 = a.linear1
    to_eve(nn.Sequential(a, b, a))
    assert isinstance(a.linear1, EVE)
    assert a.linear1 is b.linear1
    assert not any(parameter.requires_grad for parameter in a.parameters())


@pytest.mark.parametrize("convert", [to_eve, to_bayes])
def test_dtype_and_device_are_kept(convert):
    model = convert(encoder_layer(device="meta", dtype=torch.bfloat16))
    assert {(p.device.type, p.dtype) for p in model.parameters()} == {("meta", torch.bfloat16)}


def tie(model):
    model.spare = nn.Embedding(16, 8)
    model.spare.weight = model.layers[1].linear1.weight


@pytest.mark.parametrize(
    ("convert", "spoil", "message"),
    [
        (to_eve, tie, "tied to 'spare'"),
        (to_bayes, tie, "tied to 'spare'"),
        (to_eve, lambda model: prune.identity(model.layers[1].linear1, "weight"), "pruned"),
        (to_bayes, lambda model: prune.identity(model.layers[1].linear1, "weight"), "pruned"),
        (to_eve, lambda model: model.layers[1].linear1.register_forward_hook(print), "hooks"),
        (to_bayes, lambda model: setattr(model.layers[1].linear1, "forward", print), "patched"),
        (to_eve, lambda model: to_bayes(model.layers[1].linear1), "is a BayesLinear"),
    ],
)
def test_a_refusal_changes_nothing_and_exclude_lifts_it(convert, spoil, message):
    model, _ = encoder()
    spoil(model)
    before = repr(model)
    with pytest.raises(ValueError, match=f"'layers.1.linear1'.*{message}"):
        convert(model)
    assert repr(model) == before
    convert(model, exclude=["layers.1.linear1"])
    assert isinstance(model.layers[0].linear1, EVE | BayesLinear)


@pytest.mark.parametrize("convert", [to_eve, to_bayes])
def test_errors_name_their_cause(convert):
    model = encoder_layer()
    for target in (nn.ReLU(), convert(copy.deepcopy(model))):
        with pytest.raises(ValueError, match="left to convert"):
            convert(target)
    with pytest.raises(ValueError, match="exclude names 'head'"):
        convert(model, exclude=["head"])
    with pytest.raises(TypeError, match="exclude must be a list"):
        convert(model, exclude="linear1")
    with pytest.raises(ValueError, match="initial_var"):
        convert(model, initial_var=-1)
    assert type(model.linear1) is nn.Linear


def test_chunked_feed_forward_blocks_are_refused():
    with pytest.raises(ValueError, match="chunk_size_feed_forward"):
        to_eve(bert(chunk_size_feed_forward=2)[0])


@pytest.mark.release
def test_importing_needs_neither_transformers_nor_triton():
    code = "import sys, uqkernels.nn; sys.exit('transformers' in sys.modules or 'triton' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
