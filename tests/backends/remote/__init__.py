"""Runs the CPU kernels in another process, so that only they, and not torch, need run under qemu.

A server first writes its instruction set's name. A call is the kernel's name, the number of arguments, and
each argument's HEADER and memory. A struct is a header that counts its fields, and then those. The answer is
that memory again, and the kernel's result, or 0 if it has none.
"""

import ctypes
import functools
import struct
import subprocess

import torch

from uqkernels.backends import buffers
from uqkernels.backends.cpu import native

NAME = struct.Struct("32s")
HEADER = struct.Struct("qdqq")  # as an integer, as a float, bytes of memory, and dtype code, -1 or STRUCT
STRUCT = -2


def _extent(x):
    return x.numel() and x.element_size() * (
        1 + sum((n - 1) * s for n, s in zip(x.shape, x.stride(), strict=True))
    )


def _flat(arguments):
    """A tuple of one is an Array, and a longer one a struct."""
    for x in arguments:
        yield x
        if isinstance(x, tuple) and len(x) > 1:
            yield from _flat(x)


class Remote:
    def __init__(self, command):
        self.server = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.instruction_set = self.server.stdout.read(NAME.size).rstrip(b"\0").decode()

    def __getattr__(self, name):
        return functools.partial(self.call, name)

    def call(self, name, *arguments):
        arguments = list(_flat(arguments))
        message, sent = [NAME.pack(name.encode()), struct.pack("q", len(arguments))], []
        for x in arguments:
            if isinstance(x, tuple) and len(x) > 1:
                header = len(x), 0, 0, STRUCT
            elif isinstance(x, tuple):
                header = 0, 0, 0 if x[0] is None else _extent(x[0]), buffers.arrays(x[0])[0][1]
                x = x[0]
            elif isinstance(x, torch.Tensor):  # An address.
                header = 0, 0, _extent(x), -1
            else:
                header = 0 if isinstance(x, float) else x or 0, x or 0, 0, -1
            message.append(HEADER.pack(*header))
            if header[2]:
                sent.append((x.data_ptr(), ctypes.string_at(x.data_ptr(), header[2])))
                message.append(sent[-1][1])
        self.server.stdin.write(b"".join(message))
        self.server.stdin.flush()
        for address, before in sent:
            after = self.server.stdout.read(len(before))
            assert len(after) == len(before), f"the server ended with status {self.server.wait()} in {name}"
            if after != before:
                ctypes.memmove(address, after, len(after))
        return struct.unpack("q", self.server.stdout.read(8))[0]


def install(command):
    native.kernels = remote = Remote(command)
    native.INSTRUCTION_SETS = {remote.instruction_set: remote}
    native.arrays = lambda *tensors: [(x,) for x in tensors]
    native.EXTENSION.INT8.clear()  # Those would run here, and not there.
    native.address = lambda x: x
