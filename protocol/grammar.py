"""The constraint on a request's output: as a caller gives it, and as it travels to the core."""

import re
from dataclasses import dataclass
from typing import Any

import msgspec

from hotloop.protocol import validate

_LONGEST_COMPLAINT = 400


@dataclass
class StructuredOutputsParams:
    """The form that the output must take. Give exactly one of the first five."""

    json: Any = None
    """A JSON schema: a dict, its JSON text, or a pydantic model or type adapter."""
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    """In llguidance's dialect of Lark, or in GBNF."""
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    """Close each object that lists its properties and is silent about others."""
    whitespace_pattern: str | None = None
    """A regex for the whitespace that may stand between two tokens of JSON."""
    structural_tag: str | None = None
    """Not supported."""

    def __post_init__(self) -> None:
        validate.check_structured_outputs(self)


class Grammar(msgspec.Struct, frozen=True):
    text: str
    """A grammar in llguidance's dialect of Lark."""


def complaint(error: str) -> str:
    """An llguidance error on one line, without its listings of the grammar and of its own state."""
    cause = re.split(r"\n *\d+ \| |\n<state>|\n<backtrace>|; following special tokens", error)[0]
    text = " ".join(line.strip() for line in cause.splitlines() if line.strip(" ^"))
    if len(text) <= _LONGEST_COMPLAINT:
        return text
    return f"{text[: _LONGEST_COMPLAINT // 2]} ... {text[-_LONGEST_COMPLAINT // 2 :]}"
