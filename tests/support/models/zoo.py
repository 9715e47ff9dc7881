"""Small float64 models that lay their examples out in every way, and their Jacobians by plain autograd."""

import functools
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from uqkernels.posteriors.diagonal import DiagonalPosterior

IDS = torch.tensor([[1, 7, 3, 7], [1, 5, 2, 0], [4, 4, 0, 0], [6, 2, 9, 8]])


class Case(NamedTuple):
    model: nn.Module
    kwargs: dict[str, Any]
    output: Any = None

    def __call__(self, parameters):
        # Fused attention has no forward mode. Nor has nn.Transformer's fast path, which any mode turns off.
        with sdpa_kernel(SDPBackend.MATH), torch.device("cpu"):
            result = torch.func.functional_call(self.model, parameters, (), self.kwargs)
        return self.output(result) if self.output else getattr(result, "logits", result)

    @property
    def parameters(self):
        return dict(self.model.named_parameters())


class Net(nn.Module):
    """`func(self, input)`, with a parameter for each shape and a child for each module."""

    def __init__(self, func, **parts):
        super().__init__()
        self.func = func
        for name, x in parts.items():
            setattr(self, name, x if isinstance(x, nn.Module) else nn.Parameter(torch.randn(x)))

    def forward(self, input):
        return self.func(self, input)


def on(model, *shape, output=None):
    return Case(model, {"input": torch.randn(shape, dtype=torch.float64)}, output)


def hugging_face(family, head, attention="sdpa", **sizes):
    transformers = pytest.importorskip("transformers")
    if family != "resnet":
        sizes |= {
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "initializer_range": 0.4,
            "hidden_size": 8,
        }
    if head == "ImageClassification":
        kwargs = {"pixel_values": torch.randn(3, 3, 12, 12, dtype=torch.float64)}
    else:
        sizes |= {"vocab_size": 11, "max_position_embeddings": 6, "pad_token_id": 0}
        sizes |= {"bos_token_id": 1, "eos_token_id": 2}
        kwargs = {"input_ids": IDS, "attention_mask": (IDS != 0).long()}
    options = {} if family == "resnet" else {"attn_implementation": attention}
    config = transformers.AutoConfig.for_model(family, **sizes)
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config, **options)
    return Case(model, kwargs, (lambda out: out.logits[:, 1, :4]) if head.endswith("LM") else None)


def mlp():
    activations = nn.Tanh(), nn.ReLU(inplace=True), nn.GELU(), nn.SiLU(), nn.Sigmoid(), nn.GELU("tanh")
    hidden = (x for activation in activations for x in (nn.Linear(6, 6), activation))
    return on(nn.Sequential(*hidden, nn.LayerNorm(6), nn.Dropout(), nn.RMSNorm(6), nn.Linear(6, 3)), 5, 6)


def cnn():
    first = nn.Conv2d(2, 4, (3, 2), (1, 2), (1, 0)), nn.BatchNorm2d(4), nn.SiLU(), nn.MaxPool2d(2, 1)
    second = nn.Conv2d(4, 6, 3, padding="same", dilation=2, groups=2), nn.GroupNorm(2, 6), nn.AvgPool2d(2)
    third = nn.Conv2d(6, 4, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2)
    return on(nn.Sequential(*first, *second, *third), 3, 2, 7, 8)


def other_convolutions():
    layers = (
        nn.Conv1d(2, 3, 3, 2, padding=2, padding_mode="reflect"),
        nn.PReLU(3),
        nn.ConvTranspose1d(3, 2, 2),
    )
    volume = nn.Unflatten(2, (1, 2, 3)), nn.Conv3d(2, 2, 2, padding=1), nn.ELU(), nn.Flatten()
    return on(nn.Sequential(*layers, *volume, nn.Linear(48, 2)), 3, 2, 7)


def transformer(batch_first, output):
    # Batch and sequence have the same size, so a rule that mistook one for the other would still run.
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first, activation="gelu")
    case = on(Net(lambda m, x: m.encoder(x), encoder=layer), 3, 3, 4)
    return case._replace(output=output)


def tied(m, ids):
    hidden = m.layer(m.layer(m.table(ids) + m.positions[: ids.shape[1]]).tanh())
    return F.linear(hidden.mean(1), m.table.weight)[:, 2:8]


def both_ways(m, x):
    return (x @ m.w.T).tanh() @ m.w


def merged_adapter(m, x):
    return F.linear(x, F.normalize(m.w + m.up @ m.down, dim=1)) / m.temperature.exp()


def cross_attention(m, x):
    return m.attention(m.queries.expand(len(x), -1, -1), x, x)[0].flatten(1)


def functions_without_rules(m, x):
    h = m.layer(x)
    h = torch.where(h > 0, h.cumsum(1), F.softplus(h)).flip(-1)[:, [2, 0]]
    return torch.einsum("btd,bsd->bts", h, h.roll(1, 1)).max(-1).values - 1 / (2 + h.var((1, 2))[:, None])


def signs(m, x):
    return m.w.index_select(0, torch.tensor([1, 1, 1, 1])) * x.new_tensor([1, -1, -1, 1])


def two(func):
    return Net(func, a=nn.Linear(4, 4), b=nn.Linear(4, 2))


