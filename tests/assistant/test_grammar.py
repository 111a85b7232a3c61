"""What the grammars allow, by llguidance's masks, with each kind of marker."""

import json

import jsonschema
import numpy as np
import pytest
from transformers import AutoTokenizer

from hotloop import StructuredOutputsParams
from hotloop.protocol.errors import InvalidRequestError
from tests.assistant.support import (
    DAYS,
    FORMATS,
    KINDS,
    MARKERS,
    TOOLS,
    WEATHER,
    Vocabulary,
    called,
    closed,
    named,
    said,
    template,
    tool,
    vocabulary,
)
from tests.client.support import sentencepiece_tokenizer

PERSON = closed(name={"type": "string", "maxLength": 8}, age={"enum": [1, 2]})
AS_PERSON = StructuredOutputsParams(json=PERSON)
ALICE = '{"name": "Alice", "age": 2}'
BAD_CALLS = [("get", {"days": 10}), ("get", WEATHER[1]), ("time.now", {"zone": 1})]

each_format = pytest.mark.parametrize("form", FORMATS)


@pytest.fixture(params=KINDS)
def words(request):
    return vocabulary(request.param)


@each_format
def test_auto_allows_text_or_calls_that_fit_their_schemas(words, form):
    sign, write = FORMATS[form]
    plan = words.plan(template(sign))
    for text in ["", "Hello <there> [you].\n", ALICE, f"[{ALICE}]"]:
        assert words.reply(plan, text) == said(text) if text else words.allows(plan, text)
    for call in (WEATHER, DAYS, ("time.now", {})):
        assert words.reply(plan, write([call])) == called(call)
    assert not any(words.allows(plan, write([call])) for call in BAD_CALLS)
    assert not words.allows(plan, write([DAYS]).partition("3")[0])
    if form != "llama":
        assert not words.allows(plan, write([("unknown", {})]))
        assert words.reply(plan, "Wait. " + write([DAYS])) == called(DAYS, content="Wait. ")


@each_format
def test_a_marker_that_is_spelled_out_opens_a_call_too(words, form):
    sign, write = FORMATS[form]
    plan = words.plan(template(sign))
    assert words.reply(plan, *write([DAYS])) == called(DAYS)
    assert not words.allows(plan, *write(BAD_CALLS[:1]))


@each_format
@pytest.mark.parametrize("choice", ["auto", "required"])
def test_several_calls_need_parallel_tool_calls(words, form, choice):
    sign, write = FORMATS[form]
    several, single = (
        words.plan(template(sign), tool_choice=choice, parallel_tool_calls=parallel)
        for parallel in (None, False)
    )
    assert words.reply(single, write([DAYS])) == called(DAYS)
    assert not words.allows(single, write([DAYS, WEATHER]))
    if "llama" in form:
        assert not words.allows(several, write([DAYS, WEATHER]))
    else:
        assert words.reply(several, write([DAYS, WEATHER])) == called(DAYS, WEATHER)


@each_format
def test_tool_choice_narrows_what_may_be_said(words, form):
    sign, write = FORMATS[form]
    texts = ["", "Hello", write([DAYS]), write([WEATHER]), write([DAYS, DAYS])]
    subset = {"mode": "required", "tools": [named("get_weather")]}
    for choice, allowed in [
        ("required", [False, False, True, True, "llama" not in form]),
        (named("get"), [False, False, True, False, False]),
        ({"type": "allowed_tools", "allowed_tools": subset}, [False, False, False, True, False]),
    ]:
        plan = words.plan(template(sign), tool_choice=choice)
        assert [words.allows(plan, text) for text in texts] == allowed
    plan = words.plan(template(sign), tool_choice="none")
    assert words.reply(plan, "Hello") == said("Hello")
    if form == "llama":
        assert words.reply(plan, write([DAYS])) == said(write([DAYS]))
    else:
        assert not words.allows(plan, write([DAYS]))
        assert not words.allows(plan, *write([DAYS]))


