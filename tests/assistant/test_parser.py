"""Replies are read the same however they are split, and nothing but syntax is dropped."""

import re

import pytest

from hotloop import StructuredOutputsParams
from hotloop.client.server.assistant import CallArguments, CallStart, Content
from tests.assistant.support import (
    DAYS,
    FORMATS,
    WEATHER,
    called,
    parse,
    said,
    template,
    vocabulary,
)


def plan_for(sign, opening="", **request):
    return vocabulary("text").plan(template(sign, opening), **request)


def parse_every_split(plan, text):
    whole = parse(plan, [text])
    assert parse(plan, list(text)) == whole
    for cut in range(len(text) + 1):
        assert parse(plan, [text[:cut], text[cut:]]) == whole, cut
    return whole


@pytest.mark.parametrize("form", FORMATS)
def test_calls_split_at_every_position_equal_the_whole(form):
    sign, write = FORMATS[form]
    calls = [WEATHER] if "llama" in form else [WEATHER, DAYS, ("time.now", {})]
    plan = plan_for(sign + "<think>")
    assert parse_every_split(plan, write(calls)) == called(*calls)
    content = "" if form == "llama" else "1 < 2, [so] I <tool> ask.\n"
    text = f"<think>\nIs </thin> a tag?\n</think>\n\n{content}{write(calls)}\n"
    expected = called(*calls, reasoning="\nIs </thin> a tag?\n", content=content)
    assert parse_every_split(plan, text) == expected


@pytest.mark.parametrize("form", FORMATS)
def test_a_call_that_is_cut_off_is_never_reported_as_whole(form):
    sign, write = FORMATS[form]
    plan, text = plan_for(sign), write([DAYS])
    start, end = text.index('{"days"'), text.index("3}") + 2
    for cut in range(len(text) + 1):
        _, content, calls, reason = parse(plan, list(text[:cut]), "length")
        assert reason == "length"
        if cut <= start:
            assert (content, calls) == (text[:cut], [])
        else:
            assert (content, calls) == ("", [("get", text[start : min(cut, end)])])
        by_stop_string = parse(plan, [text[:cut]], "stop")[3]
        assert by_stop_string == ("tool_calls" if cut >= end else "stop")
    if not form.startswith("llama"):
        both = write([DAYS, DAYS])
        assert parse(plan, [both[: both.rindex("get") + 2]], "stop")[3] == "stop"


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(
    "text",
    [
        " \n",
        "a <tool_cal",
        "[TOOL_CALL] <|python_ta <|tool_call <think>",
        '{"name": "Alice", "parameters": {}}',
        '[{"name": "get", "age": 3}]',
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        "[TOOL_CALLS]get[ARGS]7 <|python_tag|>print(1)",
    ],
)
def test_what_is_not_a_call_is_content(form, text):
    assert parse_every_split(plan_for(FORMATS[form][0] + "<think>"), text) == said(text)


def test_text_between_and_after_calls_is_kept():
    sign, write = FORMATS["hermes"]
    text = f"First {write([DAYS])} then {write([WEATHER])}\nDone."
    expected = called(DAYS, WEATHER, content="First  then \nDone.")
    assert parse_every_split(plan_for(sign), text) == expected


def test_markers_in_arguments_in_reasoning_and_in_a_bound_answer_are_text():
    sign, write = FORMATS["hermes"]
    call = ("get_weather", {"city": "</tool_call> <tool_call> </think>"})
    text = f"<think>{write([DAYS])}</think>{write([call])}"
    expected = called(call, reasoning=write([DAYS]))
    assert parse_every_split(plan_for(sign + "<think>"), text) == expected
    bound = plan_for(sign, structured_outputs=StructuredOutputsParams(regex="(?s).*"))
    assert parse_every_split(bound, "Say " + write([DAYS])) == said("Say " + write([DAYS]))


def test_content_and_arguments_are_passed_on_as_they_arrive_by_each_choice_alone():
    plan = plan_for("<tool_call>")
    one, other = plan.parser(), plan.parser()
    assert one.feed("Sure <tool") == [Content("Sure ")]
    assert other.feed("No") == [Content("No")]
    start, arguments = one.feed('_call>{"name": "get", "arguments": {"da')
    assert (start, arguments) == (CallStart(0, start.id, "get"), CallArguments(0, '{"da'))
    assert one.feed('ys"') == [CallArguments(0, 'ys"')]
    assert other.finish("stop") == ([], "stop")


@pytest.mark.parametrize("form", FORMATS)
def test_ids_have_the_shape_that_the_template_demands(form):
    sign, write = FORMATS[form]
    start = plan_for(sign).parser().feed(write([DAYS]))[0]
    assert re.fullmatch("[a-zA-Z0-9]{9}" if "mistral" in form else r"call_\w{24}", start.id)


@pytest.mark.parametrize(
    ("opening", "text", "expected"),
    [
        ("", "\n<think>a</think>\n\n\nb", said("\nb", "a")),
        ("", "<think>a</think>\nb", said("\nb", "a")),
        ("", "<think>never closed </thi", said("", "never closed </thi")),
        ("", "b <think>a</think>", said("b <think>a</think>")),
        ("<think>\n", "a</think>\n\nb</think>", said("b</think>", "a")),
        ("<think>\n\n</think>\n\n", "\n\n<think>a</think>b", said("\n\n<think>a</think>b")),
    ],
)
def test_reasoning_goes_on_from_where_the_template_left_it(opening, text, expected):
    assert parse_every_split(plan_for("<think>", opening, tools=None), text) == expected


def test_only_the_last_turn_can_open_or_close_the_reasoning():
    for quoted in ("What is <think>", "What is </think>"):
        asked = [{"role": "user", "content": quoted}]
        plan = plan_for("<think>", tools=None, messages=asked)
        assert parse(plan, ["b"]) == said("b")
        assert parse(plan, ["<think>a</think>b"]) == said("b", "a")
    for begun, expected in [
        ("<think>So", said("b", " a")),
        ("<think>So</think>It", said(" a</think>b")),
    ]:
        messages = [*asked, {"role": "assistant", "content": begun}]
        plan = plan_for("<think>", tools=None, messages=messages, continued=True)
        assert parse(plan, [" a</think>b"]) == expected
