"""Recurrent layers, bags, experts and writes in place, in each method and fit, against plain autograd."""

import functools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from tests.support.costs import peak_bytes
from tests.support.models.zoo import (
    IDS,
    Case,
    Net,
    assert_near,
    everywhere,
    hugging_face,
    in_float32,
    jacobians,
    on,
    prepared,
    true_covariance,
)
from uqkernels.engines.batched import batched_jvp
from uqkernels.engines.registry import register_rule
from uqkernels.moments import Moments
from uqkernels.posteriors.diagonal import DiagonalPosterior
from uqkernels.posteriors.linearized import LinearizedPosterior
from uqkernels.predictor import Predictor
from uqkernels.tracing.errors import UnsupportedOpError


def recurrent(cls, **options):
    def forward(m, x):
        out, state = m.layer(x if m.layer.batch_first else x.transpose(0, 1))
        state = torch.cat(state, -1) if cls is nn.LSTM else state
        return m.head(out.mean(int(m.layer.batch_first))) + state.sum((0, 2))[:, None]

    layer = cls(2, 3, **options)
    head = nn.Linear((layer.proj_size or 3) * (1 + layer.bidirectional), 2)
    return on(Net(forward, layer=layer, head=head), 3, 4, 2)


def packed(cls, **options):
    def forward(m, x):
        lengths = [(2, 4, 1, 4, 3)[i % 5] for i in range(len(x))]
        sequence = rnn.pack_padded_sequence(m.first(x), lengths, batch_first=True, enforce_sorted=False)
        start = m.start.expand(-1, len(x), -1)
        out, state = m.layer(sequence, (start, start) if cls is nn.LSTM else start)
        out, found = rnn.pad_packed_sequence(out, batch_first=True, padding_value=0.5, total_length=5)
        assert found.tolist() == lengths
        return (out * torch.arange(5)[:, None]).sum(1)[:, -2:] + state[-1].reshape(-1, len(x), 3).sum(0)[
            :, :2
        ]

    layer = cls(2, 3, **options)
    start = layer.num_layers * (1 + layer.bidirectional), 1, 3
    return on(Net(forward, first=nn.Linear(2, 2), layer=layer, start=start), 5, 4, 2)


def cell(cls, **options):
    def forward(m, x):
        state = functools.reduce(lambda state, step: m.cell(step, state), x.unbind(1), None)
        return sum(state) if cls is nn.LSTMCell else state

    return on(Net(forward, cell=cls(2, 3, **options)), 3, 4, 2)


def normalized(wrap):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        layers = wrap(nn.Conv1d(2, 3, 2), dim=2), nn.Flatten(), wrap(nn.Linear(9, 3), dim=None), nn.Tanh()
        return on(nn.Sequential(*layers, wrap(nn.Linear(3, 2))), 3, 2, 4)


def bags(mode, offsets=None, weighted=False, **options):
    def forward(m, ids):
        shares = m.shares[ids] if weighted else None
        if offsets is None:
            return m.head(m.bag(ids, per_sample_weights=shares).tanh())
        shares = None if shares is None else shares.flatten()
        return m.head(m.bag(ids.flatten(), torch.tensor(offsets), shares).tanh())

    bag = nn.EmbeddingBag(11, 3, mode=mode, **options)
    return Case(Net(forward, bag=bag, shares=(11,), head=nn.Linear(3, 2)), {"input": IDS})


def add_at(out, rows, y):
    out.index_add_(0, rows, y)


def add_under_mask(out, rows, y):
    out[torch.zeros(len(out), dtype=torch.bool).index_fill_(0, rows, True)] += y


def scatter_add(out, rows, y):
    out.scatter_add_(0, rows[:, None].expand_as(y), y)


def scatter(out, rows, y):
    out += torch.zeros_like(out).scatter_(0, rows[:, None].expand_as(y), y)


def put(out, rows, y):
    out.index_put_((rows,), y, accumulate=True)


def experts(combine, examples=3):
    def forward(m, x):
        h = m.first(x).tanh()
        tokens, out = h.view(-1, 4), torch.zeros_like(h)
        weights, chosen = m.router(tokens).softmax(-1).topk(2)
        weights /= weights.sum(-1, keepdim=True)
        for n, expert in enumerate(m.experts):
            rows, place = torch.where(chosen == n)
            combine(out.view(-1, 4), rows, expert(tokens[rows]) * weights[rows, place, None])
        return m.head((h + out).mean(1))

    each = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.GELU()) for _ in range(5))
    model = Net(forward, first=nn.Linear(4, 4), router=nn.Linear(4, 5), experts=each, head=nn.Linear(4, 2))
    return on(model, examples, 2, 4)


