import torch

from uqkernels.ops.softmax import margin_covariance, margin_directions, softmax_statistics, softmax_sums


def typical():
    x = torch.zeros(4, 4096)
    softmax_sums(x, torch.zeros(2, 1, 4096), x)
    x, cov, weight = torch.zeros(4, 10), torch.zeros(4, 10, 10), torch.zeros(10, 128, dtype=torch.bfloat16)
    softmax_statistics(x, cov, torch.zeros(10, 512), torch.zeros(10, 64), 1.5)
    softmax_statistics(x[:, :2], cov[:, :2, :2], None, None, 1.5)
    margin_directions(x, x, weight, x[:1], 1, 3)
    margin_covariance(x, x, weight, x[:1], cov[:, :3, :3], x, 1, ())


def edges():
    x = torch.zeros(1, 3)
    softmax_sums(torch.zeros(1, 1), torch.zeros(1, 1, 1))
    softmax_statistics(x, x, torch.zeros(3, 512), None, 1.0)
    softmax_statistics(x[:, :1], x[:, :1], None, None, 1.0)
    margin_covariance(x, None, torch.zeros(3, 0), None, torch.zeros(1, 1, 1), None, 1, (0.0, 1.0, 0.0, 1.0))
