"""Published architectures, at tiny sizes."""

import functools

import pytest
import torch
from torch import nn

from tests.support.models.zoo import CASES, IDS, Case, hugging_face, on, prepared


def signal_cnn():
    first = nn.Conv1d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.GELU(), nn.MaxPool1d(2), nn.Dropout1d()
    second = nn.Conv1d(4, 6, 3, 2), nn.GroupNorm(1, 6), nn.ReLU(), nn.AvgPool1d(2, 1), nn.AdaptiveAvgPool1d(1)
    return on(nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(6, 2)), 3, 2, 19)


def vilt(head="QuestionAnswering", **options):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": 11, "image_size": 8, "patch_size": 4, "initializer_range": 0.4}
    model = getattr(transformers, f"ViltFor{head}")(transformers.ViltConfig(**sizes, **options))
    # The images differ in size from each other and from the table of positions.
    pixels, mask = torch.randn(2, 3, 12, 8, dtype=torch.float64), torch.ones(2, 12, 8, dtype=torch.long)
    mask[1, 8:] = 0
    if "num_images" in options:
        pixels, mask = torch.stack([pixels, -pixels], 1), torch.stack([mask, mask.flip(0)], 1)
    text = {"input_ids": IDS[:2], "attention_mask": (IDS[:2] != 0).long()}
    return Case(model, text | {"pixel_values": pixels, "pixel_mask": mask})


def llama(family="llama", attention="sdpa", **options):
    return hugging_face(family, "CausalLM", attention, intermediate_size=8, num_key_value_heads=1, **options)


def unmasked(case):
    """Without a mask, transformers leaves causality and grouped queries to torch's attention."""
    return case._replace(kwargs={"input_ids": IDS})


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.dropout = base.requires_grad_(False), nn.Dropout(0.1)
        self.lora_A, self.lora_B = (
            nn.Linear(base.in_features, 2, False),
            nn.Linear(2, base.out_features, False),
        )

    def forward(self, x):
        result = self.base(x)
        result += self.lora_B(self.lora_A(self.dropout(x.to(self.lora_A.weight.dtype)))) * 2.0
        return result


def with_adapters(case):
    for layer in case.model.model.layers:
        layer.self_attn.q_proj, layer.self_attn.v_proj = (
            LoRA(layer.self_attn.q_proj),
            LoRA(layer.self_attn.v_proj),
        )
    case.model.requires_grad_()
    return case


TRANSFORMERS = {
    "vit": functools.partial(
        hugging_face, "vit", "ImageClassification", intermediate_size=8, image_size=12, patch_size=6
    ),
    "bert": functools.partial(hugging_face, "bert", "MaskedLM", intermediate_size=8),
    "roberta": functools.partial(hugging_face, "roberta", "SequenceClassification", intermediate_size=8),
    "gpt2": functools.partial(hugging_face, "gpt2", "CausalLM"),
    "llama": llama,
    "llama unmasked": lambda attention: unmasked(llama(attention=attention)),
}
ARCHITECTURES = {
    "resnet": CASES["resnet"],
    "signal cnn": signal_cnn,
    "vilt": vilt,
    "vilt pairs": lambda: vilt("ImagesAndTextClassification", num_images=2, modality_type_vocab_size=3),
    "llama lora": lambda: with_adapters(llama()),
    **{
        f"{name} {attention}": functools.partial(make, attention=attention)
        for name, make in TRANSFORMERS.items()
        for attention in ("sdpa", "eager")
    },
}


def build(name):
    return prepared(ARCHITECTURES[name])
