"""The file that makes a rank's saved weights whole: their version, layout and checksums."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec

from hotloop.protocol.errors import CheckpointError
from hotloop.protocol.extend import ExportFormat
from hotloop.worker.checkpoint import read_json
from hotloop.worker.models.base import parse

VERSION = 1
_PIECE = 2**26
"""Bytes to a checksum, so that threads can share a file. It is part of the format."""
_READERS = 8


class Layout(NamedTuple):
    """Which share of the model a worker holds."""

    rank: int = 0
    world_size: int = 1


class Entry(msgspec.Struct, array_like=True):
    dtype: str
    """In safetensors' terms."""
    shape: tuple[int, ...]


class File(msgspec.Struct):
    size: int
    crc32: list[int]
    tensors: dict[str, Entry]


class Manifest(msgspec.Struct):
    version: int
    format: ExportFormat
    rank: int
    world_size: int
    files: dict[str, File]


def read(path: Path, layout: Layout) -> Manifest:
    content = read_json(path)
    if content.get("version") != VERSION:
        raise CheckpointError(
            f"{path} has version {content.get('version')!r}, but this Hotloop reads {VERSION}"
        )
    manifest = parse(content, Manifest, str(path))
    if (manifest.rank, manifest.world_size) != layout:
        raise CheckpointError(
            f"{path} was saved by rank {manifest.rank} of {manifest.world_size}, but this is "
            f"rank {layout.rank} of {layout.world_size}; use the same tensor_parallel_size"
        )
    for name in manifest.files:
        if name != os.path.basename(name) or "\0" in name:
            raise CheckpointError(f"{path} names {name!r}, which is outside its folder")
    return manifest


def verify(path: Path, expected: File) -> None:
    try:
        if (size := path.stat().st_size) != expected.size:
            raise CheckpointError(f"{path} is damaged: it has {size} bytes, not {expected.size}")
        if checksums(path) != expected.crc32:
            raise CheckpointError(f"{path} is damaged: it is not what was saved, by its checksum")
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None


def checksums(path: Path) -> list[int]:
    with path.open("rb") as file, ThreadPoolExecutor(_READERS) as pool:
        starts = range(0, path.stat().st_size, _PIECE)
        return list(pool.map(lambda at: zlib.crc32(os.pread(file.fileno(), _PIECE, at)), starts))
