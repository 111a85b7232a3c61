"""Command-line flags for engine arguments and sampling options."""

import argparse
import dataclasses
from typing import Any

from hotloop.protocol.args import EngineArgs, argument_types
from hotloop.protocol.flags import add_flag, flag_of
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
        shown = defaults.get(field.name, field.default)
        add_flag(group, field, argument_types()[field.name], shown, default=argparse.SUPPRESS)


def engine_args(options: argparse.Namespace) -> EngineArgs:
    return EngineArgs(**options.engine_defaults | _given(options, argument_types()))


def add_sampling_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "The defaults are the checkpoint's own.")
    for name, settings in _SAMPLING_FLAGS.items():
        group.add_argument(flag_of(name), default=argparse.SUPPRESS, **settings)


def sampling_params(options: argparse.Namespace, defaults: dict[str, Any]) -> SamplingParams:
    return SamplingParams(**defaults | _given(options, _SAMPLING_FLAGS))


def _given(options: argparse.Namespace, names: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in vars(options).items() if name in names}