def unrolled(m, x):
    out, h = x.new_empty(len(x), 4, 2), x.new_zeros(len(x), 2)
    for t in range(4):
        out[:, t] = h = m.layer(h + x[:, t]).tanh()
    out[:, 1:, 0] *= 2
    out[:, 0].clamp_(min=0)
    return out.sum(1)


def attention_with_more_keys():
    def forward(m, x):
        out, weights = m.attention(x, x, x, key_padding_mask=IDS[:3] == 0)
        return out[:, 0, :2] + weights[:, 1, -2:]

    attention = nn.MultiheadAttention(4, 2, add_bias_kv=True, add_zero_attn=True, batch_first=True)
    return on(Net(forward, attention=attention), 3, 4, 4)


def biased(m, x):
    q = m.layer(x).unflatten(-1, (2, -1)).transpose(1, 2)
    distances = (torch.arange(x.shape[1]) - torch.arange(x.shape[1])[:, None]).clamp(-1, 1) + 1
    bias = m.table[distances].permute(2, 0, 1) + torch.full(distances.shape, -torch.inf).triu(2)
    return F.scaled_dot_product_attention(q, q, x[:, None], bias).mean(2).flatten(1)[:, 2:6]


def warped(m, x):
    """`grid_sample` has no forward mode."""
    grid = F.affine_grid(m.layer(x.flatten(1)).view(-1, 2, 3), x.shape, align_corners=False)
    return F.grid_sample(x, grid, align_corners=False).mean(2).flatten(1)


def spectral(m, x):
    spectrum, out = torch.fft.rfft(m.layer(x)), torch.zeros(len(x), 2, 3, dtype=torch.complex128)
    out[..., :2] = spectrum[..., :2] * torch.view_as_complex(m.filter) + m.layer(x)[..., 2:] * 1j
    turned = (out * torch.polar(x[..., 1:].abs(), x[..., 1:])).tanh() / (2 + spectrum.abs())
    return torch.fft.irfft(turned).sum(1)[:, :2] + (turned @ out.mH).imag[:, 0]


def graph(m, x):
    edges = (torch.eye(3).roll(1, 0) + torch.eye(3)).to(x.dtype).to_sparse()
    h = (edges @ m.layer(x.to_sparse())).tanh()
    return torch.mm(edges, h) @ edges + h * h.new_tensor([1, 2, 3]) + h.new(3).fill_(1)


def mixture(family, **sizes):
    sizes |= {"intermediate_size": 8, "num_key_value_heads": 1, "num_experts_per_tok": 2}
    return hugging_face(family, "CausalLM", **sizes)


def encoder_decoder(family, head, inputs, **sizes):
    transformers = pytest.importorskip("transformers")
    tokens = {"vocab_size": 11, "pad_token_id": 0, "eos_token_id": 2, "decoder_start_token_id": 1}
    config = transformers.AutoConfig.for_model(family, d_model=8, **tokens, **sizes)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    return Case(model, inputs | {"decoder_input_ids": IDS[:, :3]}, lambda out: out.logits[:, -1, :2])


def t5():
    inputs = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}
    sizes = {"d_kv": 4, "d_ff": 8, "num_layers": 2, "num_decoder_layers": 1, "num_heads": 2}
    return encoder_decoder("t5", "Seq2SeqLM", inputs, **sizes)


def whisper():
    sizes = {"num_mel_bins": 3, "max_source_positions": 3, "max_target_positions": 4, "bos_token_id": 1}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 8}
    inputs = {"input_features": torch.randn(4, 3, 6, dtype=torch.float64)}
    case = encoder_decoder("whisper", "SpeechSeq2Seq", inputs, **sizes)
    case.model.requires_grad_()
    return case


