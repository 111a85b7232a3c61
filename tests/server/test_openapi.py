"""The OpenAPI document describes what the server takes and gives."""

import json
import re

import msgspec
import pytest

from hotloop.client.server.web.routes import ROUTES
from tests.server.support import CHAT, COMPLETIONS, HELLO

FULL = {"max_tokens": 2, "return_token_ids": True, "n": 2}
BODIES = {
    CHAT: FULL | {"messages": HELLO, "logprobs": True, "top_logprobs": 2},
    COMPLETIONS: FULL | {"prompt": "hello", "logprobs": 2, "echo": True},
    "/tokenize": {"prompt": "hello"},
    "/detokenize": {"tokens": [5]},
}


def test_every_reference_resolves_and_keys_are_declared_where_needed(reciting, server):
    text = reciting.http.get("/openapi.json").text
    document = json.loads(text)
    referenced = set(re.findall(r'"#/components/schemas/(\w+)"', text))
    assert referenced == document["components"]["schemas"].keys()
    unguarded = {
        path
        for path, methods in document["paths"].items()
        if not any("security" in operation for operation in methods.values())
    }
    assert unguarded == {"/health", "/ready"}
    assert "security" not in server.http.get("/openapi.json").text


@pytest.mark.parametrize("route", ROUTES[:-1], ids=lambda route: route.name)
def test_each_route_answers_with_its_documented_type(server, route):
    method, body = "post" if route.request else "get", BODIES.get(route.path)
    documented = server.http.get("/openapi.json").json()["paths"][route.path][method]
    content = documented["responses"]["200"]["content"]
    assert content["application/json"]["schema"]["$ref"].endswith(f"/{route.response.__name__}")
    reply = server.http.request(method, route.path.format(model="tiny"), json=body).content
    assert msgspec.json.encode(msgspec.json.decode(reply, type=route.response)) == reply
    assert ("text/event-stream" in content) == (route.path in (CHAT, COMPLETIONS))
    if route.event:
        with server.stream(route.path, **body, stream_options={"include_usage": True}) as events:
            *chunks, _ = events
        decoded = [msgspec.json.decode(chunk, type=route.event) for chunk in chunks]
        assert [msgspec.json.encode(chunk).decode() for chunk in decoded] == chunks
