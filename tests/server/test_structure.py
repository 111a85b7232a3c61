"""Structured output, in each of the forms that the API has for it."""

import json
import re

import jsonschema
import openai
import pytest

from tests.server.support import CHAT, COMPLETIONS, HELLO, RESPONSES, Weather, error_of, user

SCHEMA = Weather.model_json_schema() | {"additionalProperties": False}
BASES = {CHAT: {"messages": HELLO}, COMPLETIONS: {"prompt": "hello"}, RESPONSES: {"input": "hello"}}


def said(server, route, **fields):
    length = {"max_output_tokens" if route == RESPONSES else "max_tokens": 400}
    reply = server.ok(route, **BASES[route], **length, **fields, seed=1)
    if route == RESPONSES:
        assert reply["status"] == "completed"
        return reply["output"][0]["content"][0]["text"]
    (choice,) = reply["choices"]
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"] if route == CHAT else choice["text"]


def formatted(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


def test_the_sdk_parses_a_whole_reply_and_a_stream(server):
    options = {"model": "tiny", "messages": HELLO, "response_format": Weather, "n": 2}
    whole = server.sdk.chat.completions.parse(**options)
    with server.sdk.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion()
    parsed = [choice.message.parsed for choice in whole.choices + streamed.choices]
    assert isinstance(parsed[0], Weather)
    assert parsed == parsed[:1] * 4
    with pytest.raises(openai.LengthFinishReasonError):
        server.sdk.chat.completions.parse(**options, max_tokens=3)


@pytest.mark.parametrize("route", BASES)
@pytest.mark.parametrize(
    ("kind", "value", "pattern"),
    [
        ("json", SCHEMA, r'\{\s*"city".*\}'),
        ("json", json.dumps(SCHEMA), r'\{\s*"city".*\}'),
        ("regex", r"\d{3}-[ab]", r"\d{3}-[ab]"),
        ("choice", ["north", "south"], "north|south"),
        ("grammar", 'root ::= "(" [xy] ")"', r"\([xy]\)"),
    ],
)
def test_vllms_fields_and_their_older_names_are_honoured(server, route, kind, value, pattern):
    text = said(server, route, structured_outputs={kind: value})
    assert re.fullmatch(pattern, text, re.DOTALL)
    assert said(server, route, **{f"guided_{kind}": value}) == text


def test_json_object_gives_an_object(reciting):
    assert said(reciting, CHAT, response_format={"type": "json_object"}) == "{}"


def test_whitespace_is_bounded_when_newlines_are_favoured(server):
    newline = server.ok("/tokenize", prompt="\n")["tokens"][-1]
    text = said(server, CHAT, response_format=formatted(SCHEMA), logit_bias={newline: 100})
    jsonschema.validate(json.loads(text), SCHEMA)
    assert 0 < text.count("\n") < 20
    compact = {"json": SCHEMA, "disable_any_whitespace": True}
    assert "\n" not in said(server, CHAT, structured_outputs=compact, logit_bias={newline: 100})


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "field", "value", "cause"),
    [
        (CHAT, "response_format", formatted({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (RESPONSES, "text", {"format": {"type": "json_schema", "schema": {"not": {}}}}, "not"),
        (COMPLETIONS, "guided_regex", "(", "'('"),
        # Only the core, which has the vocabulary, can tell that this token does not exist.
        (CHAT, "guided_grammar", "start: <|missing|>", "<|missing|>"),
        (RESPONSES, "structured_outputs", {"grammar": "start: <|missing|>"}, "<|missing|>"),
    ],
)
def test_what_cannot_be_enforced_is_a_400_that_names_it(server, route, field, value, cause, stream):
    error = error_of(server.post(route, **BASES[route], **{field: value}, stream=stream), 400)
    assert error["param"] == field
    assert cause in error["message"]
    server.wait_for_idle()


def test_two_constraints_are_refused(server):
    both = {"response_format": {"type": "json_object"}, "guided_regex": "a"}
    error = error_of(server.post(CHAT, messages=user("a"), **both), 400)
    assert error["message"] == "guided_regex: cannot be combined with response_format"


def test_a_large_grammar_is_not_copied_for_thousands_of_prompts(reciting):
    choices = [f"choice {number}" for number in range(3000)]
    response = reciting.post(COMPLETIONS, prompt=["a"] * 2048, guided_choice=choices)
    assert error_of(response, 400)["param"] == "guided_choice"
