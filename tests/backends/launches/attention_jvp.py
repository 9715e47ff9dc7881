import itertools

import torch

import uqkernels as uq
from tests.backends.launches import backward, tensors


def attend(length, features, dtype=torch.float32, moving="qkv", **options):
    (x,) = tensors(1, 1, 2, length, features, dtype=dtype)
    return uq.attention_jvp(x, x, x, *(x[None] if name in moving else None for name in "qkv"), **options)


def typical():
    backward(attend(128, 64, torch.bfloat16, is_causal=True))
    attend(128, 64, attn_mask=torch.ones(128, 128, dtype=torch.bool))


def edges():
    attend(1, 1, torch.float16, "v", attn_mask=torch.zeros(1, 1))[0].sum().backward()


def every():
    """The head's size decides DEPTH and COLUMNS, and 128 takes several of each."""
    for features, dtype in itertools.product((16, 32, 64, 128), (torch.float32, torch.bfloat16)):
        backward(attend(128, features, dtype, attn_mask=torch.zeros(128, 128)))