@each_format
@pytest.mark.parametrize(
    ("answer", "good", "bad"),
    [
        (AS_PERSON, ALICE, '{"name": "Alice"}'),
        (AS_PERSON, '{"name": "get", "age": 1}', "Hello"),
        (StructuredOutputsParams(json={"type": "array"}), '["T", {"name": "get"}]', "{}"),
        (StructuredOutputsParams(json_object=True), '{"name": "get", "x": []}', "[]"),
        (StructuredOutputsParams(choice=["<", "yes"]), "<", "no"),
        (StructuredOutputsParams(regex=r"\{\d+\}"), "{12}", "{}"),
        (StructuredOutputsParams(grammar='start: call+\ncall: "a" | "b"'), "ab", "c"),
    ],
)
def test_tools_with_a_response_format_leave_both_reachable(words, form, answer, good, bad):
    sign, write = FORMATS[form]
    plan = words.plan(template(sign + "<think>"), structured_outputs=answer)
    for thought, reasoning in [("", ""), ("<think>Hm</think>\n\n", "Hm")]:
        assert words.reply(plan, thought + good) == said(good, reasoning)
        assert words.reply(plan, thought + write([DAYS])) == called(DAYS, reasoning=reasoning)
        assert not words.allows(plan, thought + bad)
        assert not words.allows(plan, thought + write(BAD_CALLS[:1]))


