"""The files of each released format, and the model that they were made for."""

from pathlib import Path

import torch
from torch import nn

STORED = Path(__file__).parents[1] / "stored"
X = torch.arange(24.0).view(6, 4).square().sin()


def fixed_model(width=5, classes=3):
    """The model of the stored files. Its weights come from no random generator, and must not change."""
    model = nn.Sequential(nn.Linear(4, width), nn.GELU(), nn.LayerNorm(width), nn.Linear(width, classes))
    with torch.no_grad():
        for i, p in enumerate(model.parameters()):
            p.copy_((torch.arange(p.numel(), dtype=torch.float64) * 1.7 + i).cos().view(p.shape))
    return model.eval()
