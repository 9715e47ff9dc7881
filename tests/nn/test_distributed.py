"""Training under DistributedDataParallel, alone and with autocast and the compiler."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from tests.support.processes import on_two_ranks
from uqkernels.nn import EVE, BayesConv2d, BayesLinear, collect
from uqkernels.ops.reparam import reparam_kl

LAYERS = {
    "eve": lambda: EVE(4, 512),
    "weights": lambda: BayesLinear(4, 512, initial_var=0.01),
    "local": lambda: BayesLinear(4, 512, initial_var=0.01, local_reparam=True),
    "convolution": lambda: BayesConv2d(1, 512, (1, 4), initial_var=0.01),
}


def noise(name, training):
    torch.manual_seed(0)
    layer, x = LAYERS[name]().train(training), torch.ones(1, 1, 4)
    return (layer(x) - layer(x)).detach().flatten()


@pytest.mark.release
def test_ranks_that_share_a_seed_train_on_independent_noise(tmp_path):
    def work(rank=0):
        return {(name, training): noise(name, training) for name in LAYERS for training in (True, False)}

    alone, (first, second) = work(), on_two_ranks(work, tmp_path)
    assert_close(first, alone, rtol=0, atol=0)
    for name in LAYERS:
        assert torch.equal(second[name, False], alone[name, False])
        assert torch.corrcoef(torch.stack([first[name, True], second[name, True]]))[0, 1].abs() < 4 / 512**0.5


@pytest.mark.release
def test_streams_of_one_seed_are_independent(target):
    zeros = torch.zeros(1024, device=target.device)
    draws = [
        reparam_kl(zeros, zeros, generator=torch.Generator().manual_seed(0), stream=n)[0]
        for n in (0, 1, 2, 1)
    ]
    assert torch.equal(draws[1], draws[3])
    assert_close(torch.stack(draws[:3]).cov().cpu(), torch.eye(3), rtol=0, atol=0.18)
    for stream in (-1, 2**62):
        with pytest.raises(ValueError, match="stream"):
            reparam_kl(zeros, zeros, stream=stream)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def train(rank, autocast=False, compiled=False, container=nn.Sequential):
    """The losses, the first gradient with and without DDP, and the weights."""
    torch.manual_seed(0)
    model = container(
        EVE(4, 8), nn.Tanh(), BayesLinear(8, 8, local_reparam=True), nn.Tanh(), BayesLinear(8, 1)
    )
    x = torch.randn(32, 4)

    def loss_of(net):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast), collect(net) as collected:
            y = net(x)
        return F.mse_loss(y.float(), x[:, :1]) + 1e-3 * collected.mean_kl(dataset_size=1000)

    torch.manual_seed(1)
    own = torch.autograd.grad(loss_of(model), list(model.parameters()))
    wrapped = DistributedDataParallel(model)
    wrapped = torch.compile(wrapped, backend="aot_eager") if compiled else wrapped
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.03), []
    torch.manual_seed(1)
    for step in range(30):
        optimizer.zero_grad()
        (loss := loss_of(wrapped)).backward()
        if step == 0:
            shared = [x.grad.clone() for x in model.parameters()]
        optimizer.step()
        losses.append(loss.item())
    return losses, own, shared, dict(model.state_dict())


SETTINGS = {
    "plain": {},
    "autocast": {"autocast": True},
    "checkpointed": {"container": Checkpointed},
    "compiled": {"compiled": True},
}


@pytest.mark.parametrize("setting", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.release
def test_training(setting, tmp_path):
    first, second = on_two_ranks(functools.partial(train, **setting), tmp_path)
    for losses, _, shared, _ in (first, second):
        assert losses[-1] < losses[0] / 4
        assert_close(shared, [(a + b) / 2 for a, b in zip(first[1], second[1], strict=True)])
    # The ranks have the same data, so only their noise tells them apart.
    assert first[0][0] != second[0][0]
    assert_close(first[3], second[3], rtol=0, atol=0)
