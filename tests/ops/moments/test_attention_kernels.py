"""The blocked, the C++ and the Triton attention, against the definition in float64."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import uqkernels as uq
from tests.conftest import GPU, KERNELS, TRITON, Target, _fixture
from tests.support.costs import peak_bytes
from tests.support.models.zoo import Net
from tests.support.ops import LAYOUTS, loss, with_gradients
from uqkernels.backends import blocked_attention, cpu
from uqkernels.moments import Moments

# More than one tile of each, as they are set here. A GPU keeps its own tiles.
L, S = (135, 140) if GPU else (35, 40)

# Each instruction set's kernel, and with none named, the CPU's blocks.
route = _fixture([Target("cpu"), *KERNELS])


@pytest.fixture(autouse=True)
def _small_blocks(request, monkeypatch):
    if "route" not in request.fixturenames or not request.getfixturevalue("route").instruction_set:
        monkeypatch.setattr(cpu.attention, "ATTENTION_ROOM", 0)
        monkeypatch.setattr(cpu, "attention_backward", blocked_attention.attention_backward)
    for name, size in {"CPU_QUERIES": 32, "GPU_QUERIES": 32, "SCORES_PER_THREAD": 2**12}.items():
        monkeypatch.setattr(blocked_attention, name, size)
    if TRITON and TRITON[0].interpreted:
        from uqkernels.backends.triton.moments import attention

        tiling = attention._tiling
        monkeypatch.setattr(attention, "_tiling", lambda *x: tiling(*x) | {"QUERIES": 32})


def draw(device, batch=(1, 2), queries=L, keys=S, features=8, width=5, heads=None, noise=0.1):
    """q, q_var, k, k_var, v and v_var. `heads` are those of the keys and of the values."""
    batches = [batch] * 3 if heads is None else [batch, *((*batch[:-1], count) for count in heads)]
    sizes = (queries, features), (keys, features), (keys, width)
    shapes = [(*first, *last) for first, last in zip(batches, sizes, strict=True)]
    return [x.to(device) for shape in shapes for x in (torch.randn(shape), noise * (torch.rand(shape) + 0.1))]


def ours(*tensors, **options):
    return tuple(uq.attention_moments(*map(Moments, tensors[:6:2], tensors[1:6:2]), *tensors[6:], **options))


def definition(*tensors, is_causal=False, scale=None, enable_gqa=False):
    """With its L x S x D tensor of deviations."""
    mask = tensors[6] if len(tensors) > 6 else None
    given = [0 * tensors[i - 1] if x is None else x for i, x in enumerate(tensors[:6])]
    if enable_gqa:
        given = [x.repeat_interleave(given[0].shape[-3] // x.shape[-3], -3) for x in given]
    q, q_var, k, k_var, v, v_var = (x.double() for x in given)
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    scores = scale * q @ k.mT
    if is_causal:
        mask = torch.ones_like(scores, dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    sees = scores.isfinite().any(-1, keepdim=True)
    a = scores.where(sees, 0).softmax(-1) * sees
    s = scale**2 * (q_var @ (k**2 + k_var).mT + q**2 @ k_var.mT)
    deviation = torch.einsum("...ik,...jkd->...ijd", a, v[..., :, None, :] - v[..., None, :, :])
    return a @ v, a**2 @ v_var + ((a**2 * s)[..., None] * deviation**2).sum(-2)


def assert_right(tensors, var_rtol=1e-4, mean_tol=1e-5, **options):
    (mean, var), expected = results = ours(*tensors, **options), definition(*tensors, **options)
    assert_close(mean.double(), expected[0], rtol=mean_tol, atol=mean_tol)
    assert_close(var.double(), expected[1], rtol=var_rtol, atol=0)
    return results


def assert_right_with_gradients(tensors, slots=range(6), **options):
    """`slots` are the operands that need gradients. The seventh is the mask."""
    tensors = [x if x is None else x.detach().requires_grad_(i in slots) for i, x in enumerate(tensors)]
    wanted = [x for x in tensors if x is not None and x.requires_grad]
    losses = [(mean.sin() + (9 * var).cos()).sum() for mean, var in assert_right(tensors, **options)]
    for got, expected in zip(*(torch.autograd.grad(total, wanted) for total in losses), strict=True):
        assert_close(got, expected, rtol=1e-3, atol=1e-4 * expected.abs().max().item() + 1e-7)


def without(tensors, *slots):
    return [None if i in slots else x for i, x in enumerate(tensors)]


def with_blind_rows():
    mask = torch.rand(2, 1, L, S) > 0.4
    mask[0, 0, 1] = mask[0, 0, 3, :33] = mask[1] = False
    return mask


MASKS = {
    "bool with blind rows": with_blind_rows,
    "additive with blind rows": lambda: torch.randn(2, 2, L, S).where(with_blind_rows(), -torch.inf),
    "left padding": lambda: (torch.arange(S) < torch.tensor([33, 0]).view(2, 1, 1, 1)) * torch.finfo().min,
    "by key": lambda: torch.arange(S) % 3 == 0,
    "by query": lambda: (torch.arange(L) % 3 > 0).view(L, 1),
    "by head, transposed": lambda: torch.randn(2, S, L, dtype=torch.float64).mT,
}
both_loops = pytest.mark.parametrize("certain", [(), (1, 3)], ids=["scores", "values"])


@pytest.mark.parametrize("certain", [(), (1,), (3,), (5,), (1, 3), (1, 5), (3, 5), (1, 3, 5)], ids=str)
def test_any_operand_may_be_certain(route, certain):
    tensors = without(draw(route.device, batch=(1,)), *certain)
    assert_right_with_gradients(tensors, scale=-0.4)


@both_loops
@pytest.mark.parametrize("mask", MASKS)
def test_masks(route, certain, mask):
    mask = MASKS[mask]().to(route.device)
    batch = (2, 2) if not route.interpreted else mask.shape[:-2]
    tensors = [*without(draw(route.device, batch), *certain), mask]
    assert_right_with_gradients(tensors, range(6 + mask.is_floating_point()))
    if route.instruction_set and mask.is_floating_point():  # The kernel takes only a mask without a gradient.
        assert_right_with_gradients(tensors)


@pytest.mark.parametrize("slot", range(6))
def test_any_one_gradient_alone(route, slot):
    assert_right_with_gradients(draw(route.device, (1,), 5, 6), [slot])


@both_loops
@pytest.mark.parametrize(("queries", "keys"), [(L, S), (S, 20), (1, S), (1, 1)])
def test_causality(route, certain, queries, keys):
    tensors = without(draw(route.device, (1,), queries, keys), *certain)
    assert_right_with_gradients(tensors, is_causal=True)


@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": (1, 6), "heads": (2, 3), "features": 30},
        {"batch": (2, 2, 2), "heads": (1, 2)},
        {"features": 1, "width": 1},
        {"batch": (1,), "features": 70, "width": 130},
    ],
    ids=str,
)
def test_heads_of_any_number_and_size(route, sizes):
    tensors = draw(route.device, queries=5, keys=9, **sizes)
    assert_right_with_gradients(tensors, enable_gqa=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(route, layout):
    tensors = [*draw(route.device, (2, 2), 5, 6), torch.randn(2, 2, 5, 6, device=route.device)]
    for slots in range(6), range(7):
        assert_right_with_gradients(list(map(LAYOUTS[layout], tensors)), slots)


@pytest.mark.parametrize(("offset", "sharpness"), [(1e4, 1), (0, 14), (1e4, 14)])
@pytest.mark.parametrize("hidden", [slice(33), slice(20, None)], ids=["left", "right"])
def test_the_score_term_does_not_cancel(route, offset, sharpness, hidden):
    """Not with values that share an offset, which the padding lacks, nor when one key has all the weight."""
    tensors = without(draw(route.device, (1,), S, S), 5)
    tensors[4] += offset
    tensors[4][:, hidden] = 0
    bias = sharpness * torch.eye(S, device=route.device)
    bias[hidden] = bias[:, hidden] = -torch.inf
    assert_right([*tensors, bias], var_rtol=2e-3)
    row = [35] if hidden.start is None else [3]  # One query alone takes another route.
    assert_right([*(x[:, row] for x in tensors[:2]), *tensors[2:], bias[row]], var_rtol=2e-3)


@pytest.mark.parametrize(("offset", "sharpness"), [(1e4, 1), (0, 14), (1e4, 25)])
def test_the_gradients_of_the_score_term_do_not_cancel(route, offset, sharpness):
    tensors = without(draw(route.device, (1,), S, S), 5)
    tensors[4] += offset
    wanted = [x.requires_grad_() for x in tensors[:5]]
    bias = sharpness * torch.eye(S, device=route.device)
    got, expected = (
        torch.autograd.grad(f(*tensors, bias)[1].log().sum(), wanted) for f in (ours, definition)
    )
    for own, true in zip(got, expected, strict=True):
        assert_close(own, true, rtol=1e-4, atol=1e-4 * true.abs().max().item())


def test_agrees_with_monte_carlo(route):
    (q, _, k, k_var, v, v_var), n = draw(route.device, (), 4, 6, 3, noise=1e-4), 30_000
    keys, values = (
        x + var.sqrt() * torch.randn_like(x.expand(n, -1, -1)) for x, var in ((k, k_var), (v, v_var))
    )
    y = F.scaled_dot_product_attention(q.expand(n, -1, -1), keys, values)
    assert_close(ours(q, None, k, k_var, v, v_var)[1], y.var(0), rtol=5 * (2 / n) ** 0.5, atol=0)


@both_loops
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_half_means_keep_tiny_variances(route, certain, half):
    tensors = without(draw(route.device, (1,), noise=1e-10), *certain)
    tensors[::2] = (x.to(half) for x in tensors[::2])
    assert [x.dtype for x in ours(*tensors)] == [half, torch.float32]
    assert_right(tensors, mean_tol=2 * torch.finfo(half).eps)


@pytest.mark.parametrize(
    ("slot", "bad", "entered"),
    [
        (0, torch.nan, (0, 1)),
        (1, -1e-9, (0, 1)),
        (2, torch.nan, (0,)),
        (3, -1e-9, (0,)),
        (5, -1e-9, (0, ..., 2)),
    ],
)
def test_nan_reaches_the_variances_that_it_enters_and_no_others(route, slot, bad, entered):
    tensors = draw(route.device, (2,), 5, 6)
    tensors[slot][0, 1, 2] = bad
    mean, var = ours(*tensors)
    expected = torch.zeros_like(var, dtype=torch.bool)
    expected[entered] = True
    assert torch.equal(var.isnan(), expected)
    assert torch.equal(mean.isnan(), expected & (slot % 2 == 0))


@pytest.mark.parametrize("threads", [1, 3])
def test_one_pass_takes_the_heads_that_fit_the_cache(route, threads, monkeypatch):
    """Three threads split the queries of two heads."""
    if not route.instruction_set:
        pytest.skip("for the C++ kernel")
    blocked, original = [], blocked_attention.attention_forward
    monkeypatch.setattr(blocked_attention, "attention_forward", lambda *x: blocked.append(original(*x)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_right(draw("cpu", features=40, width=70), is_causal=True)
    assert not blocked
    ours(*draw("cpu", (1,), 4, 1024, 64, 64))
    assert blocked


@both_loops
@pytest.mark.parametrize("batch", [(1, 1), (2, 2)])
def test_threads_share_the_backward_pass_of_a_head(route, certain, batch, monkeypatch):
    if not route.instruction_set:
        pytest.skip("for the C++ kernel")
    monkeypatch.delattr(blocked_attention, "attention_backward")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 9)
    tensors = without(draw("cpu", batch, 70, 75, heads=(1, 1)), *certain)
    assert_right_with_gradients(tensors, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize(
    "sizes", [{"batch": (0, 2)}, {"batch": (2, 0)}, {"queries": 0}, {"keys": 0}, {"width": 0}]
)
def test_empty_tensors(kernel, sizes):
    tensors = [x.requires_grad_() for x in draw(kernel.device, **sizes)]
    mean, var = ours(*tensors)
    assert_close((mean, var), (mean.new_zeros(*tensors[0].shape[:-1], tensors[4].shape[-1]),) * 2)
    assert_close(torch.autograd.grad(mean.sum() + var.sum(), tensors), list(map(torch.zeros_like, tensors)))


@pytest.mark.parametrize("backward", [False, True])
def test_memory_is_linear_in_the_length(backward):
    def peak(length):
        tensors = [x.requires_grad_(backward) for x in draw("cpu", (1, 1), length, length)]

        def work():
            mean, var = ours(*tensors, is_causal=True)
            return backward and torch.autograd.grad(mean.sum() + var.sum(), tensors)

        return peak_bytes(work)

    short, long = peak(256), peak(1024)
    assert long < 4.1 * short
    assert long < 1024**2 * 4 / 2  # Half of one matrix of scores.


def test_causality_skips_the_hidden_keys():
    def flops(**options):
        with torch.profiler.profile(record_shapes=True) as profile:
            ours(*draw("cpu", (1, 1), 256, 256), **options)
        products = [x.input_shapes for x in profile.events() if x.name in ("aten::bmm", "aten::baddbmm_")]
        pairs = [[shape for shape in shapes if shape][-2:] for shapes in products]
        return sum(torch.Size(a).numel() * b[-1] for a, b in pairs if a[1] > 1)

    assert 0 < flops() <= 256**2 * (3 * 8 + 4 * 5)
    assert flops(is_causal=True) <= flops() * (1 + 32 / 256) / 2


def causal(*tensors):
    return ours(*tensors, is_causal=True)


class Causal(torch.nn.Module):
    def forward(self, *tensors):
        return causal(*tensors)


@pytest.mark.integration
def test_the_kernels_run_in_eager_compiled_and_exported_code(kernel, launches):
    def tensors(length):
        return draw(kernel.device, (2,), length, length + 1)

    torch.compiler.reset()
    compiled = torch.compile(causal, fullgraph=True, dynamic=True, backend="aot_eager")
    with_gradients(compiled, *tensors(9))
    queries, keys = ({1: torch.export.Dim(name)} for name in ("queries", "keys"))
    exported = torch.export.export(Causal(), (*tensors(9),), dynamic_shapes=[(queries,) * 2 + (keys,) * 4])
    arguments = tensors(3)
    expected = with_gradients(lambda *x: definition(*x, is_causal=True), *arguments)
    for version in causal, compiled, exported.module():
        launches.clear()
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close(
                with_gradients(version, *arguments), expected, rtol=1e-4, atol=1e-5, check_dtype=False
            )
        assert launches == ["forward", "forward", "backward"]


@pytest.mark.integration
def test_opcheck(kernel):
    tensors = [
        *draw(kernel.device, (1, 2), 3, 4, heads=(1, 1)),
        torch.randn(1, 1, 1, 4, device=kernel.device),
    ]
    options, ops = (False, None, torch.float32, torch.float32), torch.ops.uqkernels
    grads = ops.attention_moments(kernel.backend, *tensors, *options)
    outcomes = torch.library.opcheck(
        ops.attention_moments_backward.default, (kernel.backend, *grads, *tensors, *options, [True] * 7)
    )
    tensors = [x.requires_grad_() for x in tensors]
    more = torch.library.opcheck(ops.attention_moments.default, (kernel.backend, *tensors, *options))
    assert {*outcomes.values(), *more.values()} == {"SUCCESS"}


def test_second_derivatives_and_vmap(kernel):
    def second(function):
        tensors = [x.clone().requires_grad_() for x in arguments]
        first = torch.autograd.grad(loss(function, *tensors), tensors, create_graph=True)
        return torch.autograd.grad(sum(x.square().sum() for x in first), tensors)

    arguments = draw(kernel.device, (2,), 3, 4)
    assert_close(second(ours), second(definition), rtol=1e-3, atol=1e-4)
    assert_close(torch.vmap(ours)(*arguments), definition(*arguments), check_dtype=False)


def test_the_moments_engine_runs_the_kernel(kernel, launches):
    model = Net(lambda m, x: F.scaled_dot_product_attention(*x, is_causal=True))
    tensors = draw(kernel.device, (1, 1), 3, 4)
    got = uq.Predictor(model, method="moments")(list(map(Moments, tensors[::2], tensors[1::2])))
    assert launches == ["forward"]
    assert_close((got.mean, got.var), definition(*tensors, is_causal=True), check_dtype=False)
