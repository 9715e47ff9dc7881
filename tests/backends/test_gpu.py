"""What only a GPU can show, for the Triton and the CUDA kernels."""

import pytest
import torch
from torch.testing import assert_close

import uqkernels as uq
from tests.support.ops import every_family, inputs, with_gradients

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("fixed_noise", "gpu_kernel"),
]


@every_family
def test_runs_on_the_current_stream(op):
    arguments, side = inputs(64, 512, device="cuda"), torch.cuda.Stream()
    expected = with_gradients(op, *arguments)
    late = [torch.zeros_like(x) for x in arguments]
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(100_000_000)  # A kernel on any other stream would read the zeros.
        results = with_gradients(op, *map(torch.Tensor.copy_, late, arguments))
    torch.cuda.synchronize()
    assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_family
def test_runs_on_the_tensors_device(op):
    arguments = inputs(64, 512, device="cuda:0")
    results = with_gradients(op, *(x.to("cuda:1") for x in arguments))
    assert_close(results, with_gradients(op, *arguments), check_device=False)


@every_family
def test_never_waits_for_the_device(op):
    arguments = inputs(64, 512, device="cuda")
    expected = with_gradients(op, *arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = with_gradients(op, *arguments)
        uq.reparam_kl(*arguments, diagnostics=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(results, expected, rtol=0, atol=0)


@every_family
def test_a_cuda_graph_replays_forward_and_backward(op):
    captured, arguments = inputs(64, 512, device="cuda"), inputs(64, 512, device="cuda")
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        expected = [x.detach() for x in with_gradients(op, *arguments)]
    with torch.cuda.graph(graph, stream=side):
        results = with_gradients(op, *captured)
    for slot, x in zip(captured, arguments, strict=True):
        slot.copy_(x)
    graph.replay()
    assert_close(list(results), expected, rtol=0, atol=0)


def test_a_cuda_graph_draws_fresh_noise(monkeypatch):
    monkeypatch.undo()  # The real seed.
    x, graph, draws = torch.zeros(64, device="cuda"), torch.cuda.CUDAGraph(), []
    uq.reparam_kl(x, x)
    with torch.cuda.graph(graph):
        z, _ = uq.reparam_kl(x, x)
    for _ in range(3):
        graph.replay()
        draws.append(z.clone())
    assert torch.cat(draws).unique().numel() == 3 * 64


@every_family
def test_a_new_batch_size_compiles_nothing(op, monkeypatch):
    import triton

    with_gradients(op, *inputs(3, 64, device="cuda"))
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details)
    )
    for rows in 1, 16, 777:
        with_gradients(op, *inputs(rows, 64, device="cuda"))
    assert not compiled


@pytest.mark.parametrize("compress", [False, True])
def test_a_cuda_graph_replays_the_moments_method(compress):
    model = torch.nn.TransformerEncoderLayer(128, 2, 256, batch_first=True).cuda().eval()
    posterior = uq.DiagonalPosterior.relative(model, 0.05)
    predictor = uq.Predictor(model, posterior.compress() if compress else posterior, "moments")
    (captured, x), graph = torch.randn(2, 4, 64, 128, device="cuda"), torch.cuda.CUDAGraph()
    expected = predictor(x).var
    with torch.cuda.graph(graph):
        result = predictor(captured).var
    captured.copy_(x)
    graph.replay()
    assert_close(result, expected)
