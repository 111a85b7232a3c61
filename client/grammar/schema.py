"""A JSON schema as a Lark expression that matches only documents which satisfy it.

llguidance refuses most keywords that it cannot enforce. The few that it would enforce wrongly
are narrowed or refused here.
"""

import json
import re
import reprlib
from decimal import Decimal
from typing import Any

from hotloop.client.grammar.escapes import DATA, SCHEMAS_BY_NAME, settle_escapes
from hotloop.protocol import validate
from hotloop.protocol.errors import InvalidRequestError
from hotloop.protocol.grammar_check import evident_mistake_in

WHITESPACE = r" |\n[ \t]{0,32}"
"""Enough to pretty-print, but too little for a model to get lost in."""

_UNWRITABLE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
"""The characters that need a \\u escape. llguidance may leave them out of fixed text."""
_REGEX_ESCAPE = re.compile(r"\\(?:(?:x|u00|U0{6})([0-9a-fA-F]{2})|[xuU]\{([0-9a-fA-F]+)\}|(.))")
_WIDE_CLASS = re.compile(r"\[(?=\^|[^\]\[]*-)[^\]\[]*\]")
_EXACT = 2**53
"""llguidance holds numbers as doubles, which have every integer up to here."""

_NO_CONSTRAINT: dict[str, tuple[Any, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": (True, {}, {"type": "string"}),
}
_BOUNDS = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))
"""Each with the direction in which the allowed numbers lie."""
_NEXT_TO_ZERO = 1e-22


def json_rule(schema: Any, field: str, whitespace: str = WHITESPACE, closed: bool = False) -> str:
    """Raises `InvalidRequestError` for `field`, naming a keyword that cannot be enforced.

    whitespace: a regex for the gaps between tokens, or "" for none.
    closed: whether an object that lists its properties has no others unless it says so.
    """
    options: dict[str, Any] = {"whitespace_flexible": False}
    if whitespace:
        options["whitespace_pattern"] = whitespace
    try:
        narrowed = _narrow(_read(schema), closed)
        options |= settle_escapes(narrowed)
        rule = "%json " + json.dumps(narrowed | {"x-guidance": options}, allow_nan=False)
    except RecursionError:
        raise InvalidRequestError(field, "the JSON schema is nested too deeply") from None
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(field, f"the JSON schema cannot be used: {error}") from None
    validate.check_grammar_text(field, rule)
    if mistake := evident_mistake_in(f"start: {rule}"):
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
        if key in SCHEMAS_BY_NAME and isinstance(value, dict):
            value = {name: _narrow(part, closed) for name, part in value.items()}
        elif key not in DATA:
            value = _narrow(value, closed)
        narrowed[key] = value
    if "prefixItems" in narrowed:
        _choose_draft(narrowed)
    for bound in _BOUNDS:
        _make_inclusive(narrowed, *bound)
    if closed and narrowed.keys() & {"properties", "patternProperties"}:
        narrowed.setdefault("additionalProperties", False)
    return narrowed


def _choose_draft(schema: dict[str, Any]) -> None:
    """llguidance skips `prefixItems` beside the keywords that it replaced."""
    if "items" in schema and schema["items"] == schema["prefixItems"]:  # to suit both drafts
        del schema["items"]
    if "additionalItems" in schema and "items" not in schema:
        schema["items"] = schema.pop("additionalItems")
    if "additionalItems" in schema or isinstance(schema.get("items"), list):
        raise ValueError("beside prefixItems, give one schema for the rest, as items")


def _make_inclusive(schema: dict[str, Any], key: str, exclusive: str, inward: int) -> None:
    """llguidance lets some excluded bounds through, and numbers that round to them when read."""
    if schema.get(exclusive) is True and key in schema:  # as draft 4 writes it
        schema[exclusive] = schema.pop(key)
    limits = []
    for name in (key, exclusive):
        if type(value := schema.get(name)) not in (int, float):
            continue
        value = inward * max(inward * schema.pop(name), -_EXACT)
        if inward * value >= _EXACT:
            raise ValueError(f"{name} of {value} leaves no number within 2**53 of zero")
        if name == exclusive or _is_inexact(value):
            value = float(f"{value + inward * (abs(value) * 1e-14 or _NEXT_TO_ZERO):.15g}")
        limits.append(value)
    if limits:
        schema.setdefault(key, max(limits, key=lambda limit: inward * limit))


def _refuse_inexact(schema: dict[str, Any]) -> None:
    if "x-guidance" in schema:
        raise ValueError("x-guidance is not supported, since it can switch keywords off")
    for key in ("const", "enum"):
        for value in _leaves(schema.get(key)):
            if _is_inexact(value):
                raise ValueError(f"{key} holds {value}, which has too many digits to match exactly")
            if isinstance(value, str) and _UNWRITABLE.search(value):
                raise ValueError(f"{key} holds a control character in {reprlib.repr(value)}")
    for key in ("pattern", "patternProperties"):
        for value in _leaves(list(found) if isinstance(found := schema.get(key), dict) else found):
            if isinstance(value, str) and _UNWRITABLE.search(_fixed_text(value)):
                raise ValueError(f"{key} holds a control character in {reprlib.repr(value)}")
    least, required = schema.get("minProperties"), schema.get("required")
    named = len(set(map(str, required))) if isinstance(required, list) else 0
    if isinstance(least, int | float) and least > named + 1:
        raise ValueError(
            f"minProperties of {least} cannot be enforced, since keys that are not required "
            "may repeat"
        )


def _is_inexact(value: Any) -> bool:
    """Whether llguidance may misread a number: it divides its digits by a power of ten."""
    if type(value) is not float:
        return type(value) is int and abs(value) > _EXACT
    _, digits, exponent = Decimal(repr(value)).as_tuple()
    if not isinstance(exponent, int):
        raise ValueError(f"{value} is not a number in JSON")
    return max(abs(value), int("".join(map(str, digits)))) > _EXACT or exponent < -22


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, dict):
        value = list(value.values())
    return (
        [leaf for item in value for leaf in _leaves(item)] if isinstance(value, list) else [value]
    )


def _fixed_text(pattern: str) -> str:
    """A regex without its ranges and negated classes, and with control characters unescaped."""

    def unescape(found: re.Match[str]) -> str:
        if letter := found[3]:
            return {"a": "\a", "v": "\v"}.get(letter, "_")
        code = int(found[1] or found[2], 16)
        return chr(code) if code < 0x20 or code == 0x7F else "_"

    return _WIDE_CLASS.sub("", _REGEX_ESCAPE.sub(unescape, pattern))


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
