"""The OpenAPI document describes what the server takes and gives."""

import json
import re

import openai
import pytest
from jsonschema import Draft202012Validator

from hotloop.client.server.pooling_messages import ROUTES as POOLING
from hotloop.client.server.web.routes import ROUTES
from tests.server.support import CHAT, COMPLETIONS, RESPONSES, Weather, user

JSON = "application/json"
FULL = {"max_tokens": 60, "return_token_ids": True, "n": 2, "temperature": 0}
TOOL = openai.pydantic_function_tool(Weather)
FLAT_TOOL = {"type": "function", **TOOL["function"]}
BODIES = {
    CHAT: [
        FULL | {"messages": user("Why"), "logprobs": True, "top_logprobs": 2},
        FULL | {"messages": user("Weather"), "tools": [TOOL]},
    ],
    COMPLETIONS: [FULL | {"prompt": "Mood", "logprobs": 2, "echo": True}],
    RESPONSES: [
        {"input": "Why", "top_logprobs": 2, "temperature": 0},
        {"input": user("Weather"), "tools": [FLAT_TOOL], "max_output_tokens": 60},
    ],
    "/tokenize": [{"prompt": "hello"}],
    "/detokenize": [{"tokens": [5]}],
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
    assert unguarded == {"/health", "/ready", "/metrics"}
    assert "security" not in server.http.get("/openapi.json").text


@pytest.mark.parametrize(
    "route", [r for r in ROUTES if not r.is_form and r.path not in POOLING], ids=lambda r: r.name
)
def test_each_route_takes_and_gives_what_is_documented(reciting, route):
    document = reciting.http.get("/openapi.json").json()
    for schema in document["components"]["schemas"].values():
        if "properties" in schema:  # so that an undocumented field fails
            schema["additionalProperties"] = False

    def check(value, schema):
        Draft202012Validator(schema | {"components": document["components"]}).validate(value)

    method = "post" if route.request else "get"
    operation = document["paths"][route.path][method]
    content = operation["responses"]["200"]["content"]
    for body in BODIES.get(route.path, [None]):
        reply = reciting.http.request(method, route.path.format(model="reciter"), json=body)
        kind = reply.headers["content-type"].partition(";")[0]
        check(reply.json() if kind == JSON else reply.text, content[kind]["schema"])
        if body is not None:
            check(body, operation["requestBody"]["content"][JSON]["schema"])
            refused = reciting.post(route.path, **body, model="other")
            check(refused.json(), operation["responses"]["404"]["content"][JSON]["schema"])
        if "text/event-stream" in content:
            data = content["text/event-stream"]["schema"]["properties"]["data"]
            schema = data.get("anyOf", [data])[0]["contentSchema"]
            with reciting.stream(route.path, **body) as events:
                for event in events:
                    if event != "[DONE]" or route.named_events:
                        check(json.loads(event), schema)
