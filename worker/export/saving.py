"""Writes a folder that starts an engine by itself: weights, configuration and tokenizer."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from hotloop.kernels.operands import FP8
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.extend import SaveWeights, manifest_path
from hotloop.worker import checkpoint, fp8
from hotloop.worker.export import manifest, tensorized
from hotloop.worker.export.manifest import Entry, Layout, Manifest
from hotloop.worker.models.base import CausalLM

_DEFAULT_SIZE = 2**32
"""Of a file, all of which passes through the host's memory at once."""
_UNFINISHED = ".unfinished"
_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", FP8: fp8.STORED_TYPE}
_TOKENIZER_FILE = re.compile(r"(additional_chat_templates/)?\w[\w .-]*")


def save(model: CausalLM, config: EngineConfig, order: SaveWeights, layout: Layout) -> None:
    _check(order)
    folder = Path(order.folder)
    texts = order.tokenizer_files | checkpoint.json_files(config.model, config.dtype)
    last = (manifest_path(folder, {}, layout.rank).name, "config.json")
    try:
        with _staged(folder, last) as staging:
            for name, content in texts.items():
                (staging / name).parent.mkdir(exist_ok=True)
                (staging / name).write_bytes(content)
            files = dict(_write_weights(_tensors(model), order, layout, staging))
            whole = Manifest(manifest.VERSION, order.format, *layout, files)
            (staging / last[0]).write_text(json.dumps(msgspec.to_builtins(whole)) + "\n")
    except (OSError, SafetensorError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(f"cannot save to {folder}: {error}") from None


def _check(order: SaveWeights) -> None:
    if not os.path.isabs(order.folder) or "\0" in order.folder:
        raise InvalidRequestError("path", f"must be an absolute path, got {order.folder!r}")
    if order.max_size is not None and order.max_size < 1:
        raise InvalidRequestError("max_size", f"must be at least 1, got {order.max_size}")
    if order.format == "tensorizer":
        tensorized.library()
        field, wanted, fits = "tensorizer_uri", "ends in .tensors", r"[^/\0{}]+\.tensors"
    else:
        field, wanted = "pattern", "has {rank} and {part}, and ends in .safetensors"
        fits = r"(?=.*\{rank\})(?=.*\{part\})([^/\0{}]|\{rank\}|\{part\})+\.safetensors"
    if not re.fullmatch(fits, order.pattern):
        raise InvalidRequestError(field, f"needs a file name that {wanted}, not {order.pattern!r}")
    for name in order.tokenizer_files:
        if not _TOKENIZER_FILE.fullmatch(name):
            raise InvalidRequestError("tokenizer_files", f"{name!r} is not a tokenizer's file")


def _tensors(model: CausalLM) -> dict[str, Tensor]:
    """Under the checkpoint's names, which outlast changes to how the layers are fused."""
    tensors = {}
    for slot in model.slots():
        tensors[slot.name] = slot.values.T if slot.transposed else slot.values
        if slot.scales is not None:
            tensors[f"{slot.name}_scale"] = slot.scales.T
    return tensors


def _write_weights(
    tensors: dict[str, Tensor], order: SaveWeights, layout: Layout, folder: Path
) -> Iterator[tuple[str, manifest.File]]:
    is_split = order.format == "sharded_state"
    parts = _split(tensors, order.max_size or _DEFAULT_SIZE) if is_split else [tensors]
    for index, part in enumerate(parts):
        path = folder / order.pattern.format(rank=layout.rank, part=index)
        if is_split:  # copies, since safetensors refuses views of one allocation
            save_file({name: _on_host(each) for name, each in part.items()}, path, {"format": "pt"})
            shutil.copymode(folder / "config.json", path)  # safetensors ignores the umask
        else:
            tensorized.write(path, part)
        entries = {name: Entry(_TYPES[t.dtype], tuple(t.shape)) for name, t in part.items()}
        yield path.name, manifest.File(path.stat().st_size, manifest.checksums(path), entries)


def _on_host(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)


def _split(tensors: dict[str, Tensor], max_size: int) -> list[dict[str, Tensor]]:
    """A tensor that is larger than `max_size` gets a part to itself."""
    parts: list[dict[str, Tensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            parts.append({})
            room = max_size
        parts[-1][name] = tensor
        room -= tensor.nbytes
    return parts


@contextlib.contextmanager
def _staged(folder: Path, last: tuple[str, ...]) -> Iterator[Path]:
    """Yields a folder whose files move up into `folder` once they are all on the disk.

    Those named in `last` move last. `folder` itself is not renamed, as it may be a mount point.
    """
    existed, staging = folder.exists(), folder / _UNFINISHED
    if existed and (found := sorted(os.listdir(folder))):
        what = "an unfinished save" if _UNFINISHED in found else found[0]
        raise FileExistsError(f"it holds {what}, and nothing is overwritten; name an empty folder")
    staging.mkdir(parents=True)  # of two saves that race, one fails here
    moved = []
    try:
        yield staging
        for path in staging.rglob("*"):
            _sync(path)
        for name in (*sorted(set(os.listdir(staging)) - set(last)), *last):
            moved.append((staging / name).rename(folder / name))
        staging.rmdir()
        _sync(folder)
    except BaseException:
        with contextlib.suppress(OSError):
            staging.mkdir(exist_ok=True)
            for path in reversed(moved):
                path.rename(staging / path.name)
            shutil.rmtree(staging)
            if not existed:
                folder.rmdir()
        raise


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
