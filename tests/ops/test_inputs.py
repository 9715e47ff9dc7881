"""Tensors as users bring them, and the faults that other kernel libraries shipped, on every op."""

import multiprocessing
import threading

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.support.ops import (
    CASES,
    LAYOUTS,
    every_family,
    every_op,
    every_row_by_row_op,
    inputs,
    with_gradients,
)

pytestmark = pytest.mark.usefixtures("fixed_noise")


@every_op
def test_any_strides(kernel, op):
    mean, var = inputs(2, 3, 5, 18, device=kernel.device)
    expected = with_gradients(op, mean, var)
    for layout in LAYOUTS.values():
        for pair in (layout(mean), var), (mean, layout(var)), (layout(mean), layout(var)):
            assert_close(with_gradients(op, *pair), expected)


def test_activations_keep_channels_last(kernel):
    mean, var = map(LAYOUTS["channels_last"], inputs(2, 3, 5, 4, device=kernel.device))
    assert [x.stride() for x in uq.relu_moments(mean, var)] == [mean.stride()] * 2


@every_op
def test_broadcasting(kernel, op):
    mean, var = inputs(4, 3, 10, device=kernel.device)
    for m, v in (mean, var[0, 0, 0]), (mean[:, :1], var[0]), (mean[0, 0], var):
        expected = with_gradients(lambda m, v: op(*(x.clone() for x in torch.broadcast_tensors(m, v))), m, v)
        assert_close(with_gradients(op, m, v), expected)


@every_row_by_row_op
def test_leading_dimensions_are_a_batch(kernel, op):
    mean, var = inputs(2, 1, 3, 2, 9, device=kernel.device)
    one_row = with_gradients(op, mean[1, 0, 2, 1], var[1, 0, 2, 1])
    assert_close([x[1, 0, 2, 1] for x in with_gradients(op, mean, var)], one_row)


def test_a_tensor_with_no_dimensions(target):
    out = uq.relu_moments(torch.tensor(0.0, device=target.device), torch.tensor(1.0, device=target.device))
    assert out.mean.shape == ()
    assert out.mean.item() == pytest.approx((2 * torch.pi) ** -0.5)


@every_op
@pytest.mark.parametrize("shape", [(0, 5), (3, 0), (2, 0, 4)])
def test_empty_tensors(target, op, shape):
    results = with_gradients(op, *inputs(*shape, device=target.device))
    assert [results[i].shape for i in (0, 2, 3)] == [shape] * 3


def test_no_rows_give_zero_parameter_gradients(target):
    weight, scale = (torch.ones(shape, device=target.device, requires_grad=True) for shape in (4, ()))
    out = uq.layer_norm_moments(*inputs(0, 4, device=target.device), 4, weight, var_scale=scale)
    (out.mean.sum() + out.var.sum()).backward()
    assert weight.grad.tolist() == [0] * 4
    assert scale.grad.item() == 0


@every_op
def test_backward_takes_any_gradient_and_changes_nothing(kernel, op):
    arguments = inputs(6, 20, device=kernel.device, requires_grad=True)
    out = op(*arguments)
    strided = (
        torch.randn(20, 6, device=kernel.device).T,
        torch.tensor(0.5, device=kernel.device).expand(out[1].shape),
    )
    plain = [g.contiguous() for g in strided]
    watched = [*arguments, *out, *plain]
    before = [x.detach().clone() for x in watched]
    results = [torch.autograd.grad(out, arguments, grads, retain_graph=True) for grads in (strided, plain)]
    assert_close(*results, rtol=0, atol=0)
    assert_close(watched, before, rtol=0, atol=0)


@every_op
def test_backends_agree(kernel, op):
    arguments = inputs(37, 300)
    ours = with_gradients(op, *(x.to(kernel.device) for x in arguments))
    with uq.use_backend("reference"):
        exact = with_gradients(op, *(x.double() for x in arguments))
    for got, expected in zip(ours, exact, strict=True):
        assert_close(got.double().cpu(), expected, rtol=1e-3, atol=1e-3 * expected.abs().max().item())


@every_op
def test_the_thread_count_changes_no_bit(op):
    arguments, threads, results = inputs(300, 301), torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append(op(*arguments))
    finally:
        torch.set_num_threads(threads)
    assert_close(*results, rtol=0, atol=0)


@every_op
def test_only_the_inputs_are_kept_and_only_the_outputs_allocated(op):
    arguments = inputs(1024, 256, requires_grad=True)
    size, saved = arguments[0].nbytes, []

    def large_allocations(call):
        with torch.profiler.profile(profile_memory=True) as profile:
            result = call()
        return result, sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) / size

    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out, allocated = large_allocations(lambda: op(*arguments))
    outputs = sum(x.nbytes for x in out) / size
    assert outputs <= allocated < outputs + 0.1
    assert {x.data_ptr() for x in saved if x.nbytes > size / 100} == {x.data_ptr() for x in arguments}
    grads = [torch.ones_like(x) for x in out]
    assert 2 <= large_allocations(lambda: torch.autograd.grad(out, arguments, grads))[1] < 2.1


def _in_child(arguments, expected):
    torch.set_num_threads(1)  # As a DataLoader worker does.
    assert_close(CASES["gelu"](*arguments), expected)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_no_hang_after_fork():
    arguments, threads = inputs(200, 500), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        child = multiprocessing.get_context("fork").Process(
            target=_in_child, args=(arguments, CASES["gelu"](*arguments)), daemon=True
        )
    finally:
        torch.set_num_threads(threads)
    child.start()
    child.join(60)
    assert child.exitcode == 0


@every_family
def test_python_threads_share_the_kernels(op):
    arguments, results = inputs(100, 500), []
    workers = [threading.Thread(target=lambda: results.append(op(*arguments))) for _ in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    assert_close(results, [op(*arguments)] * 4, rtol=0, atol=0)


def test_the_callers_denormals_survive_a_call():
    uq.relu_moments(*inputs(8))
    assert (torch.tensor(1e-30) * 1e-10).item() > 0


@every_op
@pytest.mark.parametrize(
    ("var", "error"),
    [
        (torch.ones(3, 5), ValueError),
        (torch.ones(3, 4, device="meta"), ValueError),
        (torch.ones(3, 4, dtype=torch.float64), TypeError),
        (torch.ones(3, 4, dtype=torch.float16), TypeError),
        (torch.ones(3, 4, dtype=torch.int64), TypeError),
        (torch.ones(3, 4).to_sparse(), TypeError),
        ("0.5", TypeError),
    ],
)
def test_a_bad_second_argument_is_named(op, var, error):
    with pytest.raises(error, match=r"^(log_)?var "):
        op(torch.ones(3, 4), var)


@pytest.mark.parametrize(
    ("changes", "error", "name"),
    [
        ({"mean": torch.ones(3, dtype=torch.int32)}, TypeError, "mean"),
        ({"mean": [1.0, 2.0, 3.0]}, TypeError, "mean"),
        ({"approximate": "fast"}, ValueError, "approximate"),
        ({"var_scale": torch.ones(3)}, ValueError, "var_scale"),
        ({"var_scale": torch.ones((), device="meta")}, ValueError, "var_scale"),
        ({"var_scale": "2"}, TypeError, "var_scale"),
    ],
)
@pytest.mark.parametrize("namespace", [uq, uq.reference])
def test_other_bad_arguments_are_named(namespace, changes, error, name):
    with pytest.raises(error, match=f"^{name} "):
        namespace.gelu_moments(**{"mean": torch.ones(3), "var": torch.ones(3), **changes})
