"""A checkpoint's safetensors files, as one collection of named tensors."""

from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from torch import Tensor

from hotloop.protocol.errors import CheckpointError
from hotloop.worker.checkpoint import INDEX_FILE, SINGLE_FILE, read_index
from hotloop.worker.models.slots import Slot


class Stored(NamedTuple):
    key: str
    """The name as the file spells it."""
    file: str
    dtype: str
    """In safetensors' terms, such as BF16 or F8_E4M3."""
    shape: tuple[int, ...]
    handle: Any
    """Has `get_tensor(key)` and `get_slice(key)`, which several threads may call at once."""
    is_piece: bool = False
    """One of several ranks saved it, and it is only what that rank held."""

    def read(self) -> Tensor:
        return self.handle.get_tensor(self.key)

    def read_for(self, slot: Slot) -> Tensor:
        """Only the slot's piece, laid out as its values are."""
        return slot.piece(self.handle.get_slice(self.key) if slot.cut else self.read())

    def __str__(self) -> str:
        return f"{self.key} in {self.file}"


def list_tensors(folder: Path, prefix: str) -> dict[str, Stored]:
    """Every tensor by its name without `prefix`, which base models are saved without."""
    tensors: dict[str, Stored] = {}
    for path in _files(folder):
        handle = open_file(path)
        for key in handle.keys():  # noqa: SIM118 (not a dict)
            header = handle.get_slice(key)
            stored = Stored(key, path.name, header.get_dtype(), tuple(header.get_shape()), handle)
            if (other := tensors.setdefault(key.removeprefix(prefix), stored)) is not stored:
                raise CheckpointError(f"a tensor is stored twice: {other}, and {stored}")
    return tensors


def open_file(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from None


def _files(folder: Path) -> list[Path]:
    """As in transformers, a single file comes before an index, and stray files are not read."""
    if (folder / SINGLE_FILE).exists():
        return [folder / SINGLE_FILE]
    if index := read_index(folder):
        return [folder / file for file in sorted(set(index.values()))]
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise CheckpointError(
        f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Only safetensors weights are "
        "read; transformers' save_pretrained converts other formats"
    )
