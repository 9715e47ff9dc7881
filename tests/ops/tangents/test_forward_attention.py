"""`scaled_dot_product_attention` under forward mode, against the formula in float64."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jvp, vmap
from torch.testing import assert_close

import uqkernels as uq
from tests.support.costs import peak_bytes
from tests.support.truths.jvp_gradients import by_torch, gradients
from uqkernels.ops.tangents.autograd_internals import in_forward_mode, in_function_forward

ours = uq.scaled_dot_product_attention


def exact(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    """Torch's own math kernel has NaN tangents for a query without a key, and no backward for plain duals."""
    k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if enable_gqa else x for x in (k, v))
    weights = (q @ k.mT * (scale or q.shape[-1] ** -0.5)).exp()
    if attn_mask is not None:
        weights = weights * (attn_mask if attn_mask.dtype == torch.bool else attn_mask.double().exp()).cpu()
    weights = weights.tril() if is_causal else weights
    return weights / (weights.sum(-1, keepdim=True) + 1e-100) @ v


def assert_same(transform, arguments, tolerance=2e-5, outputs=None):
    """`transform(attention, *arguments)` and its gradients. `outputs` says which results the loss reads."""
    wide = [x.double().cpu() for x in arguments]
    expected = transform(exact, *wide)
    cotangents = [
        torch.randn(x.shape) if outputs is None or n in outputs else None for n, x in enumerate(expected)
    ]
    expected = *expected, *gradients(functools.partial(transform, exact), wide, cotangents)
    got = *transform(ours, *arguments), *gradients(functools.partial(transform, ours), arguments, cotangents)
    for x, truth in zip(got, expected, strict=True):
        assert_close(
            x.double().cpu(), truth, rtol=0, atol=tolerance * max(float(truth.detach().abs().max()), 1e-2)
        )


def once(attention, *x):
    return jvp(attention, x[:3], x[3:])


def draw(device, *shapes):
    return [torch.randn(shape).to(device) for shape in shapes]


# Queries, keys, features and width; the leading dimensions of the queries and of the keys; the tangents.
SIZES = {
    "grouped": ((5, 7, 8, 9), (1, 4), (1, 2), 1),
    "shared": ((6, 4, 3, 2), (2, 1), (), 2),
    "causal": ((66, 40, 17, 5), (1, 1), (1, 1), 1),
    "boolean": ((9, 37, 8, 9), (1, 1), (1, 1), 2),
    "bias": ((3, 5, 33, 70), (1, 1), (1, 1), 1),
}


@pytest.mark.parametrize("kind", SIZES)
def test_value_tangents_and_gradients(target, kind):
    (queries, keys, features, width), batch, key_batch, samples = SIZES[kind]
    if not target.interpreted:  # The interpreter pays for each tile.
        queries, batch, samples = queries + 32 * (kind != "bias"), (2, 4), 3
    shapes = (*batch, queries, features), (*key_batch, keys, features), (*key_batch, keys, width)
    options = {"is_causal": kind == "causal", "enable_gqa": kind == "grouped"}
    if kind == "boolean":
        mask = torch.rand(queries, keys) < 0.6
        mask[2], mask[3, :33] = False, False
        options["attn_mask"] = mask.to(target.device)
    if kind == "bias":
        options |= {"attn_mask": torch.randn(1, keys).to(target.device), "scale": 0.3}
    arguments = draw(target.device, *shapes, *((samples, *shape) for shape in shapes))
    arguments[0] = arguments[0].transpose(1, 2).contiguous().transpose(1, 2)
    assert_same(lambda f, *x: by_torch(functools.partial(f, **options))(*x), arguments)


@pytest.mark.parametrize("moving", range(3))
def test_one_operand_has_a_tangent(kernel, moving):
    def transform(f, *x):
        return jvp(lambda own: f(*x[:moving], own, *x[moving + 1 : 3]), (x[moving],), (x[3],))

    assert_same(transform, draw(kernel.device, *[(6, 4)] * 4))


def by_duals(f, *x):
    with forward_ad.dual_level():
        y, y_dot = forward_ad.unpack_dual(f(*[forward_ad.make_dual(x[n], x[n + 3]) for n in range(3)]))
    return y, y_dot


