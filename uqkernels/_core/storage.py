"""The file format: safetensors, whose metadata holds a version and the tensors' layout as JSON."""

import json
import os
import shutil
import stat
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

VERSION = 4  # migrations.py reads the older ones.
_REFERENCE = "$tensor"
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH

PathLike = str | os.PathLike[str]


def write(path: PathLike, kind: str, state: Mapping[str, Any]) -> None:
    """Saves `state`: JSON values and tensors, nested in any way.

    The file is replaced whole or not at all, unless only writing into it can keep its owner.
    """
    target = _destination(path)
    tensors: dict[str, Tensor] = {}

    def reference(x: Tensor) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = x.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        return {_REFERENCE: key}

    layout = json.dumps(state, default=reference)
    metadata = {"uqkernels": str(VERSION), "kind": kind, "state": layout, "crc32": _checksum(layout, tensors)}
    try:
        with tempfile.TemporaryDirectory(prefix=".uqkernels-", dir=target.parent) as folder:
            draft = Path(folder, "draft")
            save_file(tensors, draft, metadata)
            _put(draft, target)
    except OSError as error:  # It names a draft, which the caller has never heard of.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    except SafetensorError as error:
        raise OSError(f"{path} could not be written: {error}") from error


def _destination(path: PathLike) -> Path:
    """The file to write, behind any links. A rename would replace a read-only one, so that is checked."""
    _check_is_file(path)
    target = Path(path).resolve()
    if not target.parent.exists():
        raise FileNotFoundError(f"{path} cannot be saved: there is no folder {target.parent}. Make it first.")
    # The system lets root write to any file, but one that nobody else may write to was protected on purpose.
    if target.exists() and not (target.stat().st_mode & _WRITABLE and os.access(target, os.W_OK)):
        raise PermissionError(f"{path} is read-only. Make it writable, or save under another name.")
    return target


def _put(draft: Path, target: Path) -> None:
    """Gives `target` the contents of `draft`, and leaves it its owner, group and permissions."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    # safetensors makes files that only their owner can read, so a new one takes after an ordinary file.
    like = target
    if not target.exists():
        like = draft.with_name("ordinary")
        like.touch()
    old, new = like.stat(), draft.stat()
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        try:
            os.chown(draft, old.st_uid, old.st_gid)
        except OSError:  # Only root can give a file away. Others keep its owner by writing into it.
            shutil.copyfile(draft, target)
            return
    shutil.copystat(like, draft)  # Unlike `copymode`, this also copies access control lists.
    draft.touch()
    draft.replace(target)


def _check_is_file(path: PathLike) -> None:
    if os.path.isdir(path) or os.fspath(path).endswith(("/", os.sep)):
        example = os.path.join(path, "name.safetensors")
        raise IsADirectoryError(f"{path} is a folder. Pass the path of a file, such as {example}.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise OSError(f"{path} is a device, a pipe or a socket. Pass the path of an ordinary file.")


def read(path: PathLike, kind: str) -> dict[str, Any]:
    """What `write` was given, with its tensors on the CPU and its tuples as lists."""
    _check_is_file(path)
    Path(path).open("rb").close()  # safetensors reports any file that it cannot open as missing.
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
        if x.numel():
            crc = zlib.crc32(x.flatten().view(torch.uint8).numpy().data, crc)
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
