import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from uqkernels.moments import Moments
from uqkernels.ops.moments.attention import attention_moments


def operands(dtype=torch.float64, batch=(2, 4), queries=5, keys=6, noise=0.1):
    torch.manual_seed(0)
    shapes = ((*batch, queries, 3), (*batch, keys, 3), (*batch, keys, 7))
    return [Moments(torch.randn(s).to(dtype), (noise * (torch.rand(s) + 0.1)).to(dtype)) for s in shapes]


def flat(*tensors, **options):
    return tuple(attention_moments(*map(Moments, tensors[::2], tensors[1::2]), **options))


def leaves(moments):
    return tuple(x for pair in moments for x in pair)


def dense_variance(q, k, v, bias=0.0):
    """The definition, in float64, with its T x T x D tensors."""
    q, k, v = (Moments(x.mean.double(), x.var.double()) for x in (q, k, v))
    scale = q.mean.shape[-1] ** -0.5
    a = (scale * q.mean @ k.mean.mT + bias).softmax(-1)
    score_var = scale**2 * (q.var @ k.var.mT + q.var @ k.mean.mT**2 + q.mean**2 @ k.var.mT)
    gaps = v.mean[..., :, None, :] - v.mean[..., None, :, :]
    deviation = torch.einsum("...ik,...jkd->...ijd", a, gaps)
    return a**2 @ v.var + ((a**2 * score_var)[..., None] * deviation**2).sum(-2)


def blind_mask():
    mask = torch.rand(2, 1, 5, 6, generator=torch.Generator().manual_seed(1)) > 0.4
    mask[0, 0, 1] = mask[1] = False
    return mask


