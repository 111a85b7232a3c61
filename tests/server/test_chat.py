"""Chat completions, through the openai SDK."""

import json
import select
import socket

import openai
import pytest

from tests.server.support import CHAT, HELLO, RESPONSES, error_of, user


def ask(server, text, **options):
    messages = [{"role": "user", "content": text}]
    return server.sdk.chat.completions.create(
        model="reciter", messages=messages, temperature=0, **options
    )


def rendered(server, messages, **options):
    """The text that the model is given."""
    body = {"messages": messages, "max_tokens": 1, "return_token_ids": True, **options}
    ids = server.ok(CHAT, **body)["prompt_token_ids"]
    assert server.ok("/tokenize", messages=messages, **options)["tokens"] == ids
    return server.ok("/detokenize", tokens=ids)["prompt"]


def test_a_reply_has_its_text_reason_and_usage(reciting):
    reply = ask(reciting, "Colours:", extra_body={"request_id": "mine"})
    assert (reply.id, reply.object, reply.model) == ("chatcmpl-mine", "chat.completion", "reciter")
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", "red green blue")
    assert choice.finish_reason == "stop"
    assert (choice.stop_reason, choice.message.reasoning) == (None, None)  # missing ones raise
    prompt = reciting.ok("/tokenize", prompt="Colours:")["count"]
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, 4)
    assert usage.total_tokens == prompt + 4


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"max_tokens": 2}, "red green", "length"),
        ({"max_tokens": 2, "max_completion_tokens": 1}, "red", "length"),
        ({"stop": "green bl"}, "red ", "stop"),
        ({"stop": ["blue sky"]}, "red green blue", "stop"),
        ({"stop": "gr", "extra_body": {"include_stop_str_in_output": True}}, "red gr", "stop"),
    ],
)
def test_a_stream_and_a_whole_reply_end_alike(reciting, options, text, reason):
    (choice,) = ask(reciting, "Colours:", **options).choices
    assert (choice.message.content, choice.finish_reason) == (text, reason)
    parts = [chunk.choices[0] for chunk in ask(reciting, "Colours:", stream=True, **options)]
    assert "".join(part.delta.content for part in parts) == text
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [reason]
    assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)


def test_the_stream_helper_rebuilds_every_choice_with_its_logprobs(reciting):
    options = {"n": 2, "logprobs": True, "top_logprobs": 3, "temperature": 0}
    messages = [{"role": "user", "content": "Mood"}]
    with reciting.sdk.chat.completions.stream(
        model="reciter", messages=messages, stream_options={"include_usage": True}, **options
    ) as stream:
        reply = stream.get_final_completion()
    assert [choice.message.content for choice in reply.choices] == ["🦩 today"] * 2
    assert reply.usage.completion_tokens == 10
    for choice in reply.choices:
        *said, end = choice.logprobs.content
        assert b"".join(bytes(entry.bytes) for entry in said).decode() == "🦩 today"
        assert end.token == "<|im_end|>"
        for entry in said:
            assert len(entry.top_logprobs) == 3
            assert entry.top_logprobs[0].token == entry.token


def test_usage_is_streamed_only_as_asked(server):
    def usages(**options):
        body = {"messages": HELLO, "max_tokens": 5, "ignore_eos": True, "stream_options": options}
        with server.stream(CHAT, **body) as events:
            *chunks, done = events
        assert done == "[DONE]"
        return [(len(chunk["choices"]), chunk.get("usage")) for chunk in map(json.loads, chunks)]

    assert all(entry == (1, None) for entry in usages())
    *others, (choices, usage) = usages(include_usage=True)
    assert all(entry == (1, None) for entry in others)
    assert (choices, usage["completion_tokens"]) == (0, 5)
    counts = [usage["completion_tokens"] for _, usage in usages(continuous_usage_stats=True)]
    assert counts == sorted(counts)
    assert counts[-1] == 5


def test_cached_tokens_are_reported_and_salts_keep_them_apart(server):
    def cached(salt):
        messages = [{"role": "user", "content": "red green " * 20}]
        usage = server.ok(CHAT, messages=messages, max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"], usage["prompt_tokens"]

    (first, length), (second, _), (other, _) = cached("a"), cached("a"), cached("b")
    assert (first, second, other) == (0, (length - 1) // 16 * 16, 0)


def test_the_developer_role_content_parts_and_null_content_lose_no_text(server):
    parts = [{"type": "text", "text": "red"}, {"type": "text", "text": "green"}]
    messages = [
        {"role": "developer", "content": "blue"},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None},
        *HELLO,
    ]
    expected = "<s>system: blue\nuser: red\ngreen\nassistant: \nuser: hello\nassistant:"
    assert rendered(server, messages).replace("<s> ", "<s>") == expected


def test_an_earlier_reply_may_be_a_refusal_or_empty(reciting):
    replies = [{"content": None, "refusal": "a"}, {}]
    replies += [{"content": [{"type": "refusal", "refusal": "b"}]}]
    assert rendered(reciting, [{"role": "assistant"} | reply for reply in replies]) == "ab"


def test_a_template_gets_its_variables_and_the_roles_that_it_knows(reciting):
    echoed = {"role": "assistant", "content": "b", "tool_calls": None, "refusal": None}
    messages = [{"role": "developer", "content": "a"}, echoed]
    assert rendered(reciting, messages, chat_template_kwargs={"opening": ">"}) == ">[note]ab"


def test_the_final_message_can_be_continued(server):
    messages = [*HELLO, {"role": "assistant", "content": "red"}]
    assert rendered(server, messages, continue_final_message=True).endswith("assistant: red")


def test_a_template_in_a_request_is_neither_run_nor_opened(server, tmp_path):
    path = tmp_path / "template.jinja"
    path.write_text("{{ 'from the file' }}")
    for route in (CHAT, "/tokenize"):
        for template in ("{{ 6 * 7 }}", str(path)):
            response = server.post(route, messages=HELLO, chat_template=template)
            assert error_of(response, 400)["param"] == "chat_template"
            smuggled = {"chat_template": template}
            response = server.post(route, messages=HELLO, chat_template_kwargs=smuggled)
            assert error_of(response, 400)["param"] == "chat_template_kwargs"


def test_a_url_in_a_request_is_not_fetched(server):
    with socket.create_server(("127.0.0.1", 0)) as bait:
        url = f"http://127.0.0.1:{bait.getsockname()[1]}/thing"
        part = {"type": "image_url", "image_url": {"url": url}}
        with pytest.raises(openai.BadRequestError, match="only text parts") as caught:
            server.sdk.chat.completions.create(model="tiny", messages=user([part]))
        assert caught.value.param == "messages"
        file = user([{"type": "input_file", "file_url": url}])
        assert error_of(server.post(RESPONSES, input=file), 400)["param"] == "input"
        response = server.post(CHAT, messages=HELLO, guided_json={"$ref": url})
        assert error_of(response, 400)["param"] == "guided_json"
        assert select.select([bait], [], [], 0) == ([], [], [])


def test_trace_headers_and_a_request_id_are_taken_from_the_headers(server):
    trace = {"traceparent": f"00-{'a' * 32}-{'b' * 16}-01", "tracestate": "vendor=1"}
    headers = trace | {"X-Request-Id": "theirs"}
    chunks = server.sdk.chat.completions.create(
        model="tiny", messages=HELLO, max_tokens=1, stream=True, extra_headers=headers
    )
    assert {chunk.id for chunk in chunks} == {"chatcmpl-theirs"}
    assert server.probe()["trace_headers"] == trace
