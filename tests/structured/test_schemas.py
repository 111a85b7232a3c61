"""Finished output satisfies its JSON schema, as jsonschema judges, or the schema is refused."""

import json
import random
from typing import Literal

import jsonschema
import pydantic
import pytest

from hotloop import InvalidRequestError, StructuredOutputsParams
from hotloop.client.grammar import json_rule
from tests.support.structured import held_to

INTEGER, NULL = {"type": "integer"}, {"type": "null"}
SCALARS = [
    NULL,
    {"type": "boolean"},
    {"type": ["integer", "null"], "minimum": -3, "exclusiveMaximum": 40},
    {"type": "integer", "multipleOf": 7, "minimum": -50, "maximum": 2**64},
    {"type": "number", "exclusiveMinimum": 0.25, "maximum": 1.5},
    {"type": "number", "multipleOf": 0.5, "minimum": -2, "maximum": 2},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": r"^\d{2}-[a-cé]\w?$"},
    {"type": "string", "pattern": r"^[^\x00-\x1f]\s$"},
    {"type": "string", "pattern": "ab", "maxLength": 3},
    {"type": "string", "format": "ipv4"},
    {"enum": ['q"\\\n', "é😀", "<|end|>", 1.5, -7, None, [1, "a"], {"k": False}]},
    {"const": 2**53},
    {"type": "array", "prefixItems": [{"const": "a"}], "additionalItems": False, "minItems": 1},
    {"oneOf": [NULL, {"const": "a"}]},
    {"allOf": [INTEGER | {"minimum": 5}, {"maximum": 8}]},
    {"$schema": "http://json-schema.org/draft-07/schema#", "const": "x", "title": "annotated"},
]
TREE = {
    "$ref": "#/$defs/node",
    "$defs": {
        "node": {
            "type": "object",
            "properties": {"next": {"anyOf": [NULL, {"$ref": "#/$defs/node"}]}},
            "required": ["next"],
            "additionalProperties": False,
        }
    },
}


def random_schema(rng, depth):
    if not depth:
        return rng.choice(SCALARS)
    a, b, c = (random_schema(rng, rng.randrange(depth)) for _ in range(3))
    named = {"type": "object", "properties": {"a": a, "const": b}}
    return rng.choice(
        [
            named | {"required": ["const"], "additionalProperties": False},
            named | {"required": ["a", "z"], "additionalProperties": c},
            named | {"patternProperties": {"^x[0-9]$": c}, "additionalProperties": False},
            {"type": "object", "additionalProperties": a, "minProperties": 1, "maxProperties": 2},
            {"type": "array", "items": a, "minItems": 1, "maxItems": 3, "uniqueItems": False},
            {"type": "array", "prefixItems": [a, b], "items": False},
            {"anyOf": [a, b]},
        ]
    )


def closing(llm):
    """Biases under which random weights bring strings and lists to an end."""
    return dict.fromkeys(llm.get_tokenizer().convert_tokens_to_ids(list('"]}')), 3.0)


def complete(llm, structure, **params):
    (result,) = llm.generate("a", held_to(structure, **params), use_tqdm=False)
    return result.outputs


def test_every_finished_output_validates(llm):
    rng = random.Random(0)
    schemas = [*SCALARS, TREE, *(random_schema(rng, 3) for _ in range(100))]
    params = [
        held_to({"json": schema}, n=3, seed=seed, logit_bias=closing(llm))
        for seed, schema in enumerate(schemas)
    ]
    results = llm.generate(["a"] * len(schemas), params, use_tqdm=False)
    finished = 0
    for schema, result in zip(schemas, results, strict=True):
        for output in result.outputs:
            if output.finish_reason == "stop":
                jsonschema.Draft202012Validator(schema).validate(json.loads(output.text))
                finished += 1
    assert finished > 0.9 * 3 * len(schemas)


