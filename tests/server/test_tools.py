"""Tool calls and reasoning in chat completions, through the openai SDK."""

import functools

import openai
import pytest

from tests.server.support import CHAT, HELLO, Verdict, Weather, error_of, user

TOOLS = [openai.pydantic_function_tool(Weather), openai.pydantic_function_tool(Verdict)]


def both_ways(server, text, **options):
    """The whole reply's choices, once they are known to equal the stream's."""
    options = {"model": "reciter", "messages": user(text), "temperature": 0} | options
    whole = server.sdk.chat.completions.parse(**options).choices
    with server.sdk.chat.completions.stream(**options) as stream:
        streamed = stream.get_final_completion().choices
    assert list(map(gist, whole)) == list(map(gist, streamed))
    return whole


def gist(choice):
    message = choice.message
    calls = [(c.function.name, c.function.parsed_arguments) for c in message.tool_calls or ()]
    return getattr(message, "reasoning", None), message.content or None, calls, choice.finish_reason


def test_the_model_chooses_between_a_call_and_text(reciting):
    (choice,) = both_ways(reciting, "Weather", tools=TOOLS[:1])
    (call,) = choice.message.tool_calls
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    assert isinstance(call.function.parsed_arguments, Weather)
    (choice,) = both_ways(reciting, "Colours:", tools=TOOLS)
    assert gist(choice) == (None, "red green blue", [], "stop")


@pytest.mark.parametrize("name", ["Weather", "Verdict"])
def test_a_call_can_be_demanded_by_name(reciting, name):
    wanted = {"type": "function", "function": {"name": name}}
    (choice,) = both_ways(reciting, "Colours:", tools=TOOLS, tool_choice=wanted)
    (call,) = choice.message.tool_calls
    assert type(call.function.parsed_arguments).__name__ == call.function.name == name


def test_calls_can_be_required_forbidden_and_held_to_one(reciting):
    def reply(**options):
        body = {"messages": user("Weather"), "tools": TOOLS, "max_tokens": 100, "temperature": 0}
        return reciting.ok(CHAT, **body, **options, logit_bias={opener: 100, end: -50})["choices"][
            0
        ]

    opener, end = reciting.ok("/tokenize", prompt="<tool_call><|im_end|>")["tokens"]
    assert len(reply(tool_choice="required")["message"]["tool_calls"]) > 1
    single = reply(tool_choice="required", parallel_tool_calls=False)
    assert (len(single["message"]["tool_calls"]), single["finish_reason"]) == (1, "tool_calls")
    assert "tool_calls" not in reply(tool_choice="none")["message"]


def test_each_choice_streams_its_own_call_with_one_id_and_one_name(reciting):
    options = {"model": "reciter", "messages": user("Weather"), "tools": TOOLS, "n": 4, "seed": 3}
    whole = reciting.sdk.chat.completions.create(**options).choices
    deltas = [[] for _ in whole]
    for chunk in reciting.sdk.chat.completions.create(**options, stream=True):
        deltas[chunk.choices[0].index] += chunk.choices[0].delta.tool_calls or []
    for choice, (first, *rest) in zip(whole, deltas, strict=True):
        (call,) = choice.message.tool_calls
        assert (first.type, first.function.name) == ("function", call.function.name)
        assert {(delta.id, delta.function.name, delta.index) for delta in rest} == {(None, None, 0)}
        assert "".join(delta.function.arguments for delta in rest) == call.function.arguments
    assert len({first.id for first, *_ in deltas}) == 4


@pytest.mark.slow
def test_a_call_that_is_cut_off_anywhere_ends_with_length(reciting):
    options = {"model": "reciter", "messages": user("Weather"), "tools": TOOLS[1:]}
    create = functools.partial(reciting.sdk.chat.completions.create, temperature=0)
    for length in range(1, create(**options).usage.completion_tokens):
        assert create(**options, max_tokens=length).choices[0].finish_reason == "length"
        *_, last = create(**options, max_tokens=length, stream=True)
        assert last.choices[0].finish_reason == "length"


def test_tools_beside_a_response_format_leave_both_outcomes_open(reciting):
    options = {"tools": TOOLS[:1], "response_format": Verdict}
    (called,) = both_ways(reciting, "Weather", **options)
    assert isinstance(called.message.tool_calls[0].function.parsed_arguments, Weather)
    (answered,) = both_ways(reciting, "Colours:", **options)
    assert isinstance(answered.message.parsed, Verdict)
    assert not answered.message.tool_calls


def test_a_reply_can_be_sent_back_with_its_result(reciting):
    (choice,) = both_ways(reciting, "Weather", tools=TOOLS[:1])
    (call,) = choice.message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "Mood"}
    messages = [*user("Weather"), choice.message, result]
    reply = reciting.sdk.chat.completions.create(
        model="reciter", messages=messages, temperature=0, extra_body={"return_token_ids": True}
    )
    city = call.function.parsed_arguments.city
    expected = f"Weather[calls][{call.id} Weather {city}][answer to {call.id}]Mood"
    assert reciting.ok("/detokenize", tokens=reply.prompt_token_ids)["prompt"] == expected
    assert reply.choices[0].message.content == "🦩 today"


def test_reasoning_has_its_own_field_and_a_schema_binds_what_follows(reciting):
    assert gist(*both_ways(reciting, "Why")) == ("let me see", "Because", [], "stop")
    (choice,) = both_ways(reciting, "Why", response_format=Verdict)
    assert choice.message.reasoning == "let me see"
    assert isinstance(choice.message.parsed, Verdict)


@pytest.mark.parametrize(
    "options", [{"reasoning_effort": "none"}, {"extra_body": {"include_reasoning": False}}]
)
def test_reasoning_can_be_switched_off_or_left_out(reciting, options):
    assert gist(*both_ways(reciting, "Why", **options)) == (None, "Because", [], "stop")


def test_what_the_template_has_no_place_for_is_refused(server):
    for field, value in (("tools", TOOLS), ("reasoning_effort", "high")):
        assert error_of(server.post(CHAT, messages=HELLO, **{field: value}), 400)["param"] == field
    server.ok(CHAT, messages=HELLO, max_tokens=1, tools=TOOLS, tool_choice="none")
