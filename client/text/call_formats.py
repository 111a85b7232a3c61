"""How each family of models writes a tool call. Grammars and parsers are built from these facts."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

Pattern = tuple[str, ...]
"""Pieces of text in order, with optional whitespace before each."""


@dataclass(frozen=True)
class CallFormat:
    """A call is an opener, a head that names the tool, a JSON object of arguments, and a tail."""

    openers: tuple[str, ...]
    """Any one of them opens a call. The first is the usual one."""
    closer: str = ""
    bare: bool = False
    """Whether a reply may begin with a call that has no opener."""
    listed: bool = False
    """Whether one opener is followed by a JSON list of all the calls."""
    parallel: bool = True
    divider: str = ""
    """If set, the head is the name and this marker. Otherwise the call is a JSON object."""
    keys: tuple[str, ...] = ("arguments",)
    """What that object may call its arguments."""
    typed: bool = False
    """Whether that object may begin with "type": "function"."""
    id_length: int | None = None
    """If set, the template accepts only ids of this many letters and digits."""

    @property
    def markers(self) -> tuple[str, ...]:
        return tuple(marker for marker in (*self.openers, self.closer, self.divider) if marker)

    @property
    def before_name(self) -> list[Pattern]:
        typed = [("{", '"type"', ":", '"function"', ",", '"name"', ":")] if self.typed else []
        return [()] if self.divider else [("{", '"name"', ":"), *typed]

    def spell(self, name: str) -> str:
        return name if self.divider else f'"{name}"'

    @property
    def after_name(self) -> list[Pattern]:
        return [(self.divider,)] if self.divider else [(",", f'"{key}"', ":") for key in self.keys]

    def heads(self, name: str) -> list[Pattern]:
        """The ways to write what comes before the arguments."""
        return [(*a, self.spell(name), *b) for a in self.before_name for b in self.after_name]

    @property
    def tail(self) -> Pattern:
        return tuple(piece for piece in ("" if self.divider else "}", self.closer) if piece)

    def write(self, functions: Iterable[Mapping[str, Any]]) -> str:
        """Calls, each with a name and a dict of arguments, as the model would write them."""
        opener = "".join(self.openers[:1])
        calls = []
        for function in functions:
            name, arguments = function["name"], function.get("arguments", {})
            value = arguments if self.divider else {"name": name, self.keys[0]: arguments}
            head = name + self.divider if self.divider else ""
            calls.append(head + json.dumps(value, ensure_ascii=False) + self.closer)
        if self.listed:
            return f"{opener}[{', '.join(calls)}]"
        return "".join(opener + call for call in calls)

    def new_id(self) -> str:
        return self.fit_id(f"call_{uuid.uuid4().hex[:24]}")

    def fit_id(self, call_id: str) -> str:
        """An id that the template accepts, and that is the same for the same `call_id`."""
        if self.id_length is None or (len(call_id) == self.id_length and call_id.isalnum()):
            return call_id
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[: self.id_length]


HERMES = CallFormat(("<tool_call>",), closer="</tool_call>")
"""<tool_call>{"name": "f", "arguments": {}}</tool_call>, for each call. Also Qwen and Granite 4."""

LLAMA3 = CallFormat(
    ("<|python_tag|>",), bare=True, parallel=False, keys=("parameters", "arguments"), typed=True
)
"""{"name": "f", "parameters": {}}. Its templates refuse a message with several calls."""

MISTRAL_LIST = CallFormat(("[TOOL_CALLS]",), listed=True, id_length=9)
"""[TOOL_CALLS][{"name": "f", "arguments": {}}, ...]"""

MISTRAL_ARGS = CallFormat(("[TOOL_CALLS]",), divider="[ARGS]", id_length=9)
"""[TOOL_CALLS]f[ARGS]{}, for each call."""

GRANITE = CallFormat(("<|tool_call|>", "<tool_call>"), bare=True, listed=True)
"""<|tool_call|>[{"name": "f", "arguments": {}}, ...]"""

PLAIN = CallFormat((), bare=True, listed=True)
"""[{"name": "f", "arguments": {}}, ...], for a model whose own format is unknown."""

# The first match decides.
_SIGNS = (
    (r"\[ARGS\]", MISTRAL_ARGS),
    (r"\[TOOL_CALLS\]", MISTRAL_LIST),
    (r"<\|tool_call\|>", GRANITE),
    (r"<function=|<arg_key>", None),  # XML arguments inside Hermes's tags
    (r"<tool_call>", HERMES),
    (r"<\|python_tag\|>|ipython", LLAMA3),
)


def format_of(template: str) -> CallFormat | None:
    return next((found for sign, found in _SIGNS if re.search(sign, template)), None)
