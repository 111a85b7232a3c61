"""The Responses API, through the openai SDK and against its types."""

import itertools
import json

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.server.support import CHAT, RESPONSES, Verdict, Weather, error_of, user

TOOL = openai.pydantic_function_tool(Weather)
FLAT_TOOL = {"type": "function", **TOOL["function"]}
GREEDY = {"model": "reciter", "temperature": 0}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def events_of(server, **body):
    """Every event, checked against the SDK's types, which the SDK itself does not do."""
    events = []
    for block in server.post(RESPONSES, **body, stream=True).text.split("\n\n")[:-1]:
        name, data = block.split("\n")
        events.append(EVENT.validate_json(data.removeprefix("data: ")))
        assert name == f"event: {events[-1].type}"
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def names(events):
    return [name.removeprefix("response.") for name, _ in itertools.groupby(e.type for e in events)]


def test_a_response_has_its_text_settings_and_usage(reciting):
    body = GREEDY | {"input": "Colours:", "instructions": "Be brief. ", "metadata": {"a": "b"}}
    response = Response.model_validate(reciting.ok(RESPONSES, **body, store=False))
    assert (response.status, response.output_text) == ("completed", "red green blue")
    assert (response.instructions, response.metadata) == ("Be brief. ", {"a": "b"})
    prompt = reciting.ok("/tokenize", prompt="Be brief. Colours:")["count"]
    assert (response.usage.input_tokens, response.usage.output_tokens) == (prompt, 4)


def test_reasoning_and_text_stream_as_items_in_order(reciting):
    events = events_of(reciting, **GREEDY, input="Why")

    def item(kind):
        inside = ["content_part.added", f"{kind}.delta", f"{kind}.done", "content_part.done"]
        return ["output_item.added", *inside, "output_item.done"]

    steps = [*item("reasoning_text"), *item("output_text")]
    assert names(events) == ["created", "in_progress", *steps, "completed"]
    response = events[-1].response
    assert [item.content[0].text for item in response.output] == ["let me see", "Because"]
    for index, item in enumerate(response.output):
        own = [e for e in events if getattr(e, "item_id", None) == item.id]
        assert {event.output_index for event in own} == {index}
        assert "".join(getattr(event, "delta", "") for event in own) == item.content[0].text
    assert response.usage.output_tokens_details.reasoning_tokens == 4


def test_the_sdk_parses_a_format_whole_and_streamed(reciting):
    options = GREEDY | {"input": "Why", "text_format": Verdict}
    whole = reciting.sdk.responses.parse(**options)
    with reciting.sdk.responses.stream(**options) as stream:
        assert stream.get_final_response().output_parsed == whole.output_parsed
    assert isinstance(whole.output_parsed, Verdict)
    assert [item.type for item in whole.output] == ["reasoning", "message"]
    quick = reciting.sdk.responses.parse(**options, reasoning={"effort": "none"})
    assert [item.type for item in quick.output] == ["message"]


def test_a_function_call_streams_and_its_output_goes_back(reciting):
    with reciting.sdk.responses.stream(**GREEDY, input="Weather", tools=[TOOL]) as stream:
        deltas = [event.delta for event in stream if event.type.endswith("arguments.delta")]
        (call,) = stream.get_final_response().output
    assert isinstance(call.parsed_arguments, Weather)
    assert (call.status, call.arguments) == ("completed", "".join(deltas))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Mood"}
    history = [*user("Weather"), call, result]
    reply = reciting.sdk.responses.create(**GREEDY, input=history, tools=[FLAT_TOOL])
    assert reply.output_text == "🦩 today"


@pytest.mark.parametrize(
    "choice",
    [
        "required",
        {"type": "function", "name": "Weather"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "Weather"}],
        },
    ],
)
def test_a_call_can_be_demanded(reciting, choice):
    events = events_of(reciting, **GREEDY, input="Colours:", tools=[FLAT_TOOL], tool_choice=choice)
    arguments = ["function_call_arguments.delta", "function_call_arguments.done"]
    assert names(events)[2:] == ["output_item.added", *arguments, "output_item.done", "completed"]
    Weather.model_validate_json(events[-1].response.output[0].arguments)