FUSED = {
    "jvp": once,
    "duals": by_duals,
    "vmap of jvp": lambda f, *x: vmap(functools.partial(once, f), (0, None, 0, 0, None, 0))(
        x[0], x[1][0], *x[2:4], x[4][0], x[5]
    ),
    "jvp of vmap": lambda f, *x: once(vmap(f, 1), *x),
    "mapped mask": lambda f, *x: vmap(lambda m: once(functools.partial(f, attn_mask=m), *x))(
        torch.arange(5, device=x[0].device) < torch.tensor([2, 5], device=x[0].device).view(2, 1, 1)
    ),
}


@pytest.mark.parametrize("name", FUSED)
def test_these_transforms_run_the_kernels(kernel, launches, name):
    if kernel.interpreted and name != "jvp":
        pytest.skip("the transforms do not depend on the backend")
    assert_same(FUSED[name], draw(kernel.device, *[(2, 1, 5, 3)] * 6))
    assert launches == ["jvp", "jvp", "backward"]


@pytest.mark.parametrize("outputs", [[0], [1]], ids=["value", "tangent"])
def test_a_loss_on_one_result(kernel, outputs):
    assert_same(once, draw(kernel.device, *[(5, 3)] * 6), outputs=outputs)


def test_a_backward_pass_inside_the_dual_level_is_fused(kernel, launches):
    x = torch.randn(5, 3, device=kernel.device, requires_grad=True)
    with forward_ad.dual_level():
        forward_ad.unpack_dual(ours(forward_ad.make_dual(x, x.cos()), x, x)).tangent.sum().backward()
    assert launches == ["jvp", "backward"]


def squares(f, x):
    return lambda q: f(q, x[1] + q, x[2]).square().sum()


def double_backward(f, *x):
    q = x[0] if x[0].requires_grad else x[0].detach().requires_grad_()
    return torch.autograd.grad(once(f, q, *x[1:])[1].square().sum(), q, create_graph=True)


OTHERS = {
    "jacfwd": lambda f, *x: (jacfwd(squares(f, x))(x[0]),),
    "second order": lambda f, *x: jvp(lambda *p: once(f, *p, *x[3:])[1], x[:3], x[3:]),
    "outer tangent only": lambda f, *x: jvp(
        lambda q: jvp(lambda s: s * f(q, *x[1:3]), x[3:4], x[4:5])[1], x[:1], x[5:]
    ),
    "no tangent": lambda f, *x: jvp(lambda s: s * f(*x[:3]), x[3:4], x[4:5]),
    "jvp of grad": lambda f, *x: jvp(grad(squares(f, x)), x[:1], x[3:4]),
    "grad of jvp": lambda f, *x: (grad(lambda q: once(f, q, *x[1:])[1].square().sum())(x[0]),),
    "double backward": double_backward,
    "learned mask": lambda f, *x: once(functools.partial(f, attn_mask=x[0] @ x[1].mT), *x),
    "mask with a tangent": lambda f, *x: once(lambda q, k, v: f(q, k, v, q @ v.mT), *x),
    "mask with a dual": lambda f, *x: by_duals(lambda q, k, v: f(q, k, v, q @ v.mT), *x),
    "written to": lambda f, *x: once(lambda *p: f(*p).mul_(2), *x),
}


@pytest.mark.parametrize("name", OTHERS)
def test_other_derivatives(name):
    assert_same(OTHERS[name], draw("cpu", *[(1, 2, 5, 3)] * 6))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types(kernel, dtype):
    arguments = [x.to(dtype) for x in draw(kernel.device, *[(20, 16)] * 6)]
    assert_same(once, arguments, 4 * torch.finfo(dtype).eps)
    with torch.autocast(kernel.device, dtype):
        assert_close(once(ours, *(x.float() for x in arguments)), once(ours, *arguments))


def test_a_key_with_all_the_weight_leaves_no_rounding_of_its_score(kernel):
    """The scores' tangents are near 4,000, and the result's is that of one value."""
    q, k, v, v_dot = torch.ones(1, 16), torch.zeros(70, 16), torch.randn(70, 16), torch.randn(70, 16)
    k[40] = 20
    arguments = [x.to(kernel.device, torch.bfloat16) for x in (q, k, v, 50 * q, k, v_dot)]
    assert_close(once(ours, *arguments)[1], arguments[5][40:41])


