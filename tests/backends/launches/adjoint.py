import torch

from uqkernels.ops.adjoint import gradient_covariance, gradient_squares, weighted_gram


def typical():
    x, spans = torch.zeros(2, 32, 768), torch.zeros(2, 2, dtype=torch.int64)
    gradient_covariance(torch.zeros(1, 2, 32, 768), x, torch.zeros(768, 768), spans)
    gradient_covariance(torch.zeros(4, 2, 32, 768), x, torch.zeros(768, 768))
    gradient_squares(x[None], x, spans)
    weighted_gram(x, x[0, 0], spans)


def edges():
    x = torch.zeros(1, 1, 1)
    gradient_covariance(torch.zeros(65, 1, 1, 1), x, x[0])
    gradient_squares(x[None], x)
    weighted_gram(x.half(), x[0, 0])


def every():
    for dtype in torch.float32, torch.bfloat16:
        x = torch.zeros(2, 32, 768, dtype=dtype)
        for outputs in 1, 2, 4, 8, 16, 32, 64, 65:
            gradient_covariance(x.expand(outputs, -1, -1, -1), x, torch.zeros(768, 768))
        gradient_squares(x[None], x)
