"""Images and audio on their way to a model's encoder, and what a model takes of them."""

import hashlib
import math
from typing import Any

import msgspec
import numpy as np

from hotloop.protocol.codec import Message
from hotloop.protocol.errors import InvalidRequestError

FIELD = "multi_modal_data"


class MediaSpec(msgspec.Struct, frozen=True, kw_only=True):
    """What a model's encoder takes. It turns each item into rows as wide as a hidden state."""

    modality: str
    dtype: str
    """As numpy spells it."""
    shape: tuple[int, ...]
    """Of an item's data. A 0 stands for any multiple of `cell`."""
    most_rows: int
    """The rows of the largest item, and of every item if `shape` has no 0."""
    cell: int = 1
    """Otherwise an item has a row for each cell of this side."""
    token_id: int | None = None
    """The placeholder that a row takes the place of. Without one, a request has exactly one item,
    which fills no tokens."""
    channels: int = 0
    """The length of an item's `scale` and `shift`."""
    files: dict[str, dict[str, Any]] = {}
    """By name, the checkpoint's JSON files that say how to prepare an item."""

    def grid_of(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        free = [n // self.cell for n, fixed in zip(shape, self.shape, strict=True) if not fixed]
        return tuple(free) or (self.most_rows,)

    def rows_of(self, item: "MediaItem") -> int:
        return math.prod(self.grid_of(item.data.shape))


class MediaItem(msgspec.Struct, frozen=True, omit_defaults=True, weakref=True):
    """What the encoder takes at once: an image, a tile of one, or a clip."""

    digest: bytes
    """`digest_of` the rest. It keys the encoder's cache and the prefix cache."""
    data: np.ndarray
    scale: tuple[float, ...] = ()
    shift: tuple[float, ...] = ()
    """The encoder reads `data * scale + shift`, so that pixels can travel as bytes."""
    start: int = 0
    length: int = 0
    """It fills the prompt's tokens from `start` on, or with a length of 0 bears on them all."""


class ResetMediaCache(Message):
    """Forget the encoder's outputs."""


class Encode(msgspec.Struct, array_like=True):
    item: MediaItem
    rows: np.ndarray
    """int32: the rows of the encoder's cache that its output goes to."""


class Fill(msgspec.Struct, array_like=True):
    """These rows of the encoder's cache replace an entry's tokens, from its `offset`th on.

    For an item that fills no tokens they are all of its rows, in the step that its request joins.
    """

    entry: int
    offset: int
    rows: np.ndarray


def make_item(
    data: np.ndarray, scale: tuple[float, ...] = (), shift: tuple[float, ...] = ()
) -> MediaItem:
    item = MediaItem(b"", np.ascontiguousarray(data), scale, shift)
    return msgspec.structs.replace(item, digest=digest_of(item))


def digest_of(item: MediaItem) -> bytes:
    header = (item.data.dtype.str, item.data.shape, item.scale, item.shift)
    digest = hashlib.sha256(repr(header).encode())
    digest.update(item.data.data)
    return digest.digest()


def marks(items: list[MediaItem], start: int, end: int) -> bytes:
    """What the key of these tokens must cover beside their ids. Keys chain, so once is enough."""
    return b"".join(x.start.to_bytes(4) + x.digest for x in items if start <= x.start < end)


def check_media(items: list[MediaItem], prompt: np.ndarray, spec: MediaSpec | None) -> None:
    """All but the digests. prompt: without the tokens that an earlier engine generated."""
    if spec is None:
        if items:
            raise InvalidRequestError(FIELD, "this model takes only text")
        return
    if spec.token_id is None and [(x.start, x.length) for x in items] != [(0, 0)]:
        problem = f"this model needs exactly one {spec.modality} item, got {len(items)}"
        raise InvalidRequestError(FIELD, problem)
    for item in items:
        _check_data(item, spec)
    if spec.token_id is not None:
        _check_places(items, prompt, spec)


def _check_data(item: MediaItem, spec: MediaSpec) -> None:
    data = item.data
    fits = data.dtype.str == spec.dtype and data.ndim == len(spec.shape)
    if not fits or not all(
        n == fixed if fixed else n and not n % spec.cell
        for n, fixed in zip(data.shape, spec.shape, strict=True)
    ):
        wanted = ", ".join(str(n or f"a multiple of {spec.cell}") for n in spec.shape)
        problem = f"must be {np.dtype(spec.dtype)} [{wanted}], got {data.dtype} {list(data.shape)}"
    elif (rows := spec.rows_of(item)) > spec.most_rows:
        problem = f"takes {rows} tokens; this engine's limit is {spec.most_rows}"
    elif (len(item.scale), len(item.shift)) != (spec.channels, spec.channels):
        problem = f"needs {spec.channels} scales and shifts"
    elif not all(map(math.isfinite, (*item.scale, *item.shift))) or (
        data.dtype.kind == "f" and not np.isfinite(data).all()
    ):
        problem = "holds a value that is not a finite number"
    else:
        return
    raise InvalidRequestError(FIELD, f"an {spec.modality} item {problem}")


def _check_places(items: list[MediaItem], prompt: np.ndarray, spec: MediaSpec) -> None:
    is_placeholder, end = prompt == spec.token_id, 0
    for item in items:
        rows, in_order = spec.rows_of(item), end <= item.start < len(prompt)
        end = item.start + rows
        if not in_order or item.length != rows or is_placeholder[item.start : end].sum() != rows:
            raise InvalidRequestError(
                FIELD,
                f"the {spec.modality} item at token {item.start} needs {rows} placeholders "
                f"(token id {spec.token_id}) of its own there, after those of the item before it",
            )
    if spare := int(is_placeholder.sum()) - sum(item.length for item in items):
        raise InvalidRequestError(
            "prompt",
            f"has {spare} {spec.modality} placeholders (token id {spec.token_id}) "
            f"that no {spec.modality} fills",
        )
