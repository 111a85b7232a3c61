"""Writes a folder that starts an engine by itself: weights, configuration and tokenizer."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec
import torch
from msgspec.structs import replace
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from hotloop.kernels.operands import FP8
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.extend import SaveWeights, manifest_path
from hotloop.worker import checkpoint, fp8
from hotloop.worker.export import manifest, tensorized
from hotloop.worker.export.manifest import Entry, Manifest, Shared
from hotloop.worker.export.staging import Staging
from hotloop.worker.models.base import CausalLM
from hotloop.worker.pooling import settings as pooling

_DEFAULT_SIZE = 2**32
"""Of a file, all of which passes through the host's memory at once."""
_TYPES = {torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", FP8: fp8.STORED_TYPE}
_TOKENIZER_FILE = re.compile(r"(additional_chat_templates/)?\w[\w .-]*")


class Saver:
    """One rank's part in each save. The ranks may share a folder, or have one on each machine."""

    def __init__(self, config: EngineConfig) -> None:
        self._config = config
        self._staged: dict[str, Staging] = {}
        """The last save, by its id. It can be dropped even after it was kept."""

    def call(self, model: CausalLM, order: SaveWeights) -> None:
        try:
            if order.step == "write":
                self._write(model, order)
            elif order.step == "keep":
                self._staged[order.id].keep(manifest_path("", {}, model.rank).name, "config.json")
            elif staging := self._staged.pop(order.id, None):
                staging.drop()
        except (OSError, SafetensorError) as error:
            kind = type(error) if isinstance(error, OSError) else OSError
            raise kind(f"cannot save to {order.folder}: {error}") from None

    def _write(self, model: CausalLM, order: SaveWeights) -> None:
        config, parallel, rank = self._config, self._config.parallel, model.rank
        _check(order, parallel.size)
        staging = Staging(Path(order.folder), rank, parallel.size)
        self._staged = {order.id: staging}
        texts = order.tokenizer_files | checkpoint.json_files(config.model, config.dtype)
        texts |= pooling.json_files(config.model)
        for name, content in texts.items():
            (staging.path / name).parent.mkdir(exist_ok=True)
            (staging.path / name).write_bytes(content)
        if order.format == "tensorizer":
            order = replace(order, pattern=tensorized.name_for(order.pattern, rank, parallel.size))
        files = dict(_write_weights(_tensors(model), order, rank, staging.path))
        whole = Manifest(1, order.format, rank, parallel.size, files)
        if parallel.size > 1:
            stages = parallel.stages or (config.model.num_layers,)
            shared = Shared(order.id, parallel.tensor, stages, parallel.expert)
            whole = replace(whole, version=2, shared=shared)
        text = json.dumps(msgspec.to_builtins(whole)) + "\n"
        manifest_path(staging.path, {}, rank).write_text(text)
        staging.sync()


def _check(order: SaveWeights, ranks: int) -> None:
    if not os.path.isabs(order.folder) or "\0" in order.folder:
        raise InvalidRequestError("path", f"must be an absolute path, got {order.folder!r}")
    if order.max_size is not None and order.max_size < 1:
        raise InvalidRequestError("max_size", f"must be at least 1, got {order.max_size}")
    if order.format == "tensorizer":
        tensorized.library()
        field, wanted, fits = "tensorizer_uri", "ends in .tensors", r"[^/\0{}]+\.tensors"
        if ranks > 1:
            wanted += " and has %03d for the rank"
            fits = f"(?=.*{tensorized.RANK_FIELD.pattern}){fits}"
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
    tensors: dict[str, Tensor], order: SaveWeights, rank: int, folder: Path
) -> Iterator[tuple[str, manifest.File]]:
    is_split = order.format == "sharded_state"
    parts = _split(tensors, order.max_size or _DEFAULT_SIZE) if is_split else [tensors]
    for index, part in enumerate(parts):
        path = folder / order.pattern.format(rank=rank, part=index)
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