@pytest.mark.parametrize("form", ["hermes", "llama"])
def test_references_point_into_the_tools_own_schema(form):
    sign, write = FORMATS[form]
    words = vocabulary("special")
    node = closed(next={"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]})
    tools = [
        tool("walk", {"$ref": "#/$defs/Node", "$defs": {"Node": node}}),
        tool("count", closed(n={"$ref": "#/$defs/Node"}) | {"$defs": {"Node": {"const": 1}}}),
    ]
    plan = words.plan(template(sign), tools=tools, structured_outputs=AS_PERSON)
    for call in [("walk", {"next": {"next": None}}), ("count", {"n": 1})]:
        assert words.reply(plan, write([call])) == called(call)
    assert not words.allows(plan, write([("walk", {"next": 1})]))


@pytest.mark.parametrize(("opener", "closer"), [("<think>", "</think>"), ("[THINK]", "[/THINK]")])
def test_a_schema_binds_only_what_follows_the_reasoning(words, opener, closer):
    def plan(opening):
        return words.plan(template(opener, opening), tools=None, structured_outputs=AS_PERSON)

    optional, opened, over = plan(""), plan(opener + "\n"), plan(opener + closer)
    thought = "Not { JSON" + closer
    assert words.reply(optional, opener + thought + ALICE) == said(ALICE, "Not { JSON")
    assert words.reply(optional, *(opener + thought), ALICE) == said(ALICE, "Not { JSON")
    assert words.reply(optional, ALICE) == said(ALICE)
    assert words.reply(opened, thought + ALICE) == said(ALICE, "Not { JSON")
    for text in (ALICE, thought, thought + "Hello"):
        assert not words.allows(opened, text)
        assert not words.allows(optional, opener + text)
    assert over.structured_outputs is AS_PERSON


@pytest.mark.parametrize(
    "request_", [{}, {"tool_choice": "none"}, {"structured_outputs": AS_PERSON}]
)
def test_reasoning_may_mention_the_marker_of_a_call(words, request_):
    plan = words.plan(template("<tool_call> <think>"), **request_)
    thought = "I could write <tool_call> and </tool_call>."
    assert words.reply(plan, f"<think>{thought}</think>{ALICE}") == said(ALICE, thought)


@each_format
def test_an_answer_that_is_held_to_a_regex_cannot_pass_for_a_call(words, form):
    sign, write = FORMATS[form]
    plan = words.plan(template(sign), structured_outputs=StructuredOutputsParams(regex="(?s:.+)"))
    assert words.reply(plan, ALICE) == said(ALICE)
    assert words.reply(plan, write([DAYS])) == called(DAYS)
    assert not words.allows(plan, *write(BAD_CALLS[:1]))


def test_newlines_that_belong_to_a_bound_answer_are_kept(words):
    answer = StructuredOutputsParams(regex=r"\n\nx")
    plan = words.plan(template("", "<think>"), tools=None, structured_outputs=answer)
    assert words.reply(plan, "a</think>\n\n\n\nx") == said("\n\nx", "a")
    assert not words.allows(plan, "a</think>\n\nx")


def test_a_model_with_no_known_format_can_still_be_made_to_call(words):
    plan = words.plan(template(""), tool_choice="required", structured_outputs=AS_PERSON)
    text = FORMATS["granite"][1]([DAYS, WEATHER]).removeprefix("<|tool_call|>")
    assert words.reply(plan, text) == called(DAYS, WEATHER)
    assert not words.allows(plan, ALICE)


@pytest.mark.parametrize(
    "form",
    [
        pytest.param("hermes", marks=pytest.mark.slow),
        "llama",
        pytest.param("mistral args", marks=pytest.mark.slow),
        "granite",
    ],
)
def test_the_most_tools_that_a_request_may_have_can_be_called(form):
    words, (sign, write) = vocabulary("special"), FORMATS[form]
    tools = [tool(f"tool_{n}", closed(**{f"key_{n}": {"type": "string"}})) for n in range(512)]
    if form in ("llama", "granite"):
        with pytest.raises(InvalidRequestError, match="the limit is 128"):
            words.plan(template(sign), tools=tools[:129])
        del tools[128:]
    call = ("tool_99", {"key_99": "x"})
    for request in [{}, {"tool_choice": "required"}, {"structured_outputs": AS_PERSON}]:
        plan = words.plan(template(sign), tools=tools, **request)
        assert words.reply(plan, write([call])) == called(call)


def wander(words, plan, rng, favoured):
    """A reply by a model that knows nothing, but likes some tokens. None if it does not end."""
    matcher, token_ids = words.matcher(plan), []
    while len(token_ids) < 700:
        allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)
        assert not matcher.is_error(), matcher.get_error()
        liked = [token for token in favoured(rng) if allowed[token]]
        token = liked[0] if liked else int(rng.choice(np.flatnonzero(allowed)))
        if token == words.eos:
            return token_ids
        assert matcher.consume_token(token), matcher.get_error()
        token_ids.append(token)
    return None


@each_format
def test_whatever_the_masks_allow_is_read_as_valid_calls_or_a_valid_answer(words, form):
    rng = np.random.default_rng(0)
    likes = [words.eos, *words.encode(*MARKERS, *'{["', "name", "get")]
    schemas = {t["function"]["name"]: t["function"]["parameters"] or closed() for t in TOOLS}
    seen = 0
    for request in [{}, {"tool_choice": "required"}, {"structured_outputs": AS_PERSON}]:
        plan = words.plan(template(FORMATS[form][0] + "<think>"), **request)
        for _ in range(8):
            if (reply := wander(words, plan, rng, lambda rng: rng.choice(likes, 12))) is None:
                continue
            _, content, calls, reason = words.read(plan, reply)
            for name, arguments in calls:
                jsonschema.validate(json.loads(arguments), schemas[name])
            seen += len(calls)
            assert reason == ("tool_calls" if calls else "stop")
            if request and calls:
                assert not content
            elif request:
                jsonschema.validate(json.loads(content), request["structured_outputs"].json)
    assert seen


@each_format
def test_a_model_that_loves_newlines_still_finishes_its_call(form):
    words = vocabulary("special")
    plan = words.plan(template(FORMATS[form][0]), tool_choice=named("get"))
    likes = words.encode("\n")
    reply = wander(words, plan, np.random.default_rng(0), lambda _: likes)
    assert words.read(plan, reply)[3] == "tool_calls"


@each_format
def test_a_sentencepiece_model_may_put_spaces_around_its_markers(form):
    pretrained, (sign, write) = sentencepiece_tokenizer(), FORMATS[form]
    pretrained.add_tokens(MARKERS, special_tokens=True)
    words = Vocabulary(pretrained)
    for choice in ("auto", "required"):
        plan = words.plan(template(sign), tool_choice=choice)
        assert words.reply(plan, " " + write([WEATHER]) + " ") == called(WEATHER)


@pytest.mark.slow
def test_granites_own_tokenizer_and_template():
    words = Vocabulary(AutoTokenizer.from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct"))
    plan, write = words.plan(None), FORMATS["granite"][1]
    for opener in ("<|tool_call|>", "<tool_call>", ""):
        good, bad = (write(c).replace("<|tool_call|>", opener) for c in ([WEATHER], BAD_CALLS))
        assert words.reply(plan, good) == called(WEATHER)
        assert not words.allows(plan, bad)
    assert words.reply(plan, "[1] is a list.") == said("[1] is a list.")
