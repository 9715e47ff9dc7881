"""The model of tests/stored/v1/bayes_*, with each kind of layer that `to_bayes` converts. Never change it."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

import uqkernels as uq

X = torch.arange(16.0).view(2, 2, 4).square().sin()


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = nn.Sequential(nn.Conv1d(2, 2, 3), nn.Tanh(), nn.ConvTranspose1d(2, 2, 3, bias=False))
        self.plane = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Tanh(), nn.ConvTranspose2d(2, 2, 2))
        self.volume = nn.Sequential(nn.Conv3d(1, 2, 2), nn.Tanh(), nn.ConvTranspose3d(2, 1, 2))
        self.gpt2, self.head = Conv1D(5, 8), nn.Linear(5, 3)

    def forward(self, x):
        x = self.plane(self.line(x).unflatten(-1, (2, 2)))
        return self.head(self.gpt2(self.volume(x.unsqueeze(1)).flatten(1)))


@torch.no_grad()
def results(model):
    posterior = uq.DiagonalPosterior.from_bayes(model.eval())
    torch.manual_seed(1)
    with uq.nn.collect(model) as collected:
        sample = uq.nn.set_mode(model, "sample")(X)
    return {
        "sample": sample,
        "kl": collected.mean_kl(dataset_size=10),
        "mean": uq.nn.set_mode(model, "mean")(X),
        "var": uq.Predictor(model, posterior, "adjoint")(X).var.contiguous(),
        **{f"variances.{name}": x for name, x in posterior.variances.items()},
    }