def additive(mask):
    return torch.zeros(mask.shape, dtype=torch.float64).masked_fill(~mask, -torch.inf)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": 0.1},
        {"is_causal": True},
        {"attn_mask": blind_mask()},
        {"attn_mask": additive(blind_mask()) + torch.linspace(0, 1, 6)},
        {"attn_mask": torch.arange(6) < 4},
        {"enable_gqa": True},
    ],
)
def test_mean_is_torch_attention_and_value_variance_is_exact(options):
    q, k, v = operands()
    if "enable_gqa" in options:
        k, v = (Moments(x.mean[:, :2], x.var[:, :2]) for x in (k, v))
    with sdpa_kernel(SDPBackend.MATH):
        mean = F.scaled_dot_product_attention(q.mean, k.mean, v.mean, **options)
        weights = F.scaled_dot_product_attention(
            q.mean, k.mean, torch.eye(6).to(mean).expand(2, 4, 6, 6), **options
        )
    var = weights**2 @ v.var.repeat_interleave(4 // v.var.shape[1], 1)
    assert_close(attention_moments(q, k, v, **options).mean, mean)
    assert_close(tuple(attention_moments(q.mean, k.mean, v, **options)), (mean, var))
    assert_close(tuple(attention_moments(q, k, v, score_variance=False, **options)), (mean, var))


def test_variance_is_the_definition_and_zero_for_blind_queries():
    q, k, v = operands()
    assert_close(attention_moments(q, k, v).var, dense_variance(q, k, v))
    expected = dense_variance(q, k, v, additive(blind_mask())).nan_to_num(0)
    assert_close(attention_moments(q, k, v, blind_mask()).var, expected)


def test_uncertain_keys_and_values_agree_with_monte_carlo():
    (q, k, v), n = operands(batch=(), noise=1e-4), 50_000
    v = Moments(v.mean, v.var / 10)
    keys, values = (x.mean + x.var.sqrt() * torch.randn(n, *x.mean.shape) for x in (k, v))
    y = F.scaled_dot_product_attention(q.mean.expand(n, -1, -1), keys, values)
    assert_close(attention_moments(q.mean, k, v).var, y.var(0), rtol=5 * (2 / n) ** 0.5, atol=0)


@pytest.mark.parametrize(("offset", "sharpness"), [(1e4, 1), (0, 12), (1e4, 12)])
def test_score_term_does_not_cancel_in_float32(offset, sharpness):
    q, k, v = operands(torch.float32, queries=16, keys=16)
    values = v.mean + offset
    values[..., 12:, :] = 0
    v = Moments(values, torch.zeros_like(values))
    bias = sharpness * torch.eye(16)
    bias[12:] = bias[:, 12:] = -torch.inf
    var = attention_moments(q, k, v, bias).var
    assert (var >= 0).all()
    expected = dense_variance(q, k, v, bias.double()).nan_to_num(0)
    assert_close(var.double(), expected, rtol=2e-3, atol=0)


def test_certain_terms_cost_nothing():
    q, k, v = operands()
    scores, average = (2 * 8 * 5 * 6 * width for width in (3, 7))
    for inputs, flops in (
        ((q.mean, k.mean, v.mean), scores + average),
        ((q.mean, k.mean, v), scores + 2 * average),
        ((q, k.mean, v.mean), 2 * scores + 3 * average),
        ((q.mean, k, v.mean), 2 * scores + 3 * average),
        ((q, k, v), 3 * scores + 4 * average),
    ):
        with FlopCounterMode(display=False) as counter:
            attention_moments(*inputs)
        assert 0 < counter.get_total_flops() <= flops


@pytest.mark.parametrize("slot", range(3))
def test_broadcasting_and_strides(slot):
    inputs = [Moments(x.mean[0, 0].T.contiguous().T, x.var[0, 0, 0, 0]) for x in operands()]
    inputs[slot] = operands()[slot]
    dense = [Moments(*(y.expand(2, 4, *x.mean.shape[-2:]).contiguous() for y in x)) for x in inputs]
    assert_close(attention_moments(*inputs, blind_mask()), attention_moments(*dense, blind_mask()))


@pytest.mark.parametrize("sizes", [{"batch": (0,)}, {"queries": 0}, {"keys": 0}])
@pytest.mark.parametrize("is_causal", [False, True])
def test_empty_inputs(sizes, is_causal):
    q, k, v = operands(**sizes)
    zeros = q.mean.new_zeros(*q.mean.shape[:-1], 7)
    assert_close(tuple(attention_moments(q, k, v, is_causal=is_causal)), (zeros, zeros))


@pytest.mark.parametrize("slot", range(3))
def test_negative_variance_gives_nan_in_its_own_head(slot):
    inputs = operands()
    inputs[slot].var[0, 0, 1, 1] = -1e-9
    is_nan = attention_moments(*inputs).var.isnan().flatten(0, 1)
    assert is_nan[0, 1, 1]
    assert not is_nan[1:].any()


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_tiny_variances_survive_half_precision(half, autocast):
    narrow = [Moments(x.mean.to(half), x.var) for x in operands(torch.float32, noise=1e-10)]
    wide = [Moments(x.mean.float(), x.var) for x in narrow]
    with torch.autocast("cpu", half, enabled=autocast):
        mean, var = attention_moments(*(wide if autocast else narrow))
    assert mean.dtype == half
    assert_close(var, dense_variance(*wide).float(), rtol=1e-4, atol=0)


def test_derivatives_with_a_blind_query():
    inputs = [x.requires_grad_() for x in leaves(operands(batch=()))]

    def call(*tensors):
        return flat(*tensors, attn_mask=blind_mask()[0, 0])

    assert torch.autograd.gradcheck(call, inputs, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


@pytest.mark.filterwarnings("error")
def test_vmap_and_grad():
    inputs = leaves(operands())

    def loss(*tensors):
        return flat(*tensors, is_causal=True)[1].sum()

    assert_close(torch.vmap(flat)(*inputs), flat(*inputs))
    assert_close(torch.vmap(torch.func.grad(loss))(*inputs), torch.func.grad(loss)(*inputs))


@pytest.mark.integration
def test_compiles_once_for_all_lengths():
    compiled = torch.compile(flat, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes, stance in (({}, "default"), ({"queries": 9, "keys": 11}, "fail_on_recompile")):
        inputs = leaves(operands(**sizes))
        with torch.compiler.set_stance(stance):
            assert_close(compiled(*inputs, is_causal=True), flat(*inputs, is_causal=True))


def test_export_inference_mode_and_meta():
    class Layer(torch.nn.Module):
        def forward(self, mask, *tensors):
            return flat(*tensors, attn_mask=mask)

    inputs = (blind_mask(), *leaves(operands()))
    expected = Layer()(*inputs)
    assert_close(torch.export.export(Layer(), inputs).module()(*inputs), expected)
    with torch.inference_mode():
        assert_close(Layer()(*inputs), expected)
    assert [x.shape for x in Layer()(*(x.to("meta") for x in inputs))] == [(2, 4, 5, 7)] * 2


@pytest.mark.parametrize(
    ("name", "bad", "options", "error"),
    [
        ("query", torch.ones(3), {}, ValueError),
        ("query", [1.0], {}, TypeError),
        ("query", Moments(torch.ones(5, 3), torch.ones(2)), {}, ValueError),
        ("key", torch.ones(6, 4), {}, ValueError),
        ("key", torch.ones(3, 6, 3), {}, ValueError),
        ("key", torch.ones(3, 6, 3), {"enable_gqa": True}, ValueError),
        ("key", torch.ones(6, 3).double(), {}, TypeError),
        ("value", torch.ones(5, 7), {}, ValueError),
        ("value", torch.ones(6, 7, device="meta"), {}, ValueError),
        ("value", Moments(torch.ones(6, 7), torch.ones(6, 7).long()), {}, TypeError),
        ("attn_mask", torch.ones(6, 5), {}, ValueError),
        ("attn_mask", torch.ones(5, 6).long(), {}, TypeError),
        ("attn_mask", torch.ones(5, 6, device="meta"), {}, ValueError),
        ("attn_mask", torch.ones(5, 6), {"is_causal": True}, ValueError),
        ("scale", "1", {}, TypeError),
    ],
)
def test_bad_arguments_are_named(name, bad, options, error):
    good = dict(zip(("query", "key", "value"), operands(torch.float32), strict=True))
    with pytest.raises(error, match=name):
        attention_moments(**good | {name: bad} | options)
