"""Bad requests, limits, keys and faults."""

import hmac
import json
import logging
from unittest import mock

import httpx
import openai
import pytest

from hotloop.client.server import limits
from hotloop.client.server.parsing import Parser
from hotloop.client.server.requests import CompletionRequest
from hotloop.client.server.web.auth import RequireKey
from hotloop.client.server.web.routes import ROUTES
from tests.server.support import CHAT, COMPLETIONS, HELLO, error_of

BASES = {CHAT: {"messages": HELLO, "max_tokens": 2}, COMPLETIONS: {"prompt": "a", "max_tokens": 2}}
HUGE = "é" * (limits.MAX_TOKENIZED // 2 + 1)

EITHER_ROUTE = [
    ("tools", [{"type": "function", "function": {"name": "f"}}]),
    ("tool_choice", "required"),
    ("functions", [{"name": "f"}]),
    ("response_format", {"type": "json_schema"}),
    ("response_format", {"type": "structural_tag"}),
    ("response_format", {}),
    ("structured_outputs", {"regexp": "a"}),
    ("structured_outputs", {"regex": "a", "choice": ["a"]}),
    ("structured_outputs", {"regex": "("}),
    ("guided_json", "{"),
    ("guided_choice", []),
    ("store", True),
    ("max_output_tokens", 5),
    ("reasoning", {"effort": "low"}),
    ("response_format", {"type": "json_object", "schema": {}}),
    ("use_beam_search", True),
    ("best_of", 2),
    ("suffix", "end"),
    ("temperature", -1),
    ("temperature", "hot"),
    ("temperature", "inf"),
    ("top_k", 1.5),
    ("seed", 2**64),
    ("priority", 2**63),
    ("n", limits.MAX_N + 1),
    ("n", 13),
    ("stop", ["a"] * (limits.MAX_STOP_STRINGS + 1)),
    ("stop", "a" * (limits.MAX_STOP_LENGTH + 1)),
    ("logit_bias", {"320": 1}),
    ("logit_bias", {"word": 1}),
    ("stop_token_ids", [320]),
    ("bad_words", ["a"] * 513),
    ("min_tokens", 3),
    ("max_tokens", 0),
    ("truncate_prompt_tokens", 0),
    ("cache_salt", ""),
]
BAD_PROMPTS = ["", [], [[]], [-1], [320], [2**40], [1, "a"], ["a", 1], ["a", ""], None]
BAD_PROMPTS += [[1] * 32768, ["a"] * (limits.MAX_PROMPTS + 1)]
BAD_MESSAGES = [[], [{}], ["hi"], [{"role": "user"}], [{"role": "narrator", "content": "a"}]]
BAD_MESSAGES += [[{"role": "user", "content": 5}], [{"role": "user", "content": "x" * 32768}]]
BAD_MESSAGES += [[{"role": "assistant", "content": None, "function_call": {"name": "f"}}]]
CASES = [(route, *case) for route in BASES for case in EITHER_ROUTE]
CASES += [(COMPLETIONS, "prompt", prompt) for prompt in BAD_PROMPTS]
CASES += [(CHAT, "messages", messages) for messages in BAD_MESSAGES]
CASES += [(COMPLETIONS, "logprobs", 21), (CHAT, "top_logprobs", 1), (CHAT, "echo", True)]


@pytest.mark.parametrize(("route", "field", "value"), CASES, ids=lambda x: str(x)[:24])
def test_a_bad_field_is_a_400_that_names_it_even_when_streaming(server, route, field, value):
    for stream in (False, True):
        response = server.post(route, **BASES[route] | {field: value, "stream": stream})
        error = error_of(response, 400)
        assert (error["param"], error["type"]) == (field, "invalid_request_error")
    assert server.load() == (0, 0, 0)


@pytest.mark.parametrize(
    ("route", "body", "field"),
    [
        (COMPLETIONS, {"prompt": "a", "stream_options": {}}, "stream_options"),
        (COMPLETIONS, {"prompt": "a", "stream": True, "prompt_logprobs": 1}, "prompt_logprobs"),
        (COMPLETIONS, {"prompt": [5] * 32000, "n": 8, "echo": True, "logprobs": 20}, "echo"),
        (COMPLETIONS, {"prompt": HUGE, "truncate_prompt_tokens": 8}, "prompt"),
        (
            COMPLETIONS,
            {"prompt": ["a"] * 12, "allowed_token_ids": [5] * 700_000},
            "allowed_token_ids",
        ),
        ("/tokenize", {"prompt": HUGE}, "prompt"),
        (CHAT, {}, "messages"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "messages"),
        ("/detokenize", {"tokens": [2**40]}, "tokens"),
    ],
)
def test_fields_that_do_not_fit_together_are_refused(server, route, body, field):
    assert error_of(server.post(route, **body), 400)["param"] == field


def test_values_that_ask_for_nothing_are_accepted(server):
    neutral = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "stop": []}
    neutral |= {"best_of": 1, "guided_json": None, "temperature": None, "priority": 3}
    for route, base in BASES.items():
        assert len(server.ok(route, **base, **neutral)["choices"]) == 1


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "a", "top_p": NaN}', "not valid JSON"),
        (b"[]", "JSON object"),
        (b'{"a": %b}' % (b"[" * 64 + b"]" * 64), "nested"),
        (b"[" * 100_000, "nested"),
    ],
    ids=range(7),
)
def test_a_malformed_body_is_a_400(server, body, cause):
    assert cause in error_of(server.http.post(COMPLETIONS, content=body), 400)["message"]


