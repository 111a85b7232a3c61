"""Other names for a model's tensors, under which one tensor may hold those of many slots."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from hotloop.protocol.errors import CheckpointError
from hotloop.worker.models.layers import Loadable

if TYPE_CHECKING:
    from hotloop.worker.tensor_files import Stored

Index = tuple[int | slice, ...]


class Alias(NamedTuple):
    """It describes the whole model's tensor, whatever part of it this rank holds."""

    shape: tuple[int, ...]
    parts: dict[str, Index]
    """By the name of a slot, where in this tensor that one is."""


class Aliased(Loadable):
    def aliases(self) -> Iterator[tuple[str, Alias]]:
        raise NotImplementedError


def aliases_of(model: nn.Module) -> dict[str, Alias]:
    parts = (part for part in model.modules() if isinstance(part, Aliased))
    return {name: alias for part in parts for name, alias in part.aliases()}


def resolve(model: nn.Module, tensors: dict[str, "Stored"]) -> dict[str, "Stored"]:
    """A checkpoint's tensors under the names of the model's slots. This reads none of them."""
    resolved = dict(tensors)
    for name, alias in aliases_of(model).items():
        if (stored := resolved.pop(name, None)) is None:
            continue
        if stored.shape != alias.shape:
            raise CheckpointError(
                f"{stored} has shape {list(stored.shape)}, "
                f"but config.json implies {list(alias.shape)}"
            )
        for slot, index in alias.parts.items():
            if slot in resolved:
                raise CheckpointError(f"a tensor is stored twice: {resolved[slot]}, and {stored}")
            part = _Part(stored.handle, index)
            resolved[slot] = stored._replace(shape=_shape_at(alias.shape, index), handle=part)
    return resolved


def _shape_at(shape: tuple[int, ...], index: Index) -> tuple[int, ...]:
    cut = (range(size)[at] for size, at in zip(shape, index, strict=False))
    return (*(len(each) for each in cut if isinstance(each, range)), *shape[len(index) :])


class _Part(NamedTuple):
    """Stands for an open file. Its tensors map the file, so only what is used of them is read."""

    file: Any
    at: Index

    def get_tensor(self, key: str) -> Tensor:
        return self.file.get_tensor(key)[self.at]

    def get_slice(self, key: str) -> Tensor:
        return self.get_tensor(key)
