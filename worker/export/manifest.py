"""The file that makes a rank's saved weights whole: their version, layout and checksums."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from hotloop.protocol.errors import CheckpointError
from hotloop.protocol.extend import ExportFormat
from hotloop.worker.checkpoint import read_json
from hotloop.worker.models.base import Size, parse

VERSIONS = (1, 2)
"""A whole model is still saved as 1, which has no `Shared`."""
_PIECE = 2**26
"""Bytes to a checksum, so that threads can share a file. It is part of the format."""
_READERS = 8


class Shared(msgspec.Struct, frozen=True):
    """What the manifests of several ranks have in common."""

    save_id: str
    tensor_parallel_size: Size
    layers_by_stage: tuple[int, ...]
    whole_experts: bool


class Entry(msgspec.Struct, array_like=True):
    dtype: str
    """In safetensors' terms."""
    shape: tuple[int, ...]


class File(msgspec.Struct):
    size: int
    crc32: list[int]
    tensors: dict[str, Entry]


class Manifest(msgspec.Struct, omit_defaults=True):
    version: int
    format: ExportFormat
    rank: int
    world_size: int
    files: dict[str, File]
    shared: Shared | None = None


def read(path: Path, rank: int) -> Manifest:
    content = read_json(path)
    if content.get("version") not in VERSIONS:
        raise CheckpointError(
            f"{path} has version {content.get('version')!r}, but this Hotloop reads 1 and 2"
        )
    manifest = parse(content, Manifest, str(path))
    if manifest.rank != rank or (manifest.world_size == 1) != (manifest.shared is None):
        raise CheckpointError(
            f"{path} says that it was saved by rank {manifest.rank} of {manifest.world_size}, "
            "which does not fit its name or the rest of it"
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