@pytest.mark.parametrize("shapes", [((0, 3, 4), (0, 5, 4)), ((0, 4), (5, 4)), ((3, 4), (0, 4))], ids=str)
def test_empty_operands(kernel, shapes):
    arguments = draw(kernel.device, *[shapes[0], shapes[1], shapes[1]] * 2)
    assert_close(once(ours, *arguments), (torch.zeros_like(arguments[0]),) * 2)
    found = gradients(functools.partial(once, ours), arguments, [torch.ones(shapes[0])] * 2)
    assert_close(found, [torch.zeros_like(x) for x in arguments])


def test_a_nan_query_stays_in_its_row(kernel):
    arguments = draw(kernel.device, *[(6, 4)] * 6)
    arguments[0][2, 1] = torch.nan
    by_q = gradients(functools.partial(once, ours), arguments, [torch.ones(6, 4)] * 2)[0]
    for x in (*once(ours, *arguments), by_q):
        assert x.isnan().any(1).nonzero().tolist() == [[2]]


def test_threads_share_a_single_head(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    assert_same(
        lambda f, *x: once(functools.partial(f, is_causal=True), *x), draw("cpu", *[(2, 1, 100, 4)] * 6)
    )


def test_dropout_has_one_mask_for_the_value_and_the_tangent():
    q, k, v = draw("cpu", *[(2, 9, 4)] * 3)
    y, y_dot = jvp(lambda v: ours(q, k, v, dropout_p=0.5), (v,), (3 * v,))
    assert_close(y_dot, 3 * y)
    assert (y - ours(q, k, v)).abs().mean() > 0.1


def test_outside_forward_mode_it_is_torch_s_own(kernel, launches):
    q, k, v = draw(kernel.device, *[(2, 2, 9, 8)] * 3)
    results = []
    for f in ours, F.scaled_dot_product_attention:
        torch.manual_seed(0)
        results.append((f(q, k, v, dropout_p=0.3), grad(squares(f, (q, k, v)))(q)))
    assert_close(*results, rtol=0, atol=0)
    assert launches == []


@pytest.mark.parametrize("transform", [once, by_duals])
def test_it_compiles_whole(kernel, launches, transform):
    if kernel.interpreted:
        pytest.skip("the graph does not depend on the backend")
    torch.compiler.reset()
    arguments, cotangents = draw(kernel.device, *[(1, 2, 5, 3)] * 6), draw(kernel.device, *[(1, 2, 5, 3)] * 2)
    compiled = torch.compile(lambda *x: transform(ours, *x), fullgraph=True, backend="aot_eager")
    found = gradients(compiled, arguments, cotangents)
    assert launches == ["jvp", "backward"]
    assert_close(found, gradients(functools.partial(once, ours), arguments, cotangents))


def test_memory_is_linear_in_the_length():
    def step(length):
        arguments = draw("cpu", *[(1, 2, length, 8)] * 6)
        return peak_bytes(lambda: gradients(functools.partial(once, ours), arguments, arguments[:2]))

    assert step(1024) < 9 * step(128)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"dropout_p": -1}, "dropout_p"),
        ({"attn_mask": torch.ones(2, 7)}, "attn_mask"),
        ({"key": torch.ones(5, 2)}, "key"),
    ],
)
def test_bad_arguments_are_named(options, name):
    x = torch.ones(5, 3)
    with pytest.raises(ValueError, match=f"^{name} "):
        jvp(lambda q: ours(**{"query": q, "key": x, "value": x} | options), (x,), (x,))


def test_what_is_read_of_torch_s_forward_mode():
    seen = []

    def look(x):
        seen.append((in_forward_mode(), in_function_forward()))
        return x * 1

    class Look(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: look(x))

    x = torch.ones(1)
    torch.no_grad()(vmap(look))(x), jvp(vmap(look), (x,), (x,)), Look.apply(x)
    assert seen == [(False, False), (True, False), (False, True)]
