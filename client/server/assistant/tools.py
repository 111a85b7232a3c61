"""Checks a request's `tools` and `tool_choice`, and says which calls its reply may make."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hotloop.client.text import call_formats
from hotloop.client.text.call_formats import CallFormat
from hotloop.protocol.errors import InvalidRequestError

TOOL_CALL_PARSERS = {
    "hermes": call_formats.HERMES,
    "llama3_json": call_formats.LLAMA3,
    "llama4_json": call_formats.LLAMA3,
    "mistral": call_formats.MISTRAL_LIST,
    "granite": call_formats.GRANITE,
    "granite4": call_formats.HERMES,
}
MAX_TOOLS = 512

# None of these characters needs escaping in JSON, or begins a marker.
NAME = re.compile(r"[\w.:/-]{1,128}")
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Tool:
    name: str
    schema: dict[str, Any]
    lenient: bool
    """The caller said `strict: false`, so a schema that cannot be enforced is no error."""


@dataclass(frozen=True)
class Calls:
    """The calls that one reply may make. With no tools, it must not open any."""

    format: CallFormat
    tools: Sequence[Tool]
    required: bool
    several: bool
    after_text: bool
    """Whether free text may surround the calls. Otherwise a reply is only calls, or has none."""


def read_tools(tools: Any) -> list[Tool]:
    if not isinstance(tools, list | tuple | None):
        raise _bad("tools", "must be a list", tools)
    if tools and len(tools) > MAX_TOOLS:
        raise InvalidRequestError("tools", f"has {len(tools)} tools; the limit is {MAX_TOOLS}")
    by_name: dict[str, Tool] = {}
    for tool in map(_read_tool, tools or ()):
        if by_name.setdefault(tool.name, tool) is not tool:
            raise InvalidRequestError("tools", f"two tools are named {tool.name!r}")
    return list(by_name.values())


def read_choice(choice: Any, tools: list[Tool]) -> tuple[str, list[Tool]]:
    """The mode (auto, required or named), and the tools that may be called."""
    match choice:
        case None | "auto":
            return "auto", tools
        case "none":
            return "auto", []
        case "required" if tools:
            return "required", tools
        case "required":
            raise InvalidRequestError("tool_choice", "'required' needs at least one tool in tools")
        case {"type": "function"}:
            return "named", [_find(choice, tools)]
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed},
        }:
            names = {_find(entry, tools).name for entry in allowed}
            return mode, [tool for tool in tools if tool.name in names]
    expected = "must be 'auto', 'none', 'required', a function by name, or allowed_tools"
    raise _bad("tool_choice", expected, choice)


def _read_tool(tool: Any) -> Tool:
    if not isinstance(tool, Mapping) or tool.get("type", "function") != "function":
        raise _bad("tools", "only tools of type 'function' are supported", tool)
    if not isinstance(function := tool.get("function"), Mapping):
        raise _bad("tools", "each needs a 'function' with a 'name'", tool)
    if not isinstance(name := function.get("name"), str) or not NAME.fullmatch(name):
        raise _bad("tools", "a name must be 1 to 128 letters, digits or any of _ - . : /", name)
    if not isinstance(strict := function.get("strict"), bool | None):
        raise _bad("tools", f"'strict' of {name!r} must be true or false", strict)
    if (schema := function.get("parameters")) is None:
        schema = _NO_ARGUMENTS
    kind = schema.get("type", "object") if isinstance(schema, Mapping) else None
    if "object" not in (kind if isinstance(kind, list) else [kind]):
        raise _bad("tools", f"the parameters of {name!r} must be the schema of an object", schema)
    return Tool(name, {**schema, "type": "object"}, lenient=strict is False)


def _find(reference: Any, tools: list[Tool]) -> Tool:
    match reference:
        case {"function": {"name": str(name)}}:
            for tool in tools:
                if tool.name == name:
                    return tool
            raise _bad("tool_choice", "names a function that is not in tools", name)
    raise _bad("tool_choice", "needs a 'function' with a 'name'", reference)


def _bad(field: str, problem: str, value: object) -> InvalidRequestError:
    return InvalidRequestError(field, f"{problem}, got {reprlib.repr(value)}")
