"""Serves the built extension, whose path is the argument, with the instruction set that it picks."""

import ctypes
import importlib.util
import itertools
import struct
import sys

native = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location("_C", sys.argv[1]))
spec.loader.exec_module(native)
instruction_set, kernels = next(iter(native.INSTRUCTION_SETS.items()))
read, out = sys.stdin.buffer.read, sys.stdout.buffer
out.write(struct.pack("32s", instruction_set.encode()))
out.flush()


def argument(headers):
    integer, real, address, dtype = next(headers)
    if dtype == -2:  # A struct.
        return tuple(argument(headers) for _ in range(integer))
    return (address, dtype) if dtype >= 0 else address or integer or real or 0


while name := read(32).rstrip(b"\0").decode():
    headers, memories = [], []
    for _ in range(*struct.unpack("q", read(8))):
        integer, real, size, dtype = struct.unpack("qdqq", read(32))
        memories.append(ctypes.create_string_buffer(read(size), size))
        address = ctypes.addressof(memories[-1]) if size else 0
        headers.append((integer, real, address, dtype))
    remaining = iter(headers)
    arguments = [argument(itertools.chain([first], remaining)) for first in remaining]
    result = getattr(kernels, name)(*arguments)
    out.writelines([*memories, struct.pack("q", result or 0)])
    out.flush()
