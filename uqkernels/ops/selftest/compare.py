"""Runs a case on a backend and on the reference, and compares them."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from uqkernels._core.trees import find
from uqkernels.backends import trust
from uqkernels.backends.selection import use_backend
from uqkernels.moments import Moments

# Gives Gaussian numbers of a shape, the same ones for every backend.
Draw = Callable[..., Tensor]
ROWS, WIDTH = 200, 768


def with_gradients(op: Callable[..., Sequence[Tensor]], *operands: Tensor) -> list[Tensor]:
    outputs = op(*(x.requires_grad_() for x in operands))
    return [*outputs, *torch.autograd.grad(outputs, operands, [x.detach().cos() for x in outputs])]


def drawn_moments(draw: Draw, *shape: int) -> Moments:
    return Moments(draw(*shape), draw(*shape).square())


def _compare(case: Callable[[Draw], object], tolerance: float, backend: str, device: torch.device) -> None:
    def results(name: str) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)

        with use_backend(name):
            found = case(draw)
        return [x for x in find(Tensor, [found]) if x.numel()]

    trust.check_agreement(results(backend), results("reference"), tolerance)


def self_test(tolerance: float = 2e-4) -> Callable[[Callable[[Draw], object]], None]:
    """Registers a case for the ops whose `family` is its name.

    Args:
        tolerance: the largest error, over the largest element.
    """

    def register(case: Callable[[Draw], object]) -> None:
        trust.SELF_TESTS[case.__name__.lstrip("_")] = functools.partial(_compare, case, tolerance)

    return register