@pytest.mark.parametrize(
    ("keyword", "schema"),
    [
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("contains", {"$schema": "http://json-schema.org/draft-04/schema#", "contains": NULL}),
        ("not", {"properties": {"a": {"not": NULL}}}),
        ("prefixItems", {"prefixItems": [NULL], "items": [INTEGER]}),
        ("prefixItems", {"prefixItems": None}),
        ("if", {"if": NULL, "then": NULL}),
        ("dependentRequired", {"dependentRequired": {"a": ["b"]}}),
        ("propertyNames", {"propertyNames": {"maxLength": 1}}),
        ("unevaluatedProperties", {"unevaluatedProperties": False}),
        ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}),
        ("minProperties", {"type": "object", "minProperties": 2}),
        ("maxProperties", {"properties": {"a": NULL, "b": NULL}, "maxProperties": 1}),
        ("format", {"type": "string", "format": "colour"}),
        ("pattern", {"type": "string", "pattern": "(?=a)"}),
        ("pattern", {"type": "string", "pattern": r"^a\x01$"}),
        ("const", {"const": "a\x7f"}),
        ("enum", {"$ref": "#/parts/a", "parts": {"a": {"enum": [2**53 + 1]}}}),
        ("minimum", {"type": "integer", "minimum": 2**60}),
        (r"\$ref", {"$ref": "#/$defs/missing"}),
        ("x-guidance", {"not": NULL, "x-guidance": {"lenient": True}}),
        ("Unsatisfiable", {"type": "integer", "minimum": 2, "maximum": 1}),
        ("line 1 column 2", "{"),
        ("must be a JSON object", [NULL]),
        ("not JSON serializable", {"enum": {1, 2}}),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(keyword, schema):
    with pytest.raises(InvalidRequestError, match=rf"^tools: .*{keyword}"):
        json_rule(schema, "tools")


def test_a_tuple_may_be_written_for_both_drafts():
    newer = {"prefixItems": [INTEGER, NULL]}
    assert json_rule(newer | {"items": [INTEGER, NULL]}, "tools") == json_rule(newer, "tools")


@pytest.mark.parametrize(
    "bounds",
    [
        {"exclusiveMinimum": 0, "maximum": 0.5},
        {"minimum": -0.5, "exclusiveMaximum": 0},
        {"minimum": 0.5, "exclusiveMaximum": 1},
    ],
)
def test_an_excluded_bound_is_not_reached_even_by_rounding(llm, bounds):
    schema = {"type": "number"} | bounds
    zero, nine, end = llm.get_tokenizer().convert_tokens_to_ids(["0", "9", "<|end|>"])
    for bias in ({end: 100.0, zero: 50.0}, {nine: 100.0, end: 50.0}):
        (output,) = complete(llm, {"json": schema}, logit_bias=bias, max_tokens=40)
        jsonschema.validate(json.loads(output.text), schema)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Home(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


@pytest.mark.parametrize(
    "schema", [Home, pydantic.TypeAdapter(Home), json.dumps(Home.model_json_schema())]
)
def test_a_schema_may_be_a_pydantic_type_or_text(llm, schema):
    outputs = complete(llm, {"json": schema, "disable_additional_properties": True}, n=8)
    homes = [Home.model_validate_json(output.text, extra="forbid") for output in outputs]
    assert {home.pet.kind for home in homes} == {"cat", "dog"}


@pytest.mark.parametrize("blanks", [["Ċ", "ĊĊ"], ["Ġ", "ĠĠ"], ["Ċ", "ĠĠ", "Ġ", "ĉ"]])
def test_whitespace_is_bounded_however_it_is_favoured(llm, blanks):
    bias = dict.fromkeys(llm.get_tokenizer().convert_tokens_to_ids(blanks), 100.0)
    (output,) = complete(llm, {"json": {"const": {"a": [1]}}}, logit_bias=bias, max_tokens=250)
    assert output.finish_reason == "stop" and json.loads(output.text) == {"a": [1]}


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"disable_any_whitespace": True}, '{"a":1}'),
        ({"whitespace_pattern": r"\s{0,2}"}, '{\n\n"a"\n\n:\n\n1\n\n}'),
    ],
)
def test_whitespace_follows_its_options(llm, options, text):
    bias = {llm.get_tokenizer().convert_tokens_to_ids("Ċ"): 100.0}
    assert complete(llm, {"json": {"const": {"a": 1}}} | options, logit_bias=bias)[0].text == text


def test_json_object_gives_an_object(llm):
    outputs = complete(llm, {"json_object": True}, n=16, logit_bias=closing(llm))
    finished = [json.loads(output.text) for output in outputs if output.finish_reason == "stop"]
    assert len(finished) > 8 and any(finished) and all(type(x) is dict for x in finished)


@pytest.mark.parametrize(
    ("named", "structure"),
    [
        ("exactly one", {}),
        ("exactly one", {"json_object": False}),
        ("exactly one", {"regex": "a", "json": {}}),
        ("regex must be a str", {"regex": 3}),
        ("choice", {"choice": []}),
        ("choice", {"choice": "abc"}),
        ("surrogates", {"choice": ["\ud800"]}),
        ("limit", {"grammar": "a" * (2**20 + 1)}),
        ("structural_tag", {"structural_tag": "{}"}),
        ("apply to JSON", {"regex": "a", "disable_any_whitespace": True}),
    ],
)
def test_options_that_make_no_sense_are_refused(named, structure):
    with pytest.raises(InvalidRequestError, match=f"^structured_outputs: .*{named}"):
        StructuredOutputsParams(**structure)
