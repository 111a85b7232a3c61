"""A JSON schema as a Lark expression that matches only documents which satisfy it.

llguidance refuses most keywords that it cannot enforce. The few that it would enforce wrongly
are narrowed or refused here.
"""

import json
import re
import reprlib
from typing import Any

from hotloop.client.grammar.check import mistake_in
from hotloop.protocol.errors import InvalidRequestError

WHITESPACE = r" |\n[ \t]{0,32}"
"""Enough to pretty-print, but too little for a model to get lost in."""

# With \u escapes, a declared key could be spelled a second way and escape its schema.
_ESCAPES = 'nrbtf\\"'
_EXACT = 2**53
"""llguidance holds numbers as doubles, which have every integer up to here."""

_DATA = {"const", "enum", "required", "default", "examples", "example"}
_SCHEMAS_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_NO_CONSTRAINT: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
}
_BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}


def json_rule(schema: Any, field: str, whitespace: str = WHITESPACE, closed: bool = False) -> str:
    """Raises `InvalidRequestError` for `field`, naming a keyword that cannot be enforced.

    whitespace: a regex for the gaps between tokens, or "" for none.
    closed: whether an object that lists its properties has no others unless it says so.
    """
    options: dict[str, Any] = {"json_allowed_escapes": _ESCAPES, "whitespace_flexible": False}
    if whitespace:
        options["whitespace_pattern"] = whitespace
    try:
        narrowed = _narrow(_read(schema), closed)
        rule = "%json " + json.dumps(narrowed | {"x-guidance": options}, allow_nan=False)
    except RecursionError:
        raise InvalidRequestError(field, "the JSON schema is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(field, f"the JSON schema cannot be used: {error}") from None
    if mistake := mistake_in(f"start: {rule}", field):
        raise InvalidRequestError(field, f"the JSON schema cannot be enforced: {_reword(mistake)}")
    return rule


def _read(schema: Any) -> dict[str, Any]:
    for method in ("model_json_schema", "json_schema"):
        if hasattr(schema, method):
            schema = getattr(schema, method)()
    plain = json.loads(schema if isinstance(schema, str) else json.dumps(schema))
    if plain is not True and not isinstance(plain, dict):
        raise ValueError(f"it must be a JSON object, got {reprlib.repr(plain)}")
    return {} if plain is True else plain


def _narrow(schema: Any, closed: bool) -> Any:
    """Unknown keywords are searched too, since a `$ref` may point into them."""
    if isinstance(schema, list):
        return [_narrow(item, closed) for item in schema]
    if not isinstance(schema, dict):
        return schema
    _refuse_inexact(schema)
    narrowed = {}
    for key, value in schema.items():
        # Under an old `$schema`, newer keywords would be skipped as unknown.
        if key == "$schema" or value in _NO_CONSTRAINT.get(key, ()):
            continue
        if key in _SCHEMAS_BY_NAME and isinstance(value, dict):
            value = {name: _narrow(part, closed) for name, part in value.items()}
        elif key in _BOUNDS and _is_huge(value):
            if value * _BOUNDS[key] < 0:
                raise ValueError(f"{key} of {value} leaves no number within 2**53 of zero")
            value = _BOUNDS[key] * _EXACT
        elif key not in _DATA:
            value = _narrow(value, closed)
        narrowed[key] = value
    if closed and narrowed.keys() & {"properties", "patternProperties"}:
        narrowed.setdefault("additionalProperties", False)
    return narrowed


def _refuse_inexact(schema: dict[str, Any]) -> None:
    if "x-guidance" in schema:
        raise ValueError("x-guidance is not supported, since it can switch keywords off")
    for key in ("const", "enum"):
        if _holds_huge(schema.get(key)):
            raise ValueError(f"{key} holds a number beyond 2**53, which cannot be matched exactly")
    least, required = schema.get("minProperties"), schema.get("required")
    named = len(set(map(str, required))) if isinstance(required, list) else 0
    if isinstance(least, int | float) and least > named + 1:
        raise ValueError(
            f"minProperties of {least} cannot be enforced, since keys that are not required "
            "may repeat"
        )


def _is_huge(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) > _EXACT


def _holds_huge(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    return any(map(_holds_huge, value)) if isinstance(value, list) else _is_huge(value)


def _reword(mistake: str) -> str:
    """Name the keyword where llguidance does not, and drop its advice on options we refuse."""
    mistake = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", mistake)
    if mistake.startswith("oneOf"):
        return "the alternatives of oneOf may overlap; use anyOf, or tell them apart by a const"
    if re.match("regex parse error|lookarounds", mistake):
        return f"pattern: {mistake}"
    if re.match("Pointer|Resource|Anchor", mistake):
        return f"$ref: {mistake}"
    return mistake.replace("min/maxProperties", "minProperties and maxProperties are")
