"""`python -m uqkernels`: which backends work here, why the others do not, and a quick check of each."""

import math
import sys
import timeit

import torch
import torch.nn.functional as F
from torch import Tensor

import uqkernels as uq
from uqkernels.backends import selection, trust


def share_of_bound(device: str) -> float:
    """The worst error of the GELU moments against quadrature, over the accuracy contract's bound."""
    mu, v = torch.cartesian_prod(torch.linspace(-6, 6, 25), torch.logspace(-8, 1.5, 20)).double().T
    z = torch.linspace(-9, 9, 1801, dtype=torch.float64)
    weights = (-z * z / 2).softmax(0)
    y = F.gelu(mu[:, None] + v.sqrt()[:, None] * z)
    mean = y @ weights
    var = (y - mean[:, None]).square() @ weights
    out = uq.gelu_moments(mu.float().to(device), v.float().to(device))
    mean_share = (out.mean.cpu() - mean) / (1e-5 * mean.abs() + 1e-6 * (mu.abs().clamp(max=1) + v.sqrt()))
    var_share = (out.var.cpu() - var) / (1e-4 * var + 1e-6 * v)
    return torch.stack([mean_share, var_share]).abs().nan_to_num(math.inf).max().item()


def milliseconds(mean: Tensor, var: Tensor) -> float:
    def call() -> float:
        return uq.gelu_moments(mean, var).var[0, 0].item()  # Reading a value waits for a GPU.

    return 1e3 * min(timeit.repeat(call, number=1, repeat=5))


def failures(backend: str, device: torch.device) -> list[str]:
    """What goes wrong in the self-test of each family of kernels."""
    found = []
    for family in trust.SELF_TESTS:
        try:
            trust.self_test(family, backend, device)
        except Exception as error:
            found.append(f"{family}: {type(error).__name__}: {error}")
    return found


def main() -> int:
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    passed = True
    for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
        mean, var = torch.randn(512, 3072, device=device), torch.rand(512, 3072, device=device)
        where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
        print(f"\nOn {where}, calls use the {uq.active_backend(mean)} backend. GELU moments, 512 x 3072:")
        for name in selection.NAMES:
            if reason := selection.obstacle(name, device):
                print(f"  {name:<10} unavailable: {reason}")
                continue
            found = [] if name == "reference" else failures(name, mean.device)
            if found:
                print(f"  {name:<10} FAILED", *(f"    {line}" for line in found), sep="\n")
                passed = False
                continue
            with uq.use_backend(name):
                share, time = share_of_bound(device), milliseconds(mean, var)
            passed &= share <= 1
            verdict = "ok" if share <= 1 else "FAILED"
            detail = f", {vars(selection.kernels('cpu.native'))['instruction_set']}" if name == "cpu" else ""
            print(f"  {name:<10} {time:8.2f} ms, error {share:.2f} of the bound: {verdict}{detail}")
            if name != "reference":
                print(f"  {'':<10} all {len(trust.SELF_TESTS)} families of kernels agree with the reference")
    if not torch.cuda.is_available():
        print("\ntorch sees no GPU.")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
