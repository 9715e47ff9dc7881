"""A frozen predictor in a CUDA graph. Without a GPU, the mock device checks what that needs."""

import pytest
import torch

from tests.support.models.served import Case, build

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
CASES = [
    Case("mlp", "last layer", 40),
    Case("mlp", "diagonal", 2, "regression"),
    Case("resnet", "kronecker"),
    Case("vit", "compressed"),
    Case("bert", "diagonal"),
    Case("llama", "diagonal"),
]


@pytest.fixture(autouse=True)
def _as_in_production(_poison_fresh_memory):
    """Deterministic mode would swap in scatters that check their indices on the host."""
    torch.use_deterministic_algorithms(False)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_captured_call_answers_for_new_inputs(case):
    built = build(case)
    frozen, static = built.freeze().cuda(), [x.cuda() for x in built.inputs(8)]
    # The first call traces, and compiles and tests the kernels.
    frozen(*static)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = frozen(*static)
    for _ in range(2):
        inputs = built.inputs(8)
        for x, new in zip(static, inputs, strict=True):
            x.copy_(new)
        graph.replay()
        built.check({name: x.cpu() for name, x in outputs.items()}, inputs)
