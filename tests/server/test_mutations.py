"""Valid requests with one part replaced, at any depth, never meet an internal error."""

import copy
import random

import pytest

from tests.server.support import CHAT, COMPLETIONS, RESPONSES

ODD = [None, True, -1, 0, 1.5, 2**31, 10**30, 1e308, "", "\0", "{", "assistant", "function"]
ODD += [[], [[]], [None], [1], ["a"], {}, {"type": {}}, {"type": "function"}, {"function": []}]

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1]}}, "required": ["a"]}
FUNCTION = {"name": "f", "description": "d", "parameters": SCHEMA, "strict": True}
CALL = {"name": "f", "arguments": '{"city": "Paris"}'}
COMMON = {"stream": True, "seed": 1, "stop": ["x"], "logit_bias": {"5": 1}, "bad_words": ["red"]}
COMMON |= {"truncate_prompt_tokens": 8, "top_k": 1, "stop_token_ids": [5], "priority": 0}
MESSAGES = [
    {"role": "developer", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "reasoning": "b", "tool_calls": [{"id": "c", "function": CALL}]},
    {"role": "tool", "tool_call_id": "c", "content": "d"},
]
TOOLS = [{"type": "function", "function": FUNCTION}]
BODIES = {
    CHAT: {
        "messages": MESSAGES,
        "tools": TOOLS,
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        "chat_template_kwargs": {"opening": "a", "documents": [{"text": "b"}]},
    },
    COMPLETIONS: {
        "prompt": [[5, 6], [7]],
        "echo": True,
        "logprobs": 1,
        "n": 2,
        "structured_outputs": {"json": SCHEMA, "whitespace_pattern": " "},
    },
    RESPONSES: {
        "input": [
            {"type": "reasoning", "content": [{"text": "a"}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "b"}]},
            {"type": "function_call", "call_id": "c", **CALL},
            {"type": "function_call_output", "call_id": "c", "output": "d"},
        ],
        "tools": [{"type": "function", **FUNCTION}],
        "tool_choice": {
            "type": "allowed_tools",
            "mode": "auto",
            "tools": [{"type": "function", "name": "f"}],
        },
        "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    },
    "/tokenize": {"messages": MESSAGES, "tools": TOOLS, "return_token_strs": True},
}


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("route", BODIES)
def test_no_mutation_is_an_internal_error(reciting, route):
    rng, statuses = random.Random(0), set()
    length = {"max_output_tokens" if route == RESPONSES else "max_tokens": 1}
    for _ in range(100):
        body = copy.deepcopy(BODIES[route] | COMMON)
        parent, key = rng.choice(list(places(body)))
        parent[key] = rng.choice(ODD)
        response = reciting.post(route, **body, **length)
        assert "internal_error" not in response.text, (body, reciting.log[-2000:])
        statuses.add(response.status_code)
    assert statuses == {200, 400}
