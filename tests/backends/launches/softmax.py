import torch

from uqkernels.ops.softmax import softmax_sums


def typical():
    x = torch.zeros(4, 4096)
    softmax_sums(x, torch.zeros(2, 1, 4096), x)


def edges():
    softmax_sums(torch.zeros(1, 1), torch.zeros(1, 1, 1))
