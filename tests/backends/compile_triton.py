"""Compiles Triton kernels without a GPU: the ops are called on CPU tensors, and no launch is run."""

import importlib
import pkgutil
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

import uqkernels as uq
from tests.backends import launches
from uqkernels.backends import triton as backend

# The most shared memory that a block can have, in KiB.
SHARED_KIB = {
    "sm_90": 227,
    "sm_100": 227,
    "sm_120": 99,
    "sm_80": 163,
    "sm_86": 99,
    "sm_89": 99,
    "sm_75": 64,
    "gfx942": 64,
}
TARGETS = {
    x: GPUTarget("cuda", int(x[3:]), 32) if x[:2] == "sm" else GPUTarget("hip", x, 64) for x in SHARED_KIB
}


def modules(package):
    prefix = f"{package.__name__}."
    return {
        found.name.removeprefix(prefix): importlib.import_module(found.name)
        for found in pkgutil.walk_packages(package.__path__, prefix)
    }


def kernel_names():
    return {name for module in modules(backend).values() for name in vars(module) if name.endswith("_kernel")}


def compiled_kernels(architecture, cases, families=None):
    """What `cases`, "typical", "edges" or "every", launch. This process can then run no Triton kernel."""
    target, compiled = TARGETS[architecture], {}

    def launch(kernel, programs, device, *arguments, **options):
        # Triton's own launcher specialises the kernel, and stops before the launch.
        result = kernel.run(*arguments, grid=(programs,), warmup=True, enable_fp_fusion=True, **options)
        compiled[result.hash] = result

    # Triton keeps its compiled kernels and their target by device.
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
        utils=SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": SHARED_KIB[architecture] << 10}
        ),
    )
    modules(backend)["launch"].card.cache_clear()
    triton.runtime.driver.set_active(driver)
    backend.DEVICE_TYPES = ("cpu",)
    for module in modules(backend).values():
        if hasattr(module, "launch"):
            module.launch = launch
        if hasattr(module, "PRECISION"):
            module.PRECISION = "ieee" if target.backend == "hip" else "tf32x3"
    with uq.use_backend("triton"):
        for family, module in modules(launches).items():
            if (not families or family in families) and hasattr(module, cases):
                getattr(module, cases)()
    return list(compiled.values())
