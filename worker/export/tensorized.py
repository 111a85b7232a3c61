"""Files in tensorizer's format. The library is given open files, so it never follows a URI."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hotloop.protocol.errors import ConfigError

RANK_FIELD = re.compile(r"%0\dd")
"""Where a file's name has its rank, as in vLLM."""


def name_for(template: str, rank: int, world_size: int) -> str:
    return RANK_FIELD.sub(lambda field: field[0] % rank, template) if world_size > 1 else template


def library() -> Any:
    try:
        import tensorizer
    except ImportError as error:
        raise ConfigError(
            f"the tensorizer format needs an extra: pip install 'hotloop[tensorizer]' ({error})"
        ) from None
    return tensorizer


def write(path: Path, tensors: dict[str, Tensor]) -> None:
    """One tensor at a time is on the host."""
    tensorizer = library()
    with path.open("wb+") as file:
        writer = tensorizer.TensorSerializer(file)
        try:
            for name, tensor in tensors.items():
                on_host = tensor.contiguous().cpu()
                writer.write_tensor(0, name, tensorizer.TensorType.STATE_DICT, on_host)
        finally:
            writer.close()


class Reader:
    def __init__(self, path: Path) -> None:
        self._path, self._open = path, library().TensorDeserializer

    def get_tensor(self, key: str) -> Tensor:
        # A deserializer serves one thread, and keeps all that it has read. So each read has one.
        with self._path.open("rb") as file:
            options = {"device": torch.device("cpu"), "lazy_load": True, "num_readers": 1}
            with self._open(file, **options) as tensors:
                return tensors[key].detach()

    get_slice = get_tensor
