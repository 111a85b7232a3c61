"""Which format is chosen, what is refused, and how earlier calls reach the template."""

import json
import re

import pytest

from hotloop import StructuredOutputsParams
from hotloop.client.server.assistant import Assistant
from hotloop.client.text.chat import ChatFormat
from hotloop.protocol.errors import ConfigError, InvalidRequestError
from tests.assistant.support import (
    DAYS,
    FORMATS,
    HELLO,
    TOOLS,
    called,
    closed,
    named,
    parse,
    said,
    template,
    tool,
    vocabulary,
)

UNIQUE = closed(tags={"type": "array", "uniqueItems": True})


@pytest.mark.parametrize(
    ("flag", "kind", "sign", "form"),
    [
        ("hermes", "text", "[TOOL_CALLS]", "hermes"),
        ("llama3_json", "text", "", "llama"),
        ("granite", "text", "<tool_call>", "granite"),
        ("mistral", "text", "", "mistral list"),
        ("mistral", "special", "", "mistral args"),
        ("mistral", "special", "[TOOL_CALLS]", "mistral list"),
    ],
)
def test_the_flag_overrides_the_template(flag, kind, sign, form):
    words = vocabulary(kind)
    plan = words.plan(template(sign), flags=[flag])
    assert words.reply(plan, FORMATS[form][1]([DAYS])) == called(DAYS)


def test_the_reasoning_flag_overrides_the_template():
    words, text = vocabulary("text"), "<think>a</think>b"
    plan = words.plan(template(""), tools=None, flags=[None, "qwen3"])
    assert parse(plan, [text]) == said("b", "a")
    plan = words.plan(template("<think>"), tools=None, flags=[None, "none"])
    assert parse(plan, [text]) == said(text)


@pytest.mark.parametrize("flags", [("hermes2", None), (None, "r1")])
def test_an_unknown_parser_is_refused_with_the_known_names(flags):
    with pytest.raises(ConfigError, match=r"-parser must be one of (hermes|qwen3), "):
        Assistant(vocabulary("text").tokenizer, None, *flags)


def test_a_plain_request_is_left_alone():
    answer = StructuredOutputsParams(regex="a")
    for given in (None, answer):
        plan = vocabulary("special").plan(
            template("<tool_call>"), tools=[], structured_outputs=given
        )
        assert (plan.structured_outputs, plan.skip_special_tokens) == (given, None)
        assert parse(plan, ["<think>", "<tool_call>"]) == said("<think><tool_call>")


@pytest.mark.parametrize(
    ("field", "says", "request_"),
    [
        ("tools", "must be a list", {"tools": {"tools": 1}}),
        ("tools", "type 'function'", {"tools": [{"type": "web_search"}]}),
        ("tools", "needs a 'function'", {"tools": [{"type": "function", "name": "get"}]}),
        ("tools", "a name must be", {"tools": [tool('a"b')]}),
        ("tools", "two tools are named 'get'", {"tools": [tool("get"), tool("get")]}),
        ("tools", "schema of an object", {"tools": [tool("get", {"type": "string"})]}),
        ("tools", "schema of an object", {"tools": [tool("get", "{}")]}),
        ("tools", "true or false", {"tools": [tool("get", strict="yes")]}),
        ("tools", "the limit is 512", {"tools": [tool(f"t{n}") for n in range(513)]}),
        ("tools", "'get'.*uniqueItems", {"tools": [tool("get", UNIQUE)]}),
        ("tools", "'get'.*uniqueItems", {"tools": [tool("get", UNIQUE, strict=True)]}),
        ("tool_choice", "not in tools", {"tool_choice": named("other")}),
        ("tool_choice", "not in tools", {"tool_choice": named("get"), "tools": None}),
        ("tool_choice", "at least one tool", {"tool_choice": "required", "tools": []}),
        ("tool_choice", "needs a 'function'", {"tool_choice": {"type": "function"}}),
        (
            "structured_outputs",
            "uniqueItems",
            {"tool_choice": "required", "structured_outputs": StructuredOutputsParams(json=UNIQUE)},
        ),
        ("tool_choice", "must be 'auto'", {"tool_choice": "any"}),
    ],
)
def test_a_bad_request_is_refused_by_name(field, says, request_):
    assistant = Assistant(vocabulary("text").tokenizer, template("<tool_call>"))
    with pytest.raises(InvalidRequestError, match=says) as refusal:
        assistant.plan(json.dumps(TOOLS), **{"tools": TOOLS} | request_)
    assert refusal.value.field == field


def test_strict_false_waives_only_a_schema_that_cannot_be_enforced():
    words, (sign, write) = vocabulary("text"), FORMATS["hermes"]
    tools = [tool("tag", UNIQUE, strict=False), tool("get", closed(), strict=False)]
    plan = words.plan(template(sign), tools=tools)
    assert words.reply(plan, write([("tag", {"tags": [1]})])) == called(("tag", {"tags": [1]}))
    assert not words.allows(plan, write([DAYS]))


@pytest.mark.parametrize("given", [None, "{# tools <tool_call> #}{{ messages[0].content }}"])
def test_a_template_that_drops_the_tools_is_refused(given):
    """None is SmolLM2's own."""
    with pytest.raises(InvalidRequestError, match=r"^tools: the chat template does not"):
        vocabulary("text").plan(given, tool_choice="required")


@pytest.mark.parametrize("sign", ["", "<tool_call><function=name>"])
def test_auto_is_refused_when_the_format_is_unknown(sign):
    with pytest.raises(InvalidRequestError, match="--tool-call-parser"):
        vocabulary("text").plan(template(sign))


def render(text, call_id="call_from_elsewhere"):
    function = {"name": DAYS[0], "arguments": json.dumps(DAYS[1])}
    reply = {"role": "assistant", "reasoning": "Hm"}
    reply["tool_calls"] = [{"id": call_id, "type": "function", "function": function}]
    messages = [*HELLO, reply, {"role": "tool", "tool_call_id": call_id, "content": "ok"}]
    pretrained = vocabulary("text").tokenizer.pretrained
    return ChatFormat.of(pretrained, text, False, False, TOOLS, None).render(messages)


@pytest.mark.parametrize("form", FORMATS)
def test_a_template_that_skips_earlier_calls_gets_them_as_the_model_wrote_them(form):
    text = template(FORMATS[form][0])
    written = re.search(r"assistant\n(.*?)<\|im_end", render(text))[1]
    words = vocabulary("text")
    assert words.reply(words.plan(text), written) == called(DAYS)


def test_earlier_ids_and_reasoning_take_the_form_that_the_template_reads():
    text = "{# tools #}{{ messages[1].tool_calls[0].id }} {{ messages[2].tool_call_id }} "
    text += "{{ messages[1].reasoning_content }}{{ messages[1].content }}"
    assert render(text) == "call_from_elsewhere call_from_elsewhere Hm"
    assert re.fullmatch(r"([a-zA-Z0-9]{9}) \1 Hm", render(text + "{# [TOOL_CALLS] #}"))
    assert render(text + "{# [TOOL_CALLS] #}", "aB3dE6gH9") == "aB3dE6gH9 aB3dE6gH9 Hm"
