import torch

from uqkernels.ops.softmax import margin_covariance, margin_directions, softmax_statistics, softmax_sums


def typical():
    x = torch.zeros(4, 4096)
    softmax_sums(x, torch.zeros(2, 1, 4096), x)


def edges():
    softmax_sums(torch.zeros(1, 1), torch.zeros(1, 1, 1))
    # The kernels of a few classes stream nothing: a row is a few numbers, at any batch.
    x, cov = torch.zeros(4, 10), torch.zeros(4, 10, 10)
    softmax_statistics(x, cov, torch.zeros(10, 512), torch.zeros(10, 64), 1.5)
    softmax_statistics(x[:1, :3], x[:1, :3], torch.zeros(3, 512), None, 1.0)
    softmax_statistics(x[:, :2], cov[:, :2, :2], None, None, 1.5)
    softmax_statistics(x[:1, :1], x[:1, :1], None, None, 1.0)
    weight = torch.zeros(10, 128, dtype=torch.bfloat16)
    margin_directions(x, x, weight, x[:1], 1, 3)
    margin_covariance(x, x, weight, x[:1], cov[:, :3, :3], x, 1, ())
    margin_covariance(x, None, weight[:, :0], None, cov[:, :1, :1], cov, 1, (0.0, 1.0, 0.0, 1.0))
