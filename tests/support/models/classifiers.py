"""An overconfident classifier, and held-out data for it."""

import torch
from torch import nn

import uqkernels as uq

CLASSES = {"likelihood": "classification"}
fit = uq.LinearizedPosterior.fit


def labelled(model, count, temperature=1.0):
    x = torch.randn(count, model.in_features)
    return x, torch.distributions.Categorical(logits=model(x) / temperature).sample()


def sharp(classes, width=8):
    model = nn.Linear(width, classes).eval()
    nn.init.normal_(model.weight, std=3 / width**0.5)
    return model