def test_items_give_the_prompt_that_the_same_chat_gives(reciting):
    function = {"name": "Weather", "arguments": json.dumps({"city": "Paris"})}
    items = [
        {"role": "developer", "content": "a"},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "b"}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "c"}]},
        {"role": "assistant", "content": [{"type": "output_text", "text": "d"}]},
        {"type": "function_call", "call_id": "one", **function},
        {"type": "function_call", "call_id": "two", **function},
        {"type": "function_call_output", "call_id": "one", "output": "e"},
    ]
    text = "[note]ab[thought c]d[calls][one Weather Paris][two Weather Paris][answer to one]e"
    cached = {"cache_salt": "items", "temperature": 0}
    reciting.ok(CHAT, messages=user(text), max_tokens=1, **cached)
    usage = reciting.ok(RESPONSES, input=items, max_output_tokens=1, **cached)["usage"]
    length = reciting.ok("/tokenize", prompt=text)["count"]
    assert usage["input_tokens"] == length
    assert usage["input_tokens_details"]["cached_tokens"] == (length - 1) // 16 * 16 > 0


def test_a_response_that_is_cut_off_is_incomplete(reciting):
    last = events_of(reciting, **GREEDY, input="Colours:", max_output_tokens=2)[-1]
    whole = reciting.sdk.responses.create(**GREEDY, input="Colours:", max_output_tokens=2)
    assert last.type == "response.incomplete"
    for response in (last.response, whole):
        assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"
        assert response.output_text == "red green"


def test_a_call_that_a_stop_string_cuts_off_is_incomplete(reciting):
    asked = GREEDY | {"input": "Weather", "tools": [FLAT_TOOL], "extra_body": {"stop": "}"}}
    response = reciting.sdk.responses.create(**asked)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")


def test_logprobs_equal_those_of_a_chat(reciting):
    chat = reciting.ok(CHAT, **GREEDY, messages=user("Mood"), logprobs=True, top_logprobs=2)
    expected = [entry["token"] for entry in chat["choices"][0]["logprobs"]["content"]]
    include = ["message.output_text.logprobs"]
    events = events_of(reciting, **GREEDY, input="Mood", include=include, top_logprobs=2)
    streamed = [entry for e in events if e.type.endswith("text.delta") for entry in e.logprobs]
    for entries in (streamed, events[-1].response.output[0].content[0].logprobs):
        assert [entry.token for entry in entries] == expected
        assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_a_failure_ends_the_stream_with_an_error_that_the_sdk_raises(server):
    masked = {"allowed_token_ids": [2], "min_tokens": 1}
    events = events_of(server, input="a", **masked)
    assert names(events) == ["created", "in_progress", "error", "failed"]
    with pytest.raises(openai.APIError, match="no token could be sampled"):
        list(server.sdk.responses.create(model="tiny", input="a", stream=True, extra_body=masked))


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("store", True),
        ("previous_response_id", "resp_1"),
        ("conversation", "conv_1"),
        ("background", True),
        ("truncation", "auto"),
        ("n", 2),
        ("max_tokens", 5),
        ("include", ["file_search_call.results"]),
        ("reasoning", {"effort": "high"}),
        ("reasoning", {"summary": "detailed"}),
        ("text", {"format": {"type": "json_schema"}}),
        ("tools", [{"type": "web_search"}]),
        ("tool_choice", {"type": "file_search"}),
        ("top_logprobs", 21),
        ("input", [{"type": "item_reference", "id": "msg_1"}]),
        ("input", [{"type": "function_call", "name": "f"}]),
        ("input", [{"type": "reasoning", "content": [5]}]),
        ("input", [{"type": ["message"]}]),
        ("input", [{"content": "a"}]),
        ("input", [{"role": "user", "text": "a"}]),
        ("input", [{"type": "function_call_output", "call_id": "a"}]),
        ("continue_final_message", True),
        ("reasoning", {"generate_summary": "detailed"}),
        ("input", "x" * 32768),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_needs_state_or_is_malformed_is_refused(server, field, value):
    assert error_of(server.post(RESPONSES, **{"input": "a", field: value}), 400)["param"] == field


def test_a_stateless_client_gets_plain_reasoning_in_place_of_encrypted(reciting):
    stateless = {"store": False, "include": ["reasoning.encrypted_content"]}
    reasoning, message = reciting.ok(RESPONSES, **GREEDY, input="Why", **stateless)["output"]
    assert reasoning["content"][0]["text"] == "let me see"
    assert message["content"][0]["logprobs"] == []