CASES = {
    "mlp": mlp,
    "cnn": cnn,
    "other convolutions": other_convolutions,
    "batch first": lambda: transformer(True, lambda y: y[:, 0]),
    "sequence first": lambda: transformer(False, lambda y: y.mean(0)),
    "sequence first output": lambda: transformer(False, lambda y: y[..., 0]),
    "flattened": lambda: on(two(lambda m, x: m.b(m.a(x.flatten(0, 1)).tanh()).view(3, -1)), 3, 3, 4),
    "flattened sequence first": lambda: on(two(lambda m, x: m.b(m.a(x).sin()).view(2, 3, 2).sum(0)), 6, 4),
    "scrambled": lambda: on(two(lambda m, x: m.b(m.a(x).reshape(4, 6).T.sin())), 6, 4),
    "reversed": lambda: on(two(lambda m, x: m.b(m.a(x).flip(0).sin())), 4, 4),
    "some examples": lambda: on(two(lambda m, x: m.b(m.a(x).sin()[1::2])), 6, 4),
    "coupled": lambda: on(two(lambda m, x: m.b(m.a(x).softmax(0) - m.a(x).mean(0))), 4, 4),
    "contrastive": lambda: on(two(lambda m, x: m.b(x) @ m.b(m.a(x)).T), 3, 4),
    "unbatched": lambda: on(two(lambda m, x: m.b(m.a(x).tanh())), 4),
    "one example": lambda: on(two(lambda m, x: m.b(m.a(x).tanh())[:, 0]), 1, 5, 4),
    "scalar": lambda: on(two(lambda m, x: m.b(m.a(x).tanh()).sum()), 3, 4),
    "squeezed": lambda: on(two(lambda m, x: m.b(m.a(x).tanh())[:, :1].squeeze(-1)), 3, 4),
    "a parameter": lambda: on(Net(lambda m, x: m.w, w=(3, 2)), 1),
    "signs": lambda: on(Net(signs, w=(4,)), 1),
    "tied": lambda: Case(
        Net(tied, table=nn.Embedding(11, 3), positions=(6, 3), layer=nn.Linear(3, 3)), {"input": IDS}
    ),
    "tied and transposed": lambda: on(Net(both_ways, w=(3, 3)), 3, 3),
    "merged adapter": lambda: on(Net(merged_adapter, w=(2, 3), up=(2, 1), down=(1, 3), temperature=()), 3, 3),
    "cross attention": lambda: on(
        Net(cross_attention, attention=nn.MultiheadAttention(4, 2, batch_first=True), queries=(2, 4)), 2, 3, 4
    ),
    "recurrent": lambda: on(
        Net(lambda m, x: functools.reduce(lambda h, t: m.a(h + t).tanh(), x.unbind(1)), a=nn.Linear(2, 2)),
        3,
        4,
        2,
    ),
    "gru": lambda: on(Net(lambda m, x: m.gru(x)[0][:, -1], gru=nn.GRU(2, 3, batch_first=True)), 3, 4, 2),
    "no rules": lambda: on(Net(functions_without_rules, layer=nn.Linear(4, 3)), 3, 3, 4),
    "bert": lambda: hugging_face("bert", "SequenceClassification", intermediate_size=8),
    "bert eager": lambda: hugging_face("bert", "MaskedLM", "eager", intermediate_size=8),
    "distilbert": lambda: hugging_face("distilbert", "SequenceClassification", hidden_dim=8),
    "gpt2": lambda: hugging_face("gpt2", "CausalLM"),
    "gpt2 classifier": lambda: hugging_face("gpt2", "SequenceClassification"),
    "llama": lambda: hugging_face("llama", "CausalLM", intermediate_size=8, num_key_value_heads=1),
    "vit": lambda: hugging_face(
        "vit", "ImageClassification", intermediate_size=8, image_size=12, patch_size=6
    ),
    "resnet": lambda: hugging_face(
        "resnet", "ImageClassification", embedding_size=4, hidden_sizes=[8, 12], depths=[1, 1]
    ),
}
EVERY_CASE = pytest.mark.parametrize("name", CASES)


def build(name):
    return prepared(CASES[name])


def prepared(make):
    torch.manual_seed(0)
    case = make()
    case.model.double().eval()
    with torch.no_grad():
        # Norms start as the identity and biases at zero, which would hide mistakes.
        for x in case.model.parameters():
            x.add_(0.1 * torch.randn_like(x))
        for module in case.model.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.running_mean.normal_(0, 0.2)
                module.running_var.uniform_(0.5, 2)
            if isinstance(module, nn.Embedding):
                module.padding_idx = None  # Autograd would hide that row's effect on the output.
    return case


def in_float32(case):
    kwargs = {name: x.float() if x.is_floating_point() else x for name, x in case.kwargs.items()}
    return Case(case.model.float(), kwargs, case.output)


def everywhere(model, scale=1.0):
    return DiagonalPosterior({name: scale * torch.rand_like(x) for name, x in model.named_parameters()})


def jacobians(case):
    """[B, K, *shape] by parameter name, from one backward pass per output element."""
    parameters = case.parameters
    y = case(parameters)
    rows = [
        torch.autograd.grad(x, list(parameters.values()), retain_graph=True, materialize_grads=True)
        for x in y.flatten()
    ]
    columns = (torch.stack(x).unflatten(0, (len(y) if y.dim() else 1, -1)) for x in zip(*rows, strict=True))
    return dict(zip(parameters, columns, strict=True))


def true_covariance(jacobians, posterior):
    return sum(
        (jacobians[name] * var).reshape(*jacobians[name].shape[:2], -1)
        @ jacobians[name].reshape(*jacobians[name].shape[:2], -1).mT
        for name, var in posterior.variances.items()
    )


def assert_near(got, expected, tolerance):
    """Within `tolerance` of the largest expected size, which must not be zero."""
    size = float(expected.detach().abs().max())
    assert size > 0
    torch.testing.assert_close(got.double(), expected.double(), rtol=0, atol=tolerance * size)