def test_a_lone_surrogate_in_json_inside_json_is_a_400(reciting):
    call = {"id": "a", "function": {"name": "f", "arguments": r'{"city": "\ud800"}'}}
    for route in (CHAT, "/tokenize"):
        response = reciting.post(route, messages=[{"role": "assistant", "tool_calls": [call]}])
        assert error_of(response, 400)["param"] == "messages"
    for schema in (r'{"$ref": "\ud800"}', r'{"const": "\ud800"}', r'"\ud800"'):
        assert error_of(reciting.post(CHAT, messages=HELLO, guided_json=schema), 400)


def test_an_oversized_body_is_a_413_with_or_without_a_length(server):
    body = b" " * (limits.MAX_BODY_BYTES + 1)
    for content in (body, iter([body])):
        error = error_of(server.http.post(COMPLETIONS, content=content), 413)
        assert str(limits.MAX_BODY_BYTES) in error["message"]


@pytest.mark.parametrize(("words", "told"), [(40_000, "has 40001 tokens, "), (2_000_000, "alone")])
def test_a_long_prompt_has_openais_code_and_is_not_read_to_its_end(server, words, told):
    error = error_of(server.post(COMPLETIONS, prompt=" red" * words), 400)
    assert error["code"] == "context_length_exceeded"
    assert told in error["message"]


def test_unknown_routes_and_methods_get_the_same_error_shape(server):
    assert "/v1/images" in error_of(server.post("/v1/images"), 404)["message"]
    response = server.http.get(CHAT)
    assert error_of(response, 405)
    assert response.headers["allow"] == "POST"


def test_an_unknown_field_is_logged_once(server):
    for _ in range(2):
        inner = {"type": "text", "scent": "rose"}
        server.ok(COMPLETIONS, **BASES[COMPLETIONS], flavour="mint", response_format=inner)
    assert server.log.count("'flavour' is unknown") == 1
    assert server.log.count("'response_format.scent' is unknown") == 1


def test_the_log_of_unknown_fields_is_bounded(caplog):
    body = json.dumps({"prompt": "a"} | {f"{i}{'x' * 500}": 1 for i in range(1000)}).encode()
    with caplog.at_level(logging.WARNING):
        assert Parser().parse(body, CompletionRequest).prompt == "a"
    assert 0 < len(caplog.messages) < 300
    assert max(map(len, caplog.messages)) < 200


def test_a_request_that_fails_while_running_tells_why(server):
    masked = {"allowed_token_ids": [2], "min_tokens": 1}
    options = {"model": "tiny", "prompt": "a", "extra_body": masked}
    with pytest.raises(openai.BadRequestError, match="no token could be sampled"):
        server.sdk.completions.create(**options)
    with pytest.raises(openai.APIError, match="no token could be sampled"):
        list(server.sdk.completions.create(**options, stream=True))
    server.wait_for_idle()


def test_an_internal_exception_shows_its_details_only_in_the_log(server):
    create, options = server.sdk.chat.completions.create, {"model": "tiny", "messages": HELLO}
    with pytest.raises(openai.InternalServerError) as early:
        create(**options, user="fail early")
    endless = {"request_id": "fail-late", "ignore_eos": True}
    with pytest.raises(openai.APIError) as late:
        list(create(**options, stream=True, extra_body=endless))
    assert early.value.body == late.value.body
    assert "secret" not in str(early.value.body)
    assert server.log.count("KeyError: 'a secret detail'") == 2
    server.wait_for_idle()
    assert create(**options, max_tokens=1).usage.completion_tokens == 1


@pytest.mark.parametrize("header", [None, "Bearer the-ke", "Bearer", "Basic the-key", "Bearer é"])
def test_only_health_ready_and_metrics_answer_without_the_key(reciting, header):
    headers = {} if header is None else {"Authorization": header.encode()}
    with httpx.Client(base_url=reciting.url, headers=headers, trust_env=False) as http:
        for path, method in [*((r.path, "POST" if r.request else "GET") for r in ROUTES)]:
            expected = 200 if path in ("/health", "/ready", "/metrics") else 401
            assert http.request(method, path).status_code == expected, path
        assert error_of(http.get("/unknown"), 401)["code"] == "invalid_api_key"


def test_every_key_is_compared_in_constant_time():
    guard = RequireKey(None, ["first", "a much longer key"], ())
    with mock.patch.object(hmac, "compare_digest", wraps=hmac.compare_digest) as compare:
        assert guard._has_key({"headers": [(b"authorization", b"Bearer first")]})
    assert [list(map(len, call.args)) for call in compare.call_args_list] == [[32, 32]] * 2


def test_any_of_the_keys_is_accepted(reciting):
    assert reciting.sdk.with_options(api_key="another-key").models.list().data
    with pytest.raises(openai.AuthenticationError):
        reciting.sdk.with_options(api_key="wrong").models.list()


def test_only_the_listed_origins_pass_a_preflight(reciting, server):
    def allowed(target, origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        headers["Access-Control-Request-Headers"] = "authorization"
        response = httpx.options(target.url + CHAT, headers=headers, trust_env=False)
        return response.is_success and response.headers["access-control-allow-origin"] == origin

    assert allowed(reciting, "https://app.example")
    assert not allowed(reciting, "https://other.example")
    assert not allowed(server, "https://app.example")
