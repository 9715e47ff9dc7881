"""PyTorch citizenship. Derivatives are compared with an independent value, so that silent zeros show."""

import io

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import uqkernels as uq
from tests.support.ops import CASES, every_family, every_op, inputs, loss, with_gradients
from uqkernels.ops.adjoint import gradient_covariance
from uqkernels.ops.noise import gaussian_noise

pytestmark = pytest.mark.usefixtures("fixed_noise")
LOOSE = {"rtol": 2e-3, "atol": 2e-3, "check_dtype": False, "check_device": False}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def exactly(function, *arguments):
    with uq.use_backend("reference"):
        return function(*(x.detach().double() for x in arguments))


def directional(op, arguments, tangents):
    def at(step):
        return exactly(
            op, *(x.double() + step * t.double() for x, t in zip(arguments, tangents, strict=True))
        )

    return [(above - below) / 2e-5 for above, below in zip(at(1e-5), at(-1e-5), strict=True)]


def row_by_row(op, *arguments):
    """`with_gradients` of each row alone, which is what `vmap` stands for."""
    rows = [with_gradients(op, *row) for row in zip(*arguments, strict=True)]
    return tuple(map(torch.stack, zip(*rows, strict=True)))


class Wrapper(torch.nn.Module):
    def __init__(self, op):
        super().__init__()
        self.op = op

    def forward(self, mean, var):
        return tuple(self.op(mean, var))


@every_op
def test_the_kernels_run_and_not_the_fallback(kernel, launches, op):
    loss(op, *inputs(3, 8, device=kernel.device, requires_grad=True)).backward()
    assert launches == ["forward", "backward"]


@every_op
@pytest.mark.sampled(2)
def test_reference_derivatives_against_finite_differences(op):
    arguments = inputs(2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        op, arguments, check_forward_ad=True, check_batched_grad=True, fast_mode=True
    )
    assert torch.autograd.gradgradcheck(op, arguments, fast_mode=True)


@every_op
def test_double_backward(kernel, op):
    def second(x):
        x = x.detach().requires_grad_()
        # Both arguments depend on x, and the second on the first.
        (grad,) = torch.autograd.grad(loss(op, x, x.square() + 0.1), x, create_graph=True)
        return grad, *torch.autograd.grad(grad.square().sum(), x)

    x = torch.randn(3, 8, device=kernel.device)
    assert_close(second(x), exactly(second, x), **LOOSE)


@every_op
def test_batched_gradients(kernel, op):
    def jacobian(*arguments):
        return torch.autograd.functional.jacobian(lambda *a: tuple(op(*a)), arguments, vectorize=True)

    arguments = inputs(2, 4, device=kernel.device)
    assert_close(jacobian(*arguments), exactly(jacobian, *arguments), **LOOSE)


@every_op
def test_torch_func(kernel, op):
    arguments, tangents = inputs(3, 8, device=kernel.device), inputs(3, 8, device=kernel.device)
    expected = row_by_row(op, *arguments)
    assert_close(tuple(torch.func.vmap(op)(*arguments)), expected[:2], **LOOSE)
    per_row = torch.func.vmap(torch.func.grad(lambda *a: loss(op, *a), argnums=(0, 1)))
    assert_close(per_row(*arguments), expected[2:], **LOOSE)
    assert_close(
        list(torch.func.jvp(op, arguments, tangents)[1]), directional(op, arguments, tangents), **LOOSE
    )
    with forward_ad.dual_level():
        duals = op(*map(forward_ad.make_dual, arguments, tangents))
        assert_close(
            [forward_ad.unpack_dual(x).tangent for x in duals], directional(op, arguments, tangents), **LOOSE
        )


@every_family
def test_forward_over_forward(kernel, op):
    mean, var = inputs(5, device=kernel.device)
    ours = torch.func.jacfwd(torch.func.jacfwd(lambda m: loss(op, m, var)))(mean)
    expected = exactly(lambda m, v: torch.autograd.functional.hessian(lambda m: loss(op, m, v), m), mean, var)
    assert_close(ours, expected, **LOOSE)


