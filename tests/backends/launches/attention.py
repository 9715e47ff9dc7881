import itertools

import torch

import uqkernels as uq


def operand(length, features, dtype=torch.float32, var_dtype=torch.float32):
    shape = 1, 2, length, features
    return uq.Moments(torch.zeros(shape, dtype=dtype), torch.zeros(shape, dtype=var_dtype))


def typical():
    x, half = operand(128, 64), operand(128, 128, torch.bfloat16)
    uq.attention_moments(x, x, x, is_causal=True)
    uq.attention_moments(x, x, x, torch.ones(128, 128, dtype=torch.bool), score_variance=False)
    uq.attention_moments(half, half, half, score_variance=False)
    uq.attention_moments(operand(1, 128, torch.bfloat16), half, half)


def edges():
    for size in 1, 3:
        x = operand(size, size, torch.float16, torch.float16)
        uq.attention_moments(*((x, x.mean, x.mean) if size == 1 else (x.mean, x, x)), x.mean)
    uq.attention_moments(x.mean, x.mean, x.mean, is_causal=True)


def every():
    """The head's size decides DEPTH and COLUMNS, and 128 takes several of each."""
    for features, queries, uncertain in itertools.product((16, 32, 64, 128), (1, 128), (False, True)):
        q, x = operand(queries, features), operand(128, features)
        uq.attention_moments(q, x, x, torch.zeros(queries, 128), score_variance=uncertain)
