"""Decides whether a schema's strings may hold \\u escapes.

A model that is denied one writes another escape, and so the wrong text. But an object that admits
any key could use one to spell a declared key a second way, and escape that key's schema.
"""

import re
from collections.abc import Iterator
from typing import Any

DATA = {"const", "enum", "required", "default", "examples", "example"}
SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}

_ANY = {"json_allow_general_unicode_escapes": True}
_SHORT_ONLY = {"json_allowed_escapes": 'nrbtf\\"'}
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_OF_OBJECTS = {"properties", "additionalProperties", "required"}
_MERGING = {"anyOf", "oneOf", "$ref"}
_BESIDE_NO_PATTERN = {"allOf", "minProperties", "maxProperties"}


def settle_escapes(schema: dict[str, Any]) -> dict[str, Any]:
    """llguidance's options for them. It rewrites open objects, in place, to make them safe.

    A key that is matched by a pattern is never escaped, and the empty pattern matches any.
    """
    parts = list(_parts(schema))
    declared = [part for part in parts if part.get("properties") or "patternProperties" in part]
    opened = [part for part in declared if part.get("additionalProperties") is not False]
    if any("patternProperties" in part or _has_control_key(part) for part in declared):
        return _SHORT_ONLY
    if opened and any(map(_hinders_patterns, parts)):
        return _SHORT_ONLY
    if any(part.get("additionalProperties", True) not in (True, {}) for part in opened):
        return _SHORT_ONLY
    for part in opened:
        part.update(patternProperties={"": True}, additionalProperties=False)
    return _ANY


def _parts(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for item in schema:
            yield from _parts(item)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key not in DATA:
                is_named = key in SCHEMAS_BY_NAME and isinstance(value, dict)
                yield from _parts(list(value.values()) if is_named else value)


def _has_control_key(part: dict[str, Any]) -> bool:
    """Even a pattern lets a control character be spelled in two ways."""
    return isinstance(keys := part.get("properties"), dict) and any(map(_CONTROL.search, keys))


def _hinders_patterns(part: dict[str, Any]) -> bool:
    """llguidance neither counts the keys of an object with a pattern, nor merges two such."""
    merged = len(part.keys() & _MERGING) + bool(part.keys() & _OF_OBJECTS)
    is_referred_to = "/additionalProperties" in str(part.get("$ref"))
    return merged > 1 or is_referred_to or bool(part.keys() & _BESIDE_NO_PATTERN)
