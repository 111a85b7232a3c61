"""Command-line flags for engine arguments and sampling options."""

import argparse
import dataclasses
import json
import re
import types
import typing
from fractions import Fraction
from typing import Any

from hotloop.protocol.args import EngineArgs, argument_types, choices_of
from hotloop.protocol.params import SamplingParams

_SAMPLING_FLAGS: dict[str, dict[str, Any]] = {
    "max_tokens": {"type": int, "help": "The most tokens to generate."},
    "min_tokens": {"type": int, "help": "The fewest tokens to generate."},
    "temperature": {"type": float, "help": "0 always takes the likeliest token."},
    "top_p": {"type": float, "help": "Sample among the tokens that hold this much probability."},
    "top_k": {"type": int, "help": "Sample among this many of the likeliest tokens."},
    "min_p": {"type": float, "help": "Drop tokens below this share of the top probability."},
    "repetition_penalty": {"type": float, "help": "Above 1 discourages tokens seen before."},
    "stop": {"action": "append", "help": "End at this text. May be given several times."},
    "ignore_eos": {"action": "store_true", "help": "Go on past an end-of-sequence token."},
}
_SHORT_FLAGS = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
}
_SIZES = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


def add_engine_flags(
    parser: argparse.ArgumentParser, needs_model: bool = True, **defaults: Any
) -> None:
    """The model as a positional argument, and a flag for every other field of `EngineArgs`."""
    model, *fields = dataclasses.fields(EngineArgs)
    nargs = None if needs_model else "?"
    parser.add_argument("model", metavar="MODEL", nargs=nargs, help=model.metadata["help"])
    parser.set_defaults(engine_defaults=defaults)
    group = parser.add_argument_group("engine")
    for field in fields:
        value = defaults.get(field.name, field.default)
        default = "" if value is None else f" Default: {value}."
        how = _how_to_parse(argument_types()[field.name])
        if field.name in _SIZES:
            how["type"] = _size
        group.add_argument(
            _flag(field.name),
            *_SHORT_FLAGS.get(field.name, ()),
            default=argparse.SUPPRESS,
            help=(field.metadata["help"] + default).replace("%", "%%"),
            **how,
        )


def engine_args(options: argparse.Namespace) -> EngineArgs:
    return EngineArgs(**options.engine_defaults | _given(options, argument_types()))


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "The defaults are the checkpoint's own.")
    for name, settings in _SAMPLING_FLAGS.items():
        group.add_argument(_flag(name), default=argparse.SUPPRESS, **settings)


def sampling_params(options: argparse.Namespace, defaults: dict[str, Any]) -> SamplingParams:
    return SamplingParams(**defaults | _given(options, _SAMPLING_FLAGS))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _given(options: argparse.Namespace, names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name in names}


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
    return {"type": _json, "metavar": "JSON"}


def _size(text: str) -> int:
    if text == "auto":
        return -1
    if not (found := re.fullmatch(r"(-?\d+)|(\d+(?:\.\d+)?)([kmgKMG])", text)):
        raise argparse.ArgumentTypeError(f"must be a number such as 4096, 4k or 4K, got {text!r}")
    return int(found[1] or Fraction(found[2]) * _MULTIPLES[found[3]])


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"not valid JSON: {error}") from None