@every_op
@pytest.mark.integration
def test_compiles_whole_and_once_for_every_size(kernel, launches, op):
    compiled = torch.compile(Wrapper(op), fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, shape in ("default", (3, 8)), ("fail_on_recompile", (5, 8)):
        arguments = inputs(*shape, device=kernel.device)
        launches.clear()
        with torch.compiler.set_stance(stance):
            results = with_gradients(compiled, *arguments)
        assert launches == ["forward", "forward", "backward"]
        assert_close(results, with_gradients(op, *arguments))


@pytest.mark.sampled(1)
@pytest.mark.integration
def test_inductor(kernel, launches):
    def model(mean, var):
        return CASES["layer_norm"](*CASES["gelu"](mean.mT * 2, var.mT))

    arguments = inputs(6, 8, device=kernel.device)
    results = with_gradients(torch.compile(model, fullgraph=True, dynamic=True), *arguments)
    assert launches == ["forward"] * 4 + ["backward"] * 2
    assert_close(results, with_gradients(model, *arguments), rtol=1e-4, atol=1e-4)


def test_compiled_code_follows_use_backend(kernel, launches):
    compiled = torch.compile(uq.relu_moments, fullgraph=True, backend="aot_eager")
    arguments = inputs(4, device=kernel.device)
    expected = compiled(*arguments)
    with uq.use_backend("reference"):
        assert_close(compiled(*arguments), expected)
    assert_close(
        torch.compile(uq.reference.relu_moments, fullgraph=True, backend="aot_eager")(*arguments), expected
    )
    assert launches == ["forward"]


@every_family
@pytest.mark.integration
def test_compiled_per_example_gradients(kernel, op):
    arguments = inputs(3, 8, device=kernel.device)
    per_row = torch.func.vmap(torch.func.grad(lambda *a: loss(op, *a), argnums=(0, 1)))
    compiled = torch.compile(per_row, fullgraph=True, backend="aot_eager")
    assert_close(compiled(*arguments), row_by_row(op, *arguments)[2:], **LOOSE)


@every_family
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.integration
def test_export(kernel, launches, op, strict):
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(
        Wrapper(op), inputs(3, 8, device=kernel.device), dynamic_shapes=(rows, rows), strict=strict
    )
    file = io.BytesIO()
    torch.export.save(program, file)
    module = torch.export.load(file).module()

    arguments, tangents = inputs(5, 8, device=kernel.device), inputs(5, 8, device=kernel.device)
    results = with_gradients(module, *arguments)
    assert launches == ["forward", "forward", "backward"]
    assert_close(results, with_gradients(op, *arguments))
    assert_close(
        list(torch.func.jvp(module, arguments, tangents)[1]), directional(op, arguments, tangents), **LOOSE
    )
    batch = inputs(2, 5, 8, device=kernel.device)
    assert_close(torch.func.vmap(module)(*batch), row_by_row(op, *batch)[:2], **LOOSE)


@every_family
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
def test_tracers_record_the_op(kernel, op):
    example, arguments = inputs(3, 8, device=kernel.device), inputs(3, 8, device=kernel.device)
    module = Wrapper(op)
    for traced in (
        make_fx(module)(*example),
        make_fx(module, pre_dispatch=True)(*example),
        torch.jit.trace(module, example),
    ):
        assert_close(traced(*arguments), module(*arguments))


@pytest.mark.integration
def test_opcheck(kernel):
    mean, var = inputs(5, 8, device=kernel.device, requires_grad=True)
    vector, scale = (torch.rand(shape, device=kernel.device, requires_grad=True) for shape in (8, ()))
    ops = torch.ops.uqkernels
    calls = [
        (ops.activation_moments, ops.activation_moments_backward, (mean, var, scale), ("silu",)),
        (ops.activation_moments, ops.activation_moments_backward, (mean.T.detach(), var.T, None), ("relu",)),
        (
            ops.norm_moments,
            ops.norm_moments_backward,
            (mean, var, vector, None, vector, None, scale),
            (1e-5, True),
        ),
    ]
    seed, options = torch.tensor(3, device=kernel.device), (2, 0.1, 0.5, -1.0, 1.0, 0.0, 1.0, False)
    calls.append((ops.reparam_kl, ops.reparam_kl_backward, (mean, var, seed), options))
    for forward, backward, tensors, options in calls:
        tensors = [x if x is None else x.detach().clone().requires_grad_(x.requires_grad) for x in tensors]
        outcomes = torch.library.opcheck(forward.default, (kernel.backend, *tensors, *options))
        grads = [torch.randn_like(x) for x in forward(kernel.backend, *tensors, *options)]
        detached, needed = (
            [x if x is None else x.detach() for x in tensors],
            [x is not None and x.is_floating_point() for x in tensors],
        )
        more = torch.library.opcheck(backward.default, (kernel.backend, *grads, *detached, *options, needed))
        assert {*outcomes.values(), *more.values()} == {"SUCCESS"}


JVPS = {
    "activation_jvp": lambda x, x_dot: uq.silu_jvp(x, x_dot, bias_dot=x_dot[:, 0]),
    "norm_jvp": lambda x, x_dot: uq.layer_norm_jvp(x, x_dot, x.shape[-1], x[0], weight_dot=x_dot[:, 0]),
    "softmax_jvp": uq.softmax_jvp,
    "attention_jvp": lambda x, x_dot: uq.attention_jvp(x, x, x, x_dot, x_dot, x_dot, is_causal=True),
}


@pytest.mark.parametrize("op", JVPS.values(), ids=JVPS)
def test_jvp_ops(kernel, launches, op):
    x, x_dot = (
        torch.randn(8, 3, device=kernel.device).T,
        torch.randn(8, 3, 2, device=kernel.device).permute(2, 1, 0),
    )
    expected = exactly(lambda *a: with_gradients(op, *a), x, x_dot)
    compiled = torch.compile(Wrapper(op), fullgraph=True, dynamic=True, backend="aot_eager")
    for version in op, compiled, torch.export.export(Wrapper(op), (x, x_dot)).module():
        launches.clear()
        assert_close(version(x, x_dot), expected[:2], **LOOSE)
        assert launches == ["jvp"]
        assert_close(with_gradients(version, x, x_dot), expected, **LOOSE)
    assert_close(torch.func.vmap(op)(x[None], x_dot[None])[1][0], expected[1], **LOOSE)
    assert op(x.to("meta"), x_dot.to("meta"))[1].shape == x_dot.shape
    assert [t.shape for t in op(x, x_dot[:0])] == [x.shape, (0, *x.shape)]


@every_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_holds_no_variance_in_a_half_type(target, op, dtype):
    mean, var = inputs(3, 8, device=target.device, dtype=dtype)
    with torch.autocast(target.device, dtype):
        out = op(mean, var)
    assert (out[0].dtype, out[1].dtype) == (dtype, torch.float32)
    assert_close(out, op(mean, var.float()))


@every_op
def test_inference_mode(kernel, launches, op):
    with torch.inference_mode():
        arguments = inputs(3, 8, device=kernel.device)
        out = op(*arguments)
    assert launches == ["forward"]
    assert_close(out, exactly(op, *arguments), **LOOSE)


@every_op
def test_meta_tensors(kernel, op):
    results = with_gradients(op, *inputs(3, 8, device="meta"))
    expected = with_gradients(op, *inputs(3, 8, device=kernel.device))
    assert [(x.shape, x.dtype, x.is_meta) for x in results] == [(x.shape, x.dtype, True) for x in expected]


@every_family
def test_checkpointing(kernel, op):
    arguments = inputs(3, 8, device=kernel.device)
    results = with_gradients(lambda *a: checkpoint(op, *a, use_reentrant=False), *arguments)
    assert_close(results, with_gradients(op, *arguments))


def test_editing_a_saved_input_is_an_error(kernel):
    mean, var = inputs(4, device=kernel.device, requires_grad=True)
    mean = mean * 1
    out = uq.gelu_moments(mean, var)
    mean.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.mean.sum().backward()


def test_ops_with_one_output_pass_through_the_dispatcher(kernel, launches):
    def both(x):
        return gaussian_noise(x, 1, 2, 0, 3), gradient_covariance(x[None, None], x[None], x)

    x = torch.rand(4, 4, device=kernel.device)
    for traced in make_fx(both)(x + 1), torch.compile(both, fullgraph=True, backend="aot_eager"):
        launches.clear()
        results = traced(x)
        assert launches == ["forward", "forward"]
        assert_close(results, exactly(both, x), **LOOSE)
