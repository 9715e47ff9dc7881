"""What a second thread gains, for our kernels and for a matrix product timed in the same rounds."""

import pytest
import torch

import uqkernels as uq
from benchmarks.harness import DEVICE, SIZES, cases, rand, randn

OPS = {
    "gelu": uq.gelu_moments,
    "relu": uq.relu_moments,
    "layer_norm": lambda mean, var: uq.layer_norm_moments(mean, var, mean.shape[-1]),
    "reparam_kl": uq.reparam_kl,
}


@pytest.fixture
def on_threads():
    def with_count(count, call):
        def run():
            torch.set_num_threads(count)
            call()

        return run

    before = torch.get_num_threads()
    yield with_count
    torch.set_num_threads(before)


@pytest.mark.skipif(DEVICE != "cpu", reason="threads are a CPU's")
@cases(name=OPS)
def test_two_threads(compare, on_threads, name):
    """The product's gain is the ratio of its two columns."""
    arguments, matrix = (randn(*SIZES["medium"]), rand(*SIZES["medium"])), randn(512, 512)
    ours, product = lambda: OPS[name](*arguments), lambda: matrix @ matrix
    others = {
        "one thread": on_threads(1, ours),
        "product, one thread": on_threads(1, product),
        "product, two threads": on_threads(2, product),
    }
    compare("threads", name, on_threads(2, ours), others)