OFFSETS = [0, 3, 3, 10]
LAYERS = {
    "lstm": lambda: recurrent(nn.LSTM, batch_first=True),
    "projected lstm": lambda: recurrent(nn.LSTM, num_layers=2, bidirectional=True, proj_size=2, dropout=0.5),
    "gru": lambda: recurrent(nn.GRU, bidirectional=True, bias=False),
    "rnn": lambda: recurrent(nn.RNN, num_layers=2, nonlinearity="relu", batch_first=True),
    "packed lstm": lambda: packed(nn.LSTM, num_layers=2, bidirectional=True),
    "packed gru": lambda: packed(nn.GRU),
    "packed rnn": lambda: packed(nn.RNN, bias=False, bidirectional=True),
    "lstm cell": lambda: cell(nn.LSTMCell),
    "gru cell": lambda: cell(nn.GRUCell),
    "rnn cell": lambda: cell(nn.RNNCell, bias=False),
    "weight norm": lambda: normalized(parametrizations.weight_norm),
    "weight norm hook": lambda: normalized(nn.utils.weight_norm),
    "bag sum": lambda: bags("sum", weighted=True, padding_idx=0),
    "bag sum offsets": lambda: bags("sum", [*OFFSETS, 16], weighted=True, include_last_offset=True),
    "bag mean": lambda: bags("mean", OFFSETS, padding_idx=-4),
    "bag max": lambda: bags("max", OFFSETS, padding_idx=7),
    **{
        f.__name__: functools.partial(experts, f) for f in (add_at, add_under_mask, scatter_add, scatter, put)
    },
    "unrolled": lambda: on(Net(unrolled, layer=nn.Linear(2, 2)), 3, 4, 2),
    "more keys": attention_with_more_keys,
    "position bias": lambda: on(Net(biased, layer=nn.Linear(4, 4), table=(3, 2)), 3, 6, 4),
    "spectral": lambda: on(Net(spectral, layer=nn.Linear(4, 4), filter=(2, 2)), 3, 2, 4),
    "graph": lambda: on(Net(graph, layer=nn.Linear(4, 3)), 3, 4),
    "prototypes": lambda: on(Net(lambda m, x: torch.cdist(m.a(x), m.w), a=nn.Linear(4, 3), w=(2, 3)), 3, 4),
    "orthogonal": lambda: on(
        nn.Sequential(parametrizations.orthogonal(nn.Linear(3, 3)), nn.Linear(3, 2)), 4, 3
    ),
    "warped": lambda: on(Net(warped, layer=nn.Linear(6, 6)), 3, 1, 3, 2),
}
PUBLISHED = {
    "mixtral": lambda: mixture("mixtral", num_local_experts=4),
    "qwen moe": lambda: mixture(
        "qwen2_moe", num_experts=4, moe_intermediate_size=4, shared_expert_intermediate_size=4
    ),
    "t5": t5,
    "whisper": whisper,
}
EVERY_MODEL = pytest.mark.parametrize("name", LAYERS | PUBLISHED)


def build(name):
    if name == "warped" and torch.__version__ < "2.12":
        pytest.skip("grid_sample has no second derivative in this torch either")
    # Torch's grouped product takes no float64.
    return in_float32(prepared(PUBLISHED[name])) if name in PUBLISHED else prepared(LAYERS[name])


def as_rows(jacobian):
    return jacobian.reshape(*jacobian.shape[:2], -1)


def predict(case, posterior, method, **options):
    return Predictor(case.model, posterior, method, output=case.output, **options)(**case.kwargs)


@EVERY_MODEL
@pytest.mark.sampled(8)
def test_linearizations_equal_autograd(name):
    case, tolerance = build(name), 1e-4 if name in PUBLISHED else 1e-10
    jacobian, variances = jacobians(case), everywhere(case.model).variances
    for names in (list(variances), list(variances)[1::2]):
        posterior = DiagonalPosterior({x: variances[x] for x in names})
        got = predict(case, posterior, "adjoint")
        assert_near(got.mean, case(case.parameters), tolerance)
        assert_near(got.cov, true_covariance(jacobian, posterior), tolerance)
        tangents = {x: torch.randn_like(variances[x].expand(2, *variances[x].shape)) for x in names}
        got = batched_jvp(case.model, tangents, kwargs=case.kwargs, output=case.output)[1]
        expected = sum(as_rows(jacobian[x]) @ tangents[x].reshape(2, -1).T for x in names)
        assert_near(got, expected.movedim(-1, 0), tolerance)


@EVERY_MODEL
@pytest.mark.sampled(5)
def test_tangents_and_monte_carlo_agree_draw_by_draw(name):
    case = build(name)
    posterior, before = everywhere(case.model, 1e-7 if name in PUBLISHED else 1e-12), case(case.parameters)
    linear, sampled = (predict(case, posterior, method, num_samples=3) for method in ("tangents", "mc"))
    assert_near(sampled.var * 2 / 3 + (sampled.mean - linear.mean) ** 2, linear.var, 0.02)
    assert torch.equal(case(case.parameters), before)


def fits(case):
    """A variance from each fit of a regression with unit noise and prior."""
    with torch.no_grad():
        targets = case(case.parameters)
    data = [(case.kwargs.get("input", case.kwargs), targets + 1)]
    options = {"likelihood": "regression", "prior_precision": 1.0, "noise_var": 1.0, "output": case.output}
    diagonal = DiagonalPosterior.fit_laplace(case.model, data, **options)
    linearized = LinearizedPosterior.fit(case.model, data, subset="all", **options)
    return diagonal.variances, predict(case, linearized, "auto").var


