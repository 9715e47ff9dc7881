"""Ways in which a model can end in probabilities, with and without logits before them."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.models.endings import same


def stable(x):
    e = (x - x.max(-1, keepdim=True).values).exp()
    return e / e.sum(-1, keepdim=True)


def stable_in_place(x):
    x -= x.amax(-1, keepdim=True)
    x.exp_()
    x /= x.sum(-1, keepdim=True)
    return x


# The likelihood, the ending, and the function that gives its logits in the same layout.
ENDINGS = {
    "Softmax": ("classification", nn.Softmax(-1), same),
    "function": ("classification", lambda x: F.softmax(input=x, dim=1), same),
    "special": ("classification", lambda x: torch.special.softmax(x, -1), same),
    "LogSoftmax": ("classification", nn.LogSoftmax(1), same),
    "exp of log_softmax": ("classification", lambda x: x.log_softmax(-1).exp(), same),
    "logsumexp": ("classification", lambda x: x - x.logsumexp(-1, keepdim=True), same),
    "stable": ("classification", stable, same),
    "stable in place": ("classification", stable_in_place, same),
    "clamped": ("classification", lambda x: x.softmax(-1).clamp(1e-3, 1 - 1e-3), same),
    "log of a sum": ("classification", lambda x: (x.softmax(-1) + 1e-8).log(), same),
    "temperature": ("classification", lambda x: (x / 2).softmax(-1), lambda x: x / 2),
    "moved": (
        "classification",
        lambda x: x[:, :, None].softmax(1).permute(0, 2, 1).squeeze(1).double(),
        lambda x: x.double(),
    ),
    "Sigmoid": ("multilabel", nn.Sigmoid(), same),
    "in place": ("multilabel", lambda x: x.sigmoid_(), same),
    "in place on a view": ("multilabel", lambda x: torch.sigmoid_(x.view(-1)).view(-1, 4), same),
    "expit": ("multilabel", torch.special.expit, same),
    "spelled out": ("multilabel", lambda x: 1 / (1 + torch.exp(-x)), same),
    "tanh": ("multilabel", lambda x: 0.5 * (1 + (x / 2).tanh()), same),
    "tanh, not halved": ("multilabel", lambda x: (x.tanh() + 1) / 2, lambda x: 2 * x),
    "logsigmoid": ("multilabel", F.logsigmoid, same),
    "complement": ("multilabel", lambda x: 1 - x.sigmoid(), torch.neg),
    "clamped in place": ("multilabel", lambda x: x.sigmoid().clamp_(1e-6, 1 - 1e-6), same),
    "clamped by a tensor": ("multilabel", lambda x: x.sigmoid().clamp(min=torch.tensor(1e-7)), same),
    "one column": ("multilabel", lambda x: x.sigmoid()[:, 1], lambda x: x[:, 1]),
}


def data(model, likelihood, size=20):
    x = torch.randn(size, 3)
    logits = model(x).detach() + torch.randn(size, *model(x).shape[1:])
    return x, logits.argmax(1) if likelihood == "classification" else (logits > 0).float()


GROUP = torch.tensor([0, 1, 1, 2])
GROUPS, WEIGHTS = F.one_hot(GROUP).float(), torch.tensor([0.3, 0.7])


def summed_by_column(x):
    out, probs = torch.zeros(len(x), 3), x.softmax(1)
    for fine, coarse in enumerate(GROUP.tolist()):
        out[:, coarse] += probs[:, fine]
    return out


def added_in_place(x):
    out = torch.zeros(len(x), 3)
    out.index_add_(1, GROUP, x.softmax(1))
    return out


def ordinal(x):
    below = (torch.tensor([-1.0, 0, 2]) - x[:, :1]).sigmoid()
    return F.pad(below, (0, 1), value=1) - F.pad(below, (1, 0))


def heads(x):
    return x.view(-1, 2, 2)


DISTRIBUTIONS = {
    "mixture": lambda x: (x.softmax(1) + (2 * x).roll(1, 1).softmax(1)) / 2,
    "gated mixture": lambda x: (heads(x).softmax(2) * x[:, :2, None].softmax(1)).sum(1),
    "weighted heads": lambda x: torch.einsum("bkc,k->bc", heads(x).softmax(2), WEIGHTS),
    "yes and no": lambda x: torch.stack([1 - x[:, 0].sigmoid(), x[:, 0].sigmoid()], 1),
    "groups": lambda x: x.softmax(1) @ GROUPS,
    "groups, twice": lambda x: F.linear(x.softmax(1), GROUPS.T, torch.zeros(3)) @ GROUPS[:3, :2],
    "groups in float64": lambda x: x.softmax(1, dtype=torch.float64) @ GROUPS.double(),
    "index_add": lambda x: x.new_zeros(len(x), 3).index_add(1, GROUP, x.softmax(1)),
    "index_add_": added_in_place,
    "columns": summed_by_column,
    "normalized": lambda x: F.normalize(1 + x.relu(), p=1),
    "evidence": lambda x: F.softplus(x) / (F.softplus(x).sum(1, keepdim=True) + 1e-8),
    "ordinal": ordinal,
}
LABELS = {
    "averaged": lambda x: heads(x).sigmoid().mean(2),
    "weighted": lambda x: heads(x).sigmoid() @ WEIGHTS,
    "one class": lambda x: x.softmax(1)[:, 1],
    "one class, pooled": lambda x: heads(x).repeat(1, 99, 1).softmax(2).mean(1)[:, 1],
    "through a view": lambda x: (x[:, :].sigmoid_(), x)[1],
    "overlapping groups": lambda x: x.softmax(1) @ torch.ones(4, 3).triu(-1),
    "erf": lambda x: (1 + (x / 2**0.5).erf()) / 2,
    "ndtr": torch.special.ndtr,
    "cdf": torch.distributions.Normal(0.0, 50.0, validate_args=False).cdf,
    "hardsigmoid": F.hardsigmoid,
    "piecewise": lambda x: torch.where(x > 0, 1 - (-x).exp() / 2, x.exp() / 2),
    "guessing": lambda x: 0.25 + 0.75 * x.sigmoid(),
    "cloglog": lambda x: 1 - (-x.exp()).exp(),
}
WITHOUT_LOGITS = {name: ("classification", end) for name, end in DISTRIBUTIONS.items()}
WITHOUT_LOGITS |= {name: ("multilabel", end) for name, end in LABELS.items()}
