"""`SamplingParams.extra_args`: plain data of bounded size, for logits processors to read."""

import math
import reprlib
from typing import Any

import numpy as np

from hotloop.protocol.errors import InvalidRequestError

MAX_SIZE = 2**16
"""Each value counts one, and so does each character of text."""
MAX_DEPTH = 8
_MOST_COPIED = 2**22
"""Each of a request's samples takes a copy to the core."""


def checked_copy(args: object, copies: int = 1) -> dict[str, Any] | None:
    """`args` in built-in types, with tuples and arrays as lists. None if there are none."""
    if args is None:
        return None
    if not isinstance(args, dict) or not all(isinstance(name, str) for name in args):
        raise _refuse("a dict from names to values", args)
    return _Copier(min(MAX_SIZE, _MOST_COPIED // copies)).copy(args, MAX_DEPTH) or None


class _Copier:
    """Counts as it goes, so that it stops early on data that is huge or contains itself."""

    def __init__(self, limit: int) -> None:
        self._limit = self._left = limit

    def copy(self, value: Any, depth: int) -> Any:
        self._left -= 1 + (len(value) if isinstance(value, str) else 0)
        if self._left < (value.size if isinstance(value, np.ndarray) else 0):
            why = "" if self._limit == MAX_SIZE else ", the limit with this n"
            problem = f"holds more than {self._limit} values and characters{why}"
            raise InvalidRequestError("extra_args", problem)
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if not isinstance(value, dict | list | tuple):
            return _scalar(value)
        if not depth:
            raise InvalidRequestError("extra_args", f"nests more than {MAX_DEPTH} levels deep")
        if not isinstance(value, dict):
            return [self.copy(each, depth - 1) for each in value]
        for key in value:
            if not isinstance(key, str | int | np.integer):
                raise _refuse("keyed by text or integers", key)
        return {self.copy(key, 0): self.copy(each, depth - 1) for key, each in value.items()}


def _scalar(value: object) -> object:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int) and -(2**63) <= value < 2**64:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    if isinstance(value, str):
        try:
            return value.encode().decode()
        except UnicodeEncodeError:
            raise _refuse("valid Unicode, without lone surrogates", value) from None
    raise _refuse("made of None, finite 64-bit numbers, text, lists and dicts", value)


def _refuse(expected: str, value: object) -> InvalidRequestError:
    return InvalidRequestError("extra_args", f"must be {expected}, got {reprlib.repr(value)}")
