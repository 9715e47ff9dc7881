"""Counts of a call's arithmetic and memory."""

import itertools

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

from uqkernels.backends.selection import use_backend


def peak_bytes(work):
    work()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    events = [x for x in profiler.profiler.kineto_results.events() if x.name() == "[memory]"]
    return max(itertools.accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))


def stack(width, depth, outputs=1):
    hidden = (x for _ in range(depth) for x in (nn.Linear(width, width), nn.Tanh()))
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


def size(model):
    return sum(x.nbytes for x in model.parameters())


def flops(work):
    in_place = torch.ops.aten.addmm_, torch.ops.aten.baddbmm_
    mapping = dict.fromkeys(in_place, lambda _, a, b, **__: 2 * a.numel() * b[-1])
    with use_backend("reference"), FlopCounterMode(display=False, custom_mapping=mapping) as counter:
        work()
    assert counter.get_total_flops() > 0, "a bound on what the counter cannot see would prove nothing"
    return counter.get_total_flops()
