"""Looks for races and bad accesses in the Triton kernels, without a GPU: `make race-check`.

ttsem compiles each launch with Triton's own front end, and runs that IR on the CPU. It stops at an access
outside a tensor, and at two programs that touch one element where either writes to it.
"""

import contextlib
import sys

import torch
import triton
import triton.language as tl
from ttsem import sanitize

import uqkernels as uq
from tests.backends import compile_triton, launches
from uqkernels.backends import triton as backend
from uqkernels.backends import trust


@triton.jit
def _overruns(x, y, size, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + places, tl.load(x + places, places < size))


@triton.jit
def _races(x, y, size, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    tl.store(y + places, tl.load(x + tl.program_id(0) * BLOCK + places))


def fault_of(kernel):
    try:
        kernel[(2,)](torch.randn(128), torch.zeros(100), 100, 64)
    except sanitize.KernelFault as error:
        return error.fault.kind
    return None


def cases():
    """The self-tests have real tiles, and compare with the reference. The edges have the smallest sizes."""
    for family, self_test in trust.SELF_TESTS.items():
        yield f"self-test {family}", lambda self_test=self_test: self_test("triton", torch.device("cpu"))
    for name, module in compile_triton.modules(launches).items():
        if hasattr(module, "edges"):
            yield f"edges {name}", module.edges


def main():
    names, failures = set(), 0

    # The real launcher then takes CPU tensors.
    backend.DEVICE_TYPES, torch.cuda.device = ("cpu",), contextlib.nullcontext
    with sanitize.session(cuda_is_cpu=False) as session, uq.use_backend("triton"):
        assert [fault_of(_overruns), fault_of(_races)] == ["oob_write", "race"], "a planted fault was missed"
        run = triton.JITFunction.run
        triton.JITFunction.run = lambda kernel, *a, **k: names.add(kernel.__name__) or run(kernel, *a, **k)
        for name, case in cases():
            if sys.argv[1:] and name.split()[1] not in sys.argv[1:]:
                continue
            before = session.launches, session.races_unchecked
            try:
                case()
                verdict = "no fault"
            except (sanitize.KernelFault, sanitize.Unjudged, ArithmeticError) as error:
                verdict, failures = f"{type(error).__name__}: {error}", failures + 1
            count, large = session.launches - before[0], session.races_unchecked - before[1]
            print(f"{name}: {count} launches, {large} too large to check for races: {verdict}", flush=True)
    missed = set() if sys.argv[1:] else compile_triton.kernel_names() - names
    print(*(f"{name} was never launched" for name in sorted(missed)), sep="\n")
    sys.exit(bool(failures or missed))


if __name__ == "__main__":
    main()
