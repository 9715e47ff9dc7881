"""Each method, with each form of posterior, is one graph that gives the eager answers at any size."""

import pytest
import torch
import transformers
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import uqkernels as uq

pytestmark = pytest.mark.integration

TOLERANCE = {"rtol": 2e-4, "atol": 1e-6}


def mlp(outputs=3, width=8):
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, outputs))
    return model.eval(), lambda size, length=0: (torch.randn(size, 4),)


def wide_mlp():
    """Too wide for the kernel of small layers, as every layer with sign noise is."""
    return mlp(width=300)


def token_mlp(outputs=3):
    model, _ = mlp(outputs)
    return model, lambda size, length=5: (torch.randn(size, length, 4),)


def convolution():
    layers = nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 3)
    return nn.Sequential(*layers).eval(), lambda size, length=0: (torch.randn(size, 2, 6, 6),)


def text(size, length=5):
    mask = torch.arange(length) < torch.randint(1, length + 1, (size, 1))
    return torch.randint(1, 40, (size, length)) * mask, mask.long()


def transformer(kind, config, **options):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    return kind(config(vocab_size=40, initializer_range=0.3, **sizes, **options)).eval(), text


def bert_tagger():
    return transformer(transformers.BertForTokenClassification, transformers.BertConfig, num_labels=3)


def llama():
    return transformer(transformers.LlamaForCausalLM, transformers.LlamaConfig, num_key_value_heads=1)


class Bag(nn.Module):
    """An embedding, a layer for each token, and a head."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(40, 64)
        self.layer = nn.Linear(64, 64)  # Wide enough for the one-product shortcut of "moments".
        self.head = nn.Linear(64, 2)

    def forward(self, ids):
        return self.head(self.layer(self.table(ids)).tanh().mean(1))


def bag():
    return Bag().eval(), lambda size, length=5: text(size, length)[:1]


def diagonal(model, inputs):
    return uq.DiagonalPosterior.relative(model, 0.05)


def compressed(model, inputs):
    return diagonal(model, inputs).compress()


def fitted(form, examples=12, likelihood="classification", **options):
    def fit(model, inputs):
        (x,) = inputs(examples)
        output = model(x).detach()
        data = [(x, output.argmax(-1) if likelihood == "classification" else output + 0.1)]
        posterior = uq.LinearizedPosterior.fit(
            model, data, likelihood=likelihood, prior_precision=30.0, probes=0, **options
        )
        has_span = getattr(posterior.form, "span", None) is not None
        assert ("span" if has_span else posterior.form.name) == form
        return posterior

    fit.__name__ = form
    return fit


dense = fitted("dense", 40, subset="all", solver="direct")
span = fitted("span", 1, solver="direct")
kernel = fitted("kernel", 4, subset="all", solver="direct")
kronecker = fitted("kronecker", subset="all", solver="kronecker")
kronecker_head = fitted("kronecker", solver="kronecker")
drawn = fitted("draws", subset="all", solver="cg", num_samples=4)


def answers(prediction, names):
    found = {name: getattr(prediction, name) for name in names}
    return {name: x() if callable(x) else x for name, x in found.items()}


def assert_one_graph(predictor, inputs, **options):
    """`torch.export` refuses a graph that is tied to a size, so this also shows that none is."""
    example = inputs(3, 5)
    has_length = example[0].shape[1:] != inputs(3, 6)[0].shape[1:]
    sizes = {0: Dim("batch"), 1: Dim("length", max=512)} if has_length else {0: Dim("batch")}
    frozen = predictor.freeze(**options)
    program = torch.export.export(frozen, example, dynamic_shapes=((sizes,) * len(example),)).module()
    for size, length in (2, 3), (70, 30):
        x = inputs(size, length)
        assert_close(program(*x), answers(predictor(*x), frozen.output_names), **TOLERANCE)


@pytest.mark.parametrize(
    ("make", "posterior"),
    [
        (mlp, span),
        (mlp, kernel),
        (mlp, drawn),
        (convolution, diagonal),
        (bert_tagger, diagonal),
        (llama, compressed),
    ],
)
@pytest.mark.sampled(2)
def test_tangents(make, posterior):
    model, inputs = make()
    options = {"num_samples": 4, "likelihood": "classification"}
    assert_one_graph(uq.Predictor(model, posterior(model, inputs), "tangents", **options), inputs)


@pytest.mark.parametrize(
    ("make", "posterior"),
    [(wide_mlp, diagonal), (bag, compressed), (convolution, compressed), (convolution, kronecker)],
)
@pytest.mark.sampled(1)
def test_sign_noise(make, posterior, monkeypatch):
    monkeypatch.setattr("uqkernels.estimators.perturbations._LARGEST_DRAWN", 0)
    model, inputs = make()
    assert_one_graph(uq.Predictor(model, posterior(model, inputs), "tangents", num_samples=4), inputs)


@pytest.mark.parametrize(
    ("make", "posterior"),
    [(convolution, diagonal), (bag, compressed), (bert_tagger, diagonal)],
)
@pytest.mark.sampled(1)
def test_moments(make, posterior):
    model, inputs = make()
    assert_one_graph(uq.Predictor(model, posterior(model, inputs), "moments"), inputs)


@pytest.mark.parametrize(
    ("make", "posterior"),
    [
        (mlp, dense),
        (bag, kernel),
        (bag, compressed),
        (token_mlp, span),
        (token_mlp, kronecker_head),
    ],
)
@pytest.mark.sampled(1)
def test_adjoint(make, posterior):
    model, inputs = make()
    assert_one_graph(uq.Predictor(model, posterior(model, inputs), "adjoint"), inputs)


def test_top_k():
    model, inputs = mlp(outputs=7)
    assert_one_graph(
        uq.Predictor(model, kronecker_head(model, inputs), top_k=3, likelihood="classification"), inputs
    )


def test_a_compiled_predictor_keeps_its_covariance_at_any_length():
    model, inputs = token_mlp()
    predictor = uq.Predictor(model, span(model, inputs))
    compiled = torch.compile(predictor, fullgraph=True, backend="aot_eager")
    for size, length in (2, 3), (3, 4):
        x = inputs(size, length)
        assert_close(compiled(*x).cov, predictor(*x).cov, **TOLERANCE)


def test_tracing_leaves_nothing_behind_for_eager_calls(monkeypatch):
    monkeypatch.setattr("uqkernels.estimators.perturbations._LARGEST_DRAWN", 0)
    model, inputs = wide_mlp()
    x = inputs(3)
    predictor = uq.Predictor(model, kronecker(model, inputs), "tangents", num_samples=4)
    traced = torch.compile(predictor, fullgraph=True, backend="aot_eager")(*x).var
    assert_close(predictor(*x).var, traced, **TOLERANCE)


@pytest.mark.parametrize("method", ["tangents", "moments"])
@pytest.mark.sampled(1)
def test_onnx_runtime(method, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, inputs = bag()
    count = 4 if method == "tangents" else None
    predictor = uq.Predictor(model, diagonal(model, inputs), method, num_samples=count)
    sizes = {0: Dim("batch"), 1: Dim("length", max=512)}
    program = torch.export.export(predictor.freeze(portable=True), inputs(3), dynamic_shapes=((sizes,),))
    torch.onnx.export(program, f=tmp_path / "model.onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (x,) = inputs(7, 9)
    mean, var = map(torch.from_numpy, session.run(None, {session.get_inputs()[0].name: x.numpy()}))
    assert_close({"mean": mean, "var": var}, answers(predictor(x), ("mean", "var")), **TOLERANCE)
