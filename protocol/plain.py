"""Plain data of any shape as a typed field: MessagePack, with arrays and tensors as raw frames."""

import importlib
import sys
from typing import Any

import msgspec
import numpy as np

from hotloop.protocol.errors import ProtocolError

_DEEPEST = 64
_SCALARS = (type(None), bool, float, str, bytes)
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_ARRAY_KINDS = "biufcSU"
_PLAIN = "None, numbers, text, bytes, lists, tuples, sets, dicts, arrays, tensors and dtypes"


class Packed(msgspec.Struct):
    tree: bytes
    """A scalar, or a list of a kind's name and its parts."""
    buffers: list[np.ndarray] = []
    """uint8: the contents of the arrays and tensors."""


def pack(value: object) -> Packed:
    """A copy of `value`. Raises `TypeError` or `ValueError` if it is not plain data."""
    buffers: list[np.ndarray] = []
    return Packed(msgspec.msgpack.encode(_tree(value, buffers, _DEEPEST)), buffers)


def unpack(packed: Packed) -> Any:
    """Tensors arrive on the CPU. Only they, and torch's dtypes, make this import torch."""
    try:
        return _value(msgspec.msgpack.decode(packed.tree), packed.buffers)
    except Exception as bad:  # msgspec, numpy and torch each raise their own
        raise ProtocolError(f"malformed plain data: {bad}") from None


def _tree(value: Any, buffers: list[np.ndarray], depth: int) -> Any:
    if not depth:
        raise ValueError(f"it contains itself, or nests more than {_DEEPEST} levels deep")
    if isinstance(value, np.generic) and value.dtype.kind in _ARRAY_KINDS:
        value = value.item()
    if type(value) in _SCALARS:
        return value
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**64 else ["int", hex(value)]
    if isinstance(value, str):  # a subclass, such as torch.__version__
        return "".join(value)
    if isinstance(value, dict):
        return ["dict", *(_tree(x, buffers, depth - 1) for pair in value.items() for x in pair)]
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return [name, *(_tree(each, buffers, depth - 1) for each in value)]
    if isinstance(value, np.ndarray) and value.dtype.kind in _ARRAY_KINDS:
        buffers.append(np.frombuffer(value.tobytes(), np.uint8))
        return ["array", value.dtype.str, value.shape, len(buffers) - 1]
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.dtype):
        return ["dtype", str(value)]
    if torch and isinstance(value, torch.Tensor):
        copy = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
        copy.view(value.shape).copy_(value.detach())
        buffers.append(copy.view(torch.uint8).numpy())
        return ["tensor", str(value.dtype), tuple(value.shape), len(buffers) - 1]
    raise TypeError(f"a {type(value).__name__} is not plain data, which is {_PLAIN}")


def _value(tree: Any, buffers: list[np.ndarray]) -> Any:
    match tree:
        case [str(kind), *parts] if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](_value(each, buffers) for each in parts)
        case ["dict", *parts]:
            values = [_value(each, buffers) for each in parts]
            return dict(zip(values[::2], values[1::2], strict=True))
        case ["int", str(digits)]:
            return int(digits, 16)
        case ["array", str(dtype), list(shape), int(at)] if np.dtype(dtype).kind in _ARRAY_KINDS:
            return np.frombuffer(buffers[at], dtype).reshape(shape).copy()
        case ["dtype", str(name)]:
            return _torch_dtype(name)
        case ["tensor", str(dtype), list(shape), int(at)]:
            torch = importlib.import_module("torch")
            raw = torch.empty(len(buffers[at]), dtype=torch.uint8, device="cpu")
            raw.numpy()[:] = buffers[at]
            return raw.view(_torch_dtype(dtype)).view(shape)
        case _ if type(tree) in (*_SCALARS, int):
            return tree
    raise ValueError(f"a {type(tree).__name__} is of no known kind")


def _torch_dtype(name: str) -> Any:
    torch = importlib.import_module("torch")
    if not isinstance(dtype := vars(torch).get(name.removeprefix("torch.")), torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype
