"""The file format: safetensors, whose metadata holds a version and the tensors' layout as JSON."""

import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

VERSION = 1
_REFERENCE = "$tensor"

PathLike = str | os.PathLike[str]


def write(path: PathLike, kind: str, state: Mapping[str, Any]) -> None:
    """Saves `state`: JSON values and tensors, nested in any way. The file is replaced whole or not at all."""
    tensors: dict[str, Tensor] = {}

    def reference(x: Tensor) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {_REFERENCE: key}

    layout = json.dumps(state, default=reference)
    metadata = {"uqkernels": str(VERSION), "kind": kind, "state": layout, "crc32": _checksum(layout, tensors)}
    target = Path(path).resolve()
    with tempfile.TemporaryDirectory(prefix=".uqkernels-", dir=target.parent) as folder:
        draft, ordinary = Path(folder, "draft"), Path(folder, "ordinary")
        save_file(tensors, draft, metadata)
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        # safetensors makes files that only their owner can read.
        ordinary.touch()
        shutil.copymode(target if target.exists() else ordinary, draft)
        draft.replace(target)


def read(path: PathLike, kind: str) -> dict[str, Any]:
    """What `write` was given, with its tensors on the CPU and its tuples as lists."""
    try:
        with safe_open(path, "pt") as file, torch.inference_mode(False), torch.device("cpu"):
            metadata = file.metadata() or {}
            _check(path, metadata, kind)
            # Copies, as the originals may map a file that is later overwritten.
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
        layout = metadata["state"]
        if "crc32" in metadata and metadata["crc32"] != _checksum(layout, tensors):
            raise ValueError(f"{path} is damaged or was edited: its checksum does not match")
        return json.loads(layout, object_hook=lambda x: tensors[x[_REFERENCE]] if _REFERENCE in x else x)
    except (SafetensorError, json.JSONDecodeError, KeyError) as error:
        raise ValueError(f"{path} is truncated, damaged or not a safetensors file: {error}") from error


def _checksum(layout: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(layout.encode())
    for key, x in sorted(tensors.items()):
        crc = zlib.crc32(f"{key} {x.dtype} {list(x.shape)}".encode(), crc)
        crc = zlib.crc32(x.flatten().view(torch.uint8).numpy().data, crc) if x.numel() else crc
    return str(crc)


def _check(path: PathLike, metadata: Mapping[str, str], kind: str) -> None:
    version = metadata.get("uqkernels", "")
    if not version.isdecimal():
        raise ValueError(f"{path} was not saved by uqkernels")
    if int(version) > VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this release reads up to {VERSION}. Upgrade uqkernels."
        )
    if metadata["kind"] != kind:
        raise ValueError(f"{path} holds a {metadata['kind']}, not a {kind}")
