"""A drafter's weight files. Many are published in torch's format rather than as safetensors."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.protocol.args import EngineArgs, LoadFormat
from hotloop.protocol.errors import CheckpointError
from hotloop.worker import checkpoint
from hotloop.worker.speculation.models.base import Tensors
from hotloop.worker.tensor_files import Stored, list_tensors

_TORCH_FILES = ("pytorch_model.bin", "medusa_lm_head.pt")
_FILES = (checkpoint.SINGLE_FILE, "medusa_lm_head.safetensors", *_TORCH_FILES)
_PREFIXES = ("model.", "transformer.", "speculator.", "medusa_heads.", "medusa_head.")
_TYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
}


class _Held(NamedTuple):
    tensor: Tensor

    def get_tensor(self, key: str) -> Tensor:
        return self.tensor

    def get_slice(self, key: str) -> Tensor:
        return self.tensor


def held(key: str, file: str, tensor: Tensor) -> Stored:
    """A tensor that is in memory already, or mapped."""
    dtype = _TYPES.get(tensor.dtype, str(tensor.dtype))
    return Stored(key, file, dtype, tuple(tensor.shape), _Held(tensor.detach()))


def fetch(args: EngineArgs, folder: Path, report: Callable[[str], None]) -> Path:
    """Download the weights of a Hub model, in the first format that it has."""
    index = checkpoint.read_index(folder)
    choices = [sorted(set(index.values()))] if index else [[file] for file in _FILES]

    def complete() -> bool:
        return any(all((folder / file).exists() for file in files) for files in choices)

    if not complete():
        report(f"Fetching the weights of {args.model}")
    for files in choices:
        if not complete():
            folder = checkpoint.download(args, files)
    return folder


def read_tensors(folder: Path, load_format: LoadFormat) -> Tensors:
    """Every tensor, by its name without the prefix that a wrapping module gave it."""
    if checkpoint.read_index(folder) or any(folder.glob("*.safetensors")):
        found = list(list_tensors(folder, "").values())
    elif paths := [folder / file for file in _TORCH_FILES if (folder / file).exists()]:
        if load_format == "safetensors":
            raise CheckpointError(f"load_format='safetensors' rules out {paths[0]}; use 'auto'")
        found = _read_torch_file(paths[0])
    else:
        raise CheckpointError(f"{folder} has no safetensors file, nor {' or '.join(_TORCH_FILES)}")
    tensors: Tensors = {}
    for stored in found:
        name = stored.key.removeprefix(next(filter(stored.key.startswith, _PREFIXES), ""))
        if (other := tensors.setdefault(name, stored)) is not stored:
            raise CheckpointError(f"a tensor is stored twice: {other}, and {stored}")
    return tensors


def _read_torch_file(path: Path) -> list[Stored]:
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged file can fail in any way
        raise CheckpointError(
            f"cannot read {path}: it is damaged, or holds objects other than tensors, which are "
            f"never loaded ({type(error).__name__})"
        ) from None
    if not isinstance(content, dict) or not all(
        isinstance(key, str) and isinstance(value, Tensor) for key, value in content.items()
    ):
        raise CheckpointError(f"{path} must hold a dictionary of tensors by name")
    return [held(key, path.name, tensor) for key, tensor in content.items()]
