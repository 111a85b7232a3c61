"""Turns the fields of a dataclass of arguments into command-line flags."""

import argparse
import dataclasses
import json
import re
import types
import typing
from fractions import Fraction
from typing import Any, Literal

_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
}
_SIZES = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def add_flag(
    group: argparse._ArgumentGroup, field: dataclasses.Field[Any], kind: Any, usual: Any, **how: Any
) -> None:
    """usual: the field's default. how: further arguments for argparse."""
    text = field.metadata["help"] + ("" if usual is None else f" Default: {usual}.")
    how = _how_to_parse(kind) | ({"type": _size} if field.name in _SIZES else {}) | how
    names = (flag_of(field.name), *_SHORT_FLAGS.get(field.name, ()))
    group.add_argument(*names, **{"default": usual, "help": text.replace("%", "%%")} | how)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def choices_of(kind: Any) -> list[Any]:
    """The values that an argument of this type takes, if they can be listed."""
    if typing.get_origin(kind) is Literal:
        return list(typing.get_args(kind))
    if typing.get_origin(kind) is typing.Union:
        return choices_of(typing.get_args(kind)[0])
    return []


def _how_to_parse(kind: Any) -> dict[str, Any]:
    if choices := choices_of(kind):
        return {"type": type(choices[0]), "choices": choices}
    # The first argument of `X | None` and of `Annotated[X, ...]` is X.
    while typing.get_origin(kind) in (typing.Union, types.UnionType, typing.Annotated):
        kind = typing.get_args(kind)[0]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if kind in (int, float):
        return {"type": kind, "metavar": "N"}
    if kind in (str, types.NoneType):
        return {"metavar": "TEXT"}
    if typing.get_origin(kind) is list:
        return _how_to_parse(typing.get_args(kind)[0]) | {"nargs": "+"}
    return {"type": parse_json, "metavar": "JSON"}


def _size(text: str) -> int:
    if text == "auto":
        return -1
    if not (found := re.fullmatch(r"(-?\d+)|(\d+(?:\.\d+)?)([kmgKMG])", text)):
        raise argparse.ArgumentTypeError(f"must be a number such as 4096, 4k or 4K, got {text!r}")
    return int(found[1] or Fraction(found[2]) * _MULTIPLES[found[3]])


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
