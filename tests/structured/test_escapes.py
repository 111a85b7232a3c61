"""A string may hold \\u escapes wherever no key can use one to escape its schema."""

import json

import jsonschema
import pytest

from hotloop import StructuredOutputsParams
from hotloop.client.server.assistant.planning import Plan
from tests.assistant.support import vocabulary

TEXT = {"type": "string"}
OPEN = {"type": "object", "properties": {"a/": TEXT, "a": TEXT}}
CLOSED = OPEN | {"additionalProperties": False}
REFERRING = {"$defs": {"open": OPEN}, "anyOf": [{"$ref": "#/$defs/open"}, {"type": "null"}]}
WITH_ESCAPES = [OPEN, CLOSED, REFERRING, OPEN | {"required": ["a", "z"]}, {"type": "object"}]
WITHOUT = [
    OPEN | {"additionalProperties": {"type": "integer"}},
    {"allOf": [OPEN, {"required": ["a"]}]},
    {"$defs": {"open": OPEN}, "$ref": "#/$defs/open", "required": ["a"]},
    {"type": "object", "properties": {"a": TEXT, "\n": TEXT}},
    {"type": "object", "patternProperties": {"^a$": TEXT}},
]


def allows(schema, text):
    plan = Plan(StructuredOutputsParams(json=schema), None, None, None)
    return vocabulary("text").allows(plan, *text)


@pytest.mark.parametrize("schema", WITH_ESCAPES)
def test_a_value_may_be_written_as_json_dumps_writes_it(schema):
    value = {"a": "José 🦩"} | ({} if schema is CLOSED else {"z": "é"})
    assert allows(schema, json.dumps(value))
    assert not allows(schema, json.dumps(value).replace("\\udda9", ""))


@pytest.mark.parametrize("schema", WITH_ESCAPES + WITHOUT)
def test_a_declared_key_cannot_be_respelled_to_escape_its_schema(schema):
    validator, rest = jsonschema.Draft202012Validator(schema), ',"z":1}'
    assert allows(schema, '{"a":"é"' + ("}" if schema is CLOSED else rest))
    for key in ("a", r"\u0061", r"a\/", r"a\u002f", r"\u000a", r"\n"):
        for text in (f'{{"{key}":1{rest}', f'{{"a":"","{key}":1{rest}'):
            assert validator.is_valid(json.loads(text)) or not allows(schema, text), text


def test_a_reference_to_the_schema_of_other_keys_still_resolves():
    properties = {"a": {"$ref": "#/additionalProperties"}}
    assert allows({"properties": properties, "additionalProperties": {}}, '{"a":1}')
