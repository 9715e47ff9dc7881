"""Finding the last layer, and its fast path."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers.pytorch_utils import Conv1D

import uqkernels as uq
from tests.support.sizes import Sizes
from tests.support.truths.curvature import Truth, assert_near, batches, covariance, fit, mlp, problem

GIVEN = {"likelihood": "regression", "prior_precision": 0.7, "noise_var": 0.2}
HEAD = ("head.weight", "head.bias")


class Ending(nn.Module):
    """Its head is declared first, and another layer runs after it."""

    def __init__(self, end):
        super().__init__()
        self.head, self.body, self.other = nn.Linear(4, 2), nn.Linear(3, 4), nn.Linear(4, 2)
        self.scale, self.end = nn.Parameter(torch.tensor(1.5)), end
        self.double().eval()

    def forward(self, x):
        hidden = self.body(x).tanh()
        output = self.end(self, hidden)
        self.other(hidden)
        return output


def through_a_view(m, h):
    output = m.head(h)
    output[:, 0].mul_(3)
    return output


def features_overwritten(m, h):
    output = m.head(own := h.detach().clone())
    if not output.requires_grad:
        own.zero_()
    return output


def written_with_out(m, h):
    output = m.head(h)
    return (
        output * 3
        if output.requires_grad or type(output) is not torch.Tensor
        else torch.mul(output, 3, out=output)
    )


OTHER = ("other.weight", "other.bias")
# How the model ends, the parameters of its last layer, and whether that is the fast path.
ENDINGS = {
    "plain": (lambda m, h: m.head(h), HEAD, True),
    "functional": (lambda m, h: F.linear(input=h, weight=m.head.weight), HEAD[:1], True),
    "last token": (lambda m, h: m.head(torch.stack([h.sin(), h], 1))[:, -1], HEAD, True),
    "pooled": (
        lambda m, h: m.head(torch.stack([h, h.cos()], 1))[torch.arange(len(h)), h[:, 0].gt(0).long()],
        HEAD,
        True,
    ),
    "sequence first": (lambda m, h: m.head(torch.stack([h, h.cos()])).transpose(0, 1), HEAD, True),
    "dropout": (lambda m, h: F.dropout(m.head(h), training=False).contiguous(), HEAD, True),
    "dropout in place": (lambda m, h: F.dropout(m.head(h), training=False, inplace=True), HEAD, True),
    "classes flipped": (lambda m, h: m.head(h).flip(1), HEAD, False),
    "one column": (lambda m, h: m.head(h)[:, 1], HEAD, False),
    "scaled": (lambda m, h: m.head(h) * 3, HEAD, False),
    "in place": (lambda m, h: m.head(h).mul_(3), HEAD, False),
    "squashed": (lambda m, h: m.head(h).sigmoid(), HEAD, False),
    "learned scale": (lambda m, h: m.head(h) * m.scale, ("scale", *HEAD), False),
    "matmul": (lambda m, h: h @ m.head.weight.T + m.head.bias, HEAD, True),
    "bias in place": (lambda m, h: h.matmul(m.head.weight.t()).add_(m.head.bias), HEAD, True),
    "addmm": (lambda m, h: torch.addmm(m.head.bias, h, m.head.weight.T), HEAD, True),
    "addmm, scaled": (lambda m, h: torch.addmm(m.head.bias, h, m.head.weight.T, alpha=2), HEAD, False),
    "transpose used twice": (lambda m, h: (h @ (w := m.head.weight.T)).repeat(1, 2) @ w, HEAD[:1], False),
    "bias after a move": (lambda m, h: (h @ m.head.weight.T).flip(1) + m.head.bias, HEAD, False),
    "two heads": (lambda m, h: torch.cat([m.head(h), m.other(h)], 1), (*HEAD, *OTHER), False),
    "written through a view": (through_a_view, HEAD, False),
    "written with out=": (written_with_out, HEAD, False),
    "one of two chunks": (lambda m, h: m.head(torch.stack([h, h.cos()], 1)).unbind(1)[1], HEAD, True),
    "used twice": (lambda m, h: m.head(m.head(h).repeat(1, 2)), HEAD, False),
}


@pytest.mark.parametrize("size", [2, 20])
@pytest.mark.parametrize("ending", ENDINGS)
def test_the_last_layer_is_what_the_model_computes_last(ending, size):
    end, names, is_fast = ENDINGS[ending]
    model, x = Ending(end), torch.randn(size, 3).double()
    y = torch.randn_like(model(x))
    posterior = fit(model, batches(x, y), **GIVEN)
    assert (posterior.names, posterior.form.subspace.is_head) == (names, is_fast)
    assert_near(
        covariance(model, posterior, x), Truth(model, names, x, y, "regression").covariance(x, 0.7, 0.2)
    )


def test_a_write_that_the_fast_path_would_miss_is_refused():
    with pytest.raises(uq.UnsupportedOpError, match="in place"):
        fit(Ending(features_overwritten), [(torch.randn(9, 3).double(), torch.randn(9, 2))], **GIVEN)


def test_the_user_can_name_the_layer():
    model, x, y = problem("regression", 20)
    assert fit(model, batches(x, y), last_layer="2", **GIVEN).form.subspace.is_head
    posterior = fit(model, batches(x, y), last_layer="0", **GIVEN)
    truth = Truth(model, ["0.weight", "0.bias"], x, y, "regression")
    assert_near(covariance(model, posterior, x), truth.covariance(x, 0.7, 0.2))
    with pytest.raises(ValueError, match="'head'"):
        fit(model, batches(x, y), last_layer="head", **GIVEN)


@pytest.mark.parametrize("likelihood", ["regression", "classification"])
def test_a_predictor_may_describe_another_function_of_the_head(likelihood):
    model, x, y = problem(likelihood, 20)
    posterior = fit(model, batches(x, y), likelihood=likelihood)
    margin = torch.tensor([[1.0], [-1.0]]).double()
    expected = margin.T @ covariance(model, posterior, x) @ margin
    assert_near(covariance(model, posterior, x, output=lambda y: y[:, :1] - y[:, 1:]), expected)


def test_a_squeezed_output_takes_the_fast_path():
    model, x, y = problem("regression", 20, 1)
    posterior = fit(model, batches(x, y[:, 0]), output=lambda y: y.squeeze(-1), **GIVEN)
    assert posterior.form.subspace.is_head
    assert_near(
        covariance(model, posterior, x),
        Truth(model, posterior.names, x, y, "regression").covariance(x, 0.7, 0.2),
    )


@pytest.mark.parametrize("solver", ["direct", "kronecker", "cg", "sgd"])
@pytest.mark.parametrize("form", ["list", "generator", "shuffled"])
def test_the_backbone_runs_once_per_example(form, solver):
    (model, x, y), seen = problem("classification", 30, 3), []
    model[0].register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    loaders = {"list": batches(x, y), "generator": iter(batches(x, y))}
    loader = loaders.get(form) or DataLoader(TensorDataset(x, y), 7, shuffle=True)
    posterior = fit(model, loader, likelihood="classification", solver=solver, num_samples=40)
    assert sum(seen) == 30
    uq.Predictor(model, posterior)(x)
    assert sum(seen) == 60


@pytest.mark.filterwarnings("ignore:after max_iterations")
@pytest.mark.parametrize(
    "options", [{}, *({"subset": "all", "solver": x, "probes": 0} for x in ("cg", "sgd"))], ids=str
)
def test_ten_times_the_data_is_ten_times_the_work_in_the_same_memory(options):
    def measured(size):
        model, x, y = problem("classification", size, 3)
        loader = batches(x, y, 100)
        with Sizes() as mode:
            fit(
                model,
                loader,
                likelihood="classification",
                prior_precision=1,
                num_samples=2,
                max_iterations=1,
                **options,
            )
        return sum(mode.sizes), max(mode.sizes)

    (few, small), (many, large) = measured(100), measured(1000)
    assert 5 < many / few <= 10
    assert small == large


class Tagger(nn.Module):
    """A language model whose head is its embedding."""

    def __init__(self, is_tied):
        super().__init__()
        self.table, self.head = nn.Embedding(6, 3), nn.Linear(3, 6, bias=False)
        self.head.weight = self.table.weight if is_tied else nn.Parameter(self.table.weight.detach().clone())
        self.double().eval()

    def forward(self, ids):
        return self.head(self.table(ids).cumsum(1).tanh())


@pytest.mark.parametrize("solver", ["direct", "kronecker"])
def test_a_tied_head_is_uncertain_and_its_embedding_is_not(solver):
    tied, untied, ids = Tagger(True), Tagger(False), torch.randint(6, (5, 4))
    untied.load_state_dict(tied.state_dict())
    labels = ids.roll(1, 1).masked_fill(torch.rand(5, 4) < 0.3, -100)
    posteriors = [fit(x, [(ids, labels)], likelihood="classification", solver=solver) for x in (tied, untied)]
    for method in "adjoint", "tangents", "mc":
        assert_near(
            *(covariance(*x, ids, method=method) for x in zip((tied, untied), posteriors, strict=True))
        )
    if solver == "direct":
        truth = Truth(untied, ["head.weight"], ids, labels, "classification")
        assert_near(
            covariance(tied, posteriors[0], ids), truth.covariance(ids, posteriors[0].prior_precision)
        )
    with pytest.raises(uq.UnsupportedOpError, match="same output="):
        uq.Predictor(tied, posteriors[0], output=lambda y: 2 * y)(ids)


@pytest.mark.parametrize(("solver", "size"), [("direct", 30), ("direct", 1), ("kronecker", 30)])
def test_many_outputs_and_top_k_agree_with_the_joint_covariance(solver, size):
    model, x, y = problem("classification", size, 5)
    posterior = fit(model, batches(x, y), likelihood="classification", solver=solver)
    tokens = torch.randn(2, 30, 3).double()
    each = covariance(model, posterior, tokens.flatten(0, 1))
    many = uq.Predictor(model, posterior)(tokens)
    assert many.cov is None
    assert_near(many.var.flatten(0, 1), each.diagonal(dim1=1, dim2=2))

    joint, top = (
        covariance(model, posterior, tokens[:, :3]),
        uq.Predictor(model, posterior, top_k=2)(tokens[:, :3]),
    )
    places = (top.indices + 5 * torch.arange(3)[:, None]).flatten(1)
    assert_near(top.cov, torch.stack([cov[i][:, i] for cov, i in zip(joint, places, strict=True)]))
    assert top.var.isnan().sum() == 2 * 3 * 3


def upsampled(**options):
    return nn.Sequential(nn.Conv2d(2, 3, 1), nn.Upsample(**options))


# A head, and the shape of one example.
HEADS = {
    "1-D": (lambda: nn.Conv1d(2, 3, 3, stride=2, padding=2, dilation=2), (2, 7)),
    "2-D": (lambda: nn.Conv2d(2, 3, (3, 2), stride=(1, 2), padding=(1, 0), bias=False), (2, 3, 4)),
    "3-D": (lambda: nn.Conv3d(2, 3, (1, 3, 3), padding="same"), (2, 2, 2, 2)),
    "reflected": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="reflect"), (2, 3, 3)),
    "one channel": (lambda: nn.Conv2d(2, 1, 2), (2, 3, 4)),
    "bilinear": (lambda: upsampled(scale_factor=2, mode="bilinear"), (2, 2, 2)),
    "bicubic": (lambda: upsampled(size=(3, 4), mode="bicubic", align_corners=True), (2, 2, 3)),
    "pooled": (lambda: nn.Sequential(nn.Conv2d(2, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()), (2, 3, 3)),
    "GPT-2's": (lambda: Conv1D(3, 2), (4, 2)),
    "GPT-2's, square": (lambda: Conv1D(3, 3), (3,)),
}


@pytest.mark.parametrize("size", [1, 12])
@pytest.mark.parametrize("name", HEADS)
def test_other_heads_take_the_fast_path(name, size, tmp_path):
    make, shape = HEADS[name]
    model, x = make().double().eval(), torch.randn(size, *shape).double()
    y = torch.randn_like(model(x))
    fit(model, batches(x, y), **GIVEN).save(tmp_path / "file", include_data=size == 1)
    posterior = uq.LinearizedPosterior.load(tmp_path / "file")
    assert posterior.form.subspace.is_head
    truth = Truth(model, posterior.names, x, y, "regression").covariance(x, 0.7, 0.2)
    assert_near(covariance(model, posterior, x), truth)
    # The model is linear in its head, so the same draws give the same spread, in the model or beside it.
    draws = posterior.sample(8)
    outputs = torch.stack(
        [torch.func.functional_call(model, {k: d[n] for k, d in draws.items()}, x) for n in range(8)]
    )
    assert_near(uq.Predictor(model, posterior, "tangents", num_samples=8)(x).var, outputs.square().mean(0))
    doubled = uq.Predictor(model, posterior, output=lambda y: 2 * y)(x)
    assert_near(doubled.var.flatten(1), 4 * truth.diagonal(dim1=1, dim2=2))


@pytest.mark.parametrize(
    ("channels", "likelihood", "output"),
    [
        (3, "classification", None),
        (3, "classification", lambda y: y.permute(0, 2, 3, 1)),
        (1, "multilabel", lambda y: y[:, 0]),
    ],
)
def test_a_convolution_head_is_fitted_in_work_and_memory_linear_in_the_pixels(channels, likelihood, output):
    model = nn.Sequential(nn.Conv2d(2, channels, 3, padding=1), nn.Upsample(scale_factor=2, mode="bilinear"))

    def measured(side):
        batch = torch.randn(2, 2, side, side), torch.randint(2, (2, 2 * side, 2 * side))
        with Sizes() as mode:
            assert fit(model.eval(), [batch], likelihood=likelihood, output=output).form.subspace.is_head
        return sum(mode.sizes), max(mode.sizes)

    (few, small), (many, large) = measured(8), measured(24)
    assert many <= 9 * few
    assert large <= 9 * small


def test_many_classes_get_kronecker_factors():
    model, x = mlp(90, 50, torch.float32), torch.randn(60, 3)
    assert fit(model, [(x, torch.randint(90, (60,)))], likelihood="classification").solver == "kronecker"
