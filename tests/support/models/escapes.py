"""Steps that would take an uncertain value out of a trace."""

import torch
from torch import nn


class Step(nn.Module):
    def __init__(self, func):
        super().__init__()
        self.func = func
        self.weight = nn.Parameter(torch.ones(4, 4))

    def forward(self, x):
        return self.func(x, self.weight)


ESCAPES = {
    "out": lambda x: torch.add(x, 1, out=torch.zeros(4, 4)),
    "out is uncertain": lambda x: torch.add(torch.ones(4, 4), 1, out=x),
    "item": lambda x: x[0, 0].item(),
    "float": lambda x: float(x[0, 0]),
    "bool": lambda x: bool(x[0, 0]),
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.detach().numpy(),
    "tensor": lambda x: torch.tensor(x),
    "tensor of a list": lambda x: torch.tensor([x[0, 0]]),
    "new_tensor": lambda x: torch.ones(1).new_tensor(x),
    "fill value": lambda x: torch.full_like(torch.ones(2), x[0, 0]),
    "constructor": torch.Tensor,
    "as_subclass": lambda x: x.as_subclass(torch.Tensor),
    "vmap": torch.vmap(torch.neg),
    "compare": lambda x: x > 0,
    "argmax": lambda x: x.argmax(),
    "integer": lambda x: x.to(torch.int64),
    "bits": lambda x: x.view(torch.int32),
    "integer target": lambda x: torch.zeros(4, 4, dtype=torch.long).copy_(x),
    "uncertain index": lambda x: torch.ones(4).__setitem__(x[0], 0),
    "through what may be a copy": lambda x: ((y := x * 2).flatten().mul_(3), y)[1],
    "slice bound": lambda x: torch.ones(4)[: x[0, 0]],
}
