"""Messages as ZeroMQ frames: one of MessagePack, then the raw bytes of each array in it."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from hotloop.protocol.errors import ProtocolError

T = TypeVar("T")

_ARRAY_TYPES = ("<i4", "<i8", "<f4", "|u1")


class Message(msgspec.Struct, tag=True, omit_defaults=True):
    """Tagged with its class name on the wire."""


class Encoder:
    """Not for use by two threads at once."""

    def __init__(self) -> None:
        self._arrays: list[bytes] = []
        self._frames: dict[int, int] = {}
        """By an array's id, so that the samples of a prompt share one copy of its images."""
        self._encoder = msgspec.msgpack.Encoder(enc_hook=self._set_aside)

    def encode(self, message: object) -> list[bytes]:
        self._arrays, self._frames = [], {}
        return [self._encoder.encode(message), *self._arrays]

    def _set_aside(self, value: object) -> tuple[str, tuple[int, ...], int]:
        if not isinstance(value, np.ndarray) or value.dtype.str not in _ARRAY_TYPES:
            raise TypeError(f"cannot send a {type(value).__name__} to another process")
        if id(value) not in self._frames:
            self._arrays.append(value.tobytes())
            self._frames[id(value)] = len(self._arrays)
        return value.dtype.str, value.shape, self._frames[id(value)]


class Decoder(Generic[T]):
    """Decodes one type or union of types. Not for use by two threads at once."""

    def __init__(self, kind: Any) -> None:
        self._frames: Sequence[bytes] = ()
        self._decoder = msgspec.msgpack.Decoder(kind, dec_hook=self._array)

    def decode(self, frames: Sequence[bytes]) -> T:
        """Raises `ProtocolError` for anything but a well-formed message. Arrays are read-only."""
        self._frames = frames
        try:
            return self._decoder.decode(frames[0])
        except Exception as bad:  # beyond DecodeError: a map as a map's key raises TypeError
            raise ProtocolError(f"malformed message: {bad}") from None
        finally:
            self._frames = ()

    def _array(self, kind: type, description: Any) -> np.ndarray:
        dtype, shape, frame = msgspec.convert(description, tuple[str, list[int], int])
        if dtype not in _ARRAY_TYPES or frame < 1:
            raise ValueError(f"no array of type {dtype!r} in frame {frame}")
        return np.frombuffer(self._frames[frame], dtype).reshape(shape)
