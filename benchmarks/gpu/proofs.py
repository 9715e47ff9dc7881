"""Every family of kernels against the reference, at a real size. Each compiles in a process of its own."""

import os
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing import get_context

import torch

from uqkernels.backends import selection, trust


def verdict(family, backend, device, instruction_set=None):
    if reason := selection.obstacle(backend, device):
        return f"unavailable: {reason}"
    if instruction_set:
        from uqkernels.backends.cpu import native

        native.instruction_set, native.kernels = instruction_set, native.INSTRUCTION_SETS[instruction_set]
    try:
        trust.self_test(family, backend, torch.empty(0, device=device).device)
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return "ok"


def verdicts(jobs):
    """Each job with its verdict, as it ends. A bad access on a GPU spoils a process, so none is reused."""
    is_shared = not torch.cuda.is_available()
    with ProcessPoolExecutor(
        os.cpu_count(), get_context("spawn"), **({} if is_shared else {"max_tasks_per_child": 1})
    ) as pool:
        futures = {pool.submit(verdict, *job): job for job in jobs}
        for future in as_completed(futures):
            error = future.exception()
            yield futures[future], f"FAILED: {error!r}" if error else future.result()
