"""MeanFlow (Geng et al., 2025): a small Transformer learns to turn noise into data in one step.

The network u(z, r, t) is the mean velocity between times r and t, on the path from data at 0 to noise at 1.
With v the velocity at t, it satisfies u = v − (t − r)·du/dt. So each training step needs u and its derivative
along the path, which `batched_jvp` gives for a model of torch's own layers.
"""

import math

import torch
from torch import nn

import uqkernels as uq


def ring(count):
    """Points around six spots on a circle."""
    angles = torch.randint(6, (count,)) * (2 * math.pi / 6)
    return 3 * torch.stack([angles.cos(), angles.sin()], 1) + 0.2 * torch.randn(count, 2)


class Velocity(nn.Module):
    """Each coordinate of a point is a token, which also gets both times."""

    def __init__(self, width=32):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(3, width), nn.SiLU(), nn.Linear(width, width))
        self.places = nn.Parameter(torch.randn(2, width))
        layer = nn.TransformerEncoderLayer(
            width, 2, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(width, 1)

    def forward(self, z, r, t):
        tokens = torch.stack([z, t.expand_as(z), (t - r).expand_as(z)], -1)
        return self.head(self.encoder(self.embed(tokens) + self.places)).squeeze(-1)


def loss_of(model, x):
    r, t = (1.5 * torch.randn(2, len(x), 1)).sigmoid().sort(0).values
    r = torch.where(torch.rand_like(r) < 0.5, t, r)  # With r = t, this is plain flow matching.
    noise = torch.randn_like(x)
    z, v = (1 - t) * x + t * noise, noise - x
    # Along the path, z moves at v and t at 1, and r stays.
    u, (u_dot,) = uq.batched_jvp(
        model, {}, (z, r, t), input_tangents=(v[None], None, torch.ones_like(t)[None])
    )
    target = v - (t - r) * u_dot
    errors = (u - target.detach()).square().sum(1)
    # The paper's adaptive weights, which keep the few large errors from drowning the rest.
    return (errors / (errors.detach() + 1e-3).sqrt()).mean()


@torch.no_grad()
def sample(model, count):
    noise = torch.randn(count, 2)
    return noise - model(noise, torch.zeros(count, 1), torch.ones(count, 1))


def energy_distance(a, b):
    """Near zero only if both samples are of one distribution."""
    return float(2 * torch.cdist(a, b).mean() - torch.cdist(a, a).mean() - torch.cdist(b, b).mean())


def main(steps=1500):
    torch.manual_seed(0)
    model, data = Velocity(), ring(1000)
    scores = {"before training": energy_distance(sample(model, 1000), data)}
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(model, ring(128)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()

    scores["after training"] = energy_distance(sample(model, 1000), data)
    scores["other data"] = energy_distance(ring(1000), data)
    print("Energy distance from the data, of samples drawn in one step")
    for name, score in scores.items():
        print(f"{name:<18}{score:.3f}")
    return scores


if __name__ == "__main__":
    main()