@EVERY_MODEL
def test_both_fits_equal_dense_algebra(name):
    case = build(name)
    jacobian, (variances, var) = jacobians(case), fits(case)
    for key, x in jacobian.items():
        assert_near(variances[key], 1 / (1 + x.square().sum((0, 1))), 1e-4)
    rows = torch.cat([as_rows(x) for x in jacobian.values()], -1).flatten(0, 1).double()
    kernel = rows @ rows.T
    assert_near(var.flatten(), torch.linalg.solve(kernel + torch.eye(len(rows)), kernel).diagonal(), 1e-3)


@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
def test_a_sparse_table_acts_as_a_dense_one(table):
    def results(sparse):
        layers = (
            table(11, 3, sparse=sparse),
            nn.Flatten(),
            nn.Linear(3 if table is nn.EmbeddingBag else 12, 2),
        )
        case = Case(nn.Sequential(*layers), {"input": IDS})
        posterior = everywhere(case.model)
        return fits(case), [predict(case, posterior, x).var for x in ("moments", "adjoint", "tangents", "mc")]

    dense = results(False)
    torch.manual_seed(0)
    assert_close(results(True), dense)


def test_the_moments_of_a_bag_count_a_repeated_id_as_one_variable():
    case = Case(nn.EmbeddingBag(11, 3, mode="mean"), {"input": IDS})
    posterior = everywhere(case.model)
    expected = true_covariance(jacobians(case), posterior).diagonal(dim1=1, dim2=2)
    assert_close(predict(case, posterior, "moments").var, expected)


@pytest.mark.parametrize("name", PUBLISHED)
def test_moments_follow_the_model(name):
    case = build(name)
    got = predict(case, everywhere(case.model, 0.0), "moments")
    assert_near(got.mean, case(case.parameters), 1e-4)
    assert not got.var.any()
    # The method drops correlations, so only the size of the variance is the linearization's.
    posterior = everywhere(case.model, 1e-6)
    ratio = predict(case, posterior, "moments").var / predict(case, posterior, "adjoint").var
    assert 0.25 < ratio.median() < 4


def test_moments_leave_a_recurrent_layer_to_a_registered_rule():
    def rule(x, hx, w_ih, *rest):
        return Moments(torch.rnn_tanh_cell(x.mean, hx, w_ih, *rest), x.var @ w_ih.T**2)

    layer, x = nn.RNNCell(2, 3), Moments(torch.randn(4, 2), torch.rand(4, 2))
    with pytest.raises(UnsupportedOpError, match=r"rnn_tanh_cell.*no moment rule"):
        Predictor(layer, None, "moments")(x)
    with register_rule(torch.rnn_tanh_cell, rule):
        assert_close(Predictor(layer, None, "moments")(x).var, x.var @ layer.weight_ih.T**2)


@pytest.mark.parametrize("shapes", [((8, 4), (3, 4, 8)), ((3, 8, 4), (4, 8)), ((4, 8), (8, 4))])
def test_grouped_products(shapes):
    ends = torch.tensor([4, 4, 8], dtype=torch.int32)
    model, x = Net(lambda m, x: F.grouped_mm(x, m.w, offs=ends), w=shapes[1]), torch.randn(shapes[0])
    posterior = everywhere(model)
    got = Predictor(model, posterior, "adjoint")(x)
    expected = F.grouped_mm(x * x, posterior.variances["w"], offs=ends)
    assert_close((got.mean, got.var), (model(x), expected))


def test_a_hook_on_a_recurrent_weight_leaves_the_model_alone():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        layer = nn.utils.weight_norm(nn.GRU(2, 3), "weight_hh_l0")
    before = [list(x) for x in vars(layer).values() if type(x) is list]
    Predictor(layer, everywhere(layer), "adjoint", output=lambda out: out[0])(torch.randn(4, 3, 2))
    after = [x for x in vars(layer).values() if type(x) is list]
    assert [list(map(id, x)) for x in after] == [list(map(id, x)) for x in before]


def adjoint_of(case, *shape):
    predictor = Predictor(case.model.requires_grad_(False), everywhere(case.model), "adjoint")
    x = torch.randn(shape, dtype=torch.float64)
    return lambda: predictor(x)


@pytest.mark.parametrize(("name", "shape"), [("add_at", (2, 4)), ("packed gru", (4, 2))])
def test_the_adjoint_of_routed_rows_is_not_quadratic_in_the_batch(name, shape):
    def multiplications(examples):
        with FlopCounterMode(display=False) as counter:
            adjoint_of(build(name), examples, *shape)()
        return counter.get_total_flops()

    assert multiplications(50) < 15 * multiplications(5)


def test_the_adjoint_of_an_lstm_is_linear_in_the_length():
    short, long = (peak_bytes(adjoint_of(build("lstm"), 3, length, 2)) for length in (6, 60))
    assert long < 11 * short
