"""Valid bodies for the routes, and servers in this process to send them to."""

import contextlib
import json

import httpx
import msgspec

from hotloop import EngineArgs
from hotloop.client.server.engine import ServedEngine
from hotloop.client.server.service import Service
from hotloop.client.server.settings import Settings
from hotloop.client.server.web.app import build_app
from hotloop.client.server.web.routes import ADMIN_ROUTES, ROUTES
from tests.fuzz.subjects import SMALL, SUBJECTS
from tests.server.conftest import TEMPLATE
from tests.support.structured import save_tokenizer

BY_PATH = {route.path: route for route in ROUTES + ADMIN_ROUTES}
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"

KEYWORDS = "type enum const items prefixItems anyOf oneOf allOf not $ref $defs properties required"
KEYWORDS += " additionalProperties patternProperties pattern format minimum maximum multipleOf"
KEYWORDS += " minLength maxLength minItems maxItems role content name id tool_calls text"
KEYWORDS = KEYWORDS.split()

_LIST = {"type": "array", "items": {"$ref": "#/$defs/n"}, "maxItems": 2}
_PROPERTIES = {"a": {"enum": [1, "b"]}, "b": {"anyOf": [_LIST, {"pattern": "^[ab]+$"}]}}
_SCHEMA = {"type": "object", "properties": _PROPERTIES, "required": ["a"]}
_SCHEMA["$defs"] = {"n": {"type": "number", "minimum": 0, "maximum": 9.5}}
_FUNCTION = {"name": "f", "description": "d", "parameters": _SCHEMA, "strict": True}
_CALL = {"name": "f", "arguments": '{"city": "Paris"}'}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_MESSAGES = [
    {"role": "developer", "content": [{"type": "text", "text": "a"}]},
    {"role": "assistant", "reasoning": "b", "tool_calls": [{"id": "c", "function": _CALL}]},
    {"role": "tool", "tool_call_id": "c", "content": "d"},
]
_ITEMS = [
    {"type": "reasoning", "content": [{"text": "a"}]},
    {"role": "assistant", "content": [{"type": "output_text", "text": "b"}]},
    {"type": "function_call", "call_id": "c", **_CALL},
    {"type": "function_call_output", "call_id": "c", "output": "d"},
]
_COMMON = {"seed": 1, "stop": ["x"], "logit_bias": {"5": 1}, "bad_words": ["red"], "top_k": 3}
_COMMON |= {"truncate_prompt_tokens": 8, "stop_token_ids": [5], "vllm_xargs": {}}
_CHAT = {"messages": _MESSAGES, "max_tokens": 2, "logprobs": True, "top_logprobs": 1} | _COMMON
_TEXT = {"prompt": "a é", "max_tokens": 2, "seed": 1}
_RESPONSE = {"input": _ITEMS, "max_output_tokens": 2, "top_logprobs": 1} | _COMMON
_ALLOWED = {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "function", "name": "f"}]}
_GRAMMARS = [{"regex": r"(a|\d{1,3})+[^b]"}, {"choice": ["a", "b"]}, {"json": json.dumps(_SCHEMA)}]
_GRAMMARS += [{"grammar": 'root ::= "a" [0-9]+ | root'}, {"grammar": 'start: "a" N\nN: /[0-9]+/'}]
_GRAMMARS += [{"json": _SCHEMA, "whitespace_pattern": " ?"}]

TEXT = [
    (CHAT, _CHAT | {"chat_template_kwargs": {"opening": "a", "documents": [{"text": "b"}]}}),
    (CHAT, _CHAT | {"tools": _TOOLS, "tool_choice": {"type": "function", "function": _CALL}}),
    (
        CHAT,
        _CHAT | {"response_format": {"type": "json_schema", "json_schema": {"schema": _SCHEMA}}},
    ),
    (COMPLETIONS, _TEXT | _COMMON | {"prompt": [[5, 6], [7]], "echo": True, "logprobs": 1, "n": 2}),
    (COMPLETIONS, _TEXT | {"prompt_logprobs": 1, "return_token_ids": True}),
    *((COMPLETIONS, _TEXT | {"structured_outputs": each}) for each in _GRAMMARS),
    (
        RESPONSES,
        _RESPONSE | {"tools": [{"type": "function", **_FUNCTION}], "tool_choice": _ALLOWED},
    ),
    (RESPONSES, _RESPONSE | {"text": {"format": {"type": "json_schema", "schema": _SCHEMA}}}),
    ("/tokenize", {"messages": _MESSAGES, "tools": _TOOLS, "return_token_strs": True}),
    ("/detokenize", {"tokens": [5, 200]}),
]
_PAIRS = [(f"{at}/score", {"text_1": "a", "text_2": ["b", "c"]}) for at in ("", "/v1")]
_PAIRS += [(f"{at}/rerank", {"query": "a", "documents": ["b", "c"]}) for at in ("", "/v1", "/v2")]
EMBEDDER = [("/v1/embeddings", {"input": x, "dimensions": 4}) for x in ("a", [[5, 6], [7]])] * 3
EMBEDDER += _PAIRS
CLASSIFIER = [("/classify", {"input": ["a", "b c"], "truncate_prompt_tokens": 2}), *_PAIRS]


def with_image(url):
    sizes = {"mm_processor_kwargs": {"size": {"longest_edge": 300}, "image_std": [1, 1, 1]}}
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "auto"}}, "a"]
    chat = {"messages": [{"role": "user", "content": parts}]}
    items = [{"role": "user", "content": [{"type": "input_image", "image_url": url}]}]
    return [
        (CHAT, chat | {"max_tokens": 1, "seed": 1}),
        (RESPONSES, {"input": items, "max_output_tokens": 1, "seed": 1} | sizes),
        ("/tokenize", chat | sizes),
    ]


def text_model(folder):
    folder.mkdir(exist_ok=True)
    SUBJECTS["llama"](folder)
    return {"model": save_tokenizer(folder), "chat_template": TEMPLATE}


@contextlib.asynccontextmanager
async def served(arguments, **options):
    """The service, and a client of its application."""
    settings = Settings(max_num_queued_reqs=16, **options)
    with ServedEngine(EngineArgs(**SMALL | arguments)) as engine:
        service = Service(engine, settings)
        transport = httpx.ASGITransport(build_app(service, settings))
        headers = {"Authorization": "Bearer key"}
        async with httpx.AsyncClient(transport=transport, headers=headers) as http:
            http.base_url = "http://127.0.0.1"
            yield service, http


def check_reply(path, response, caplog):
    """It has the type that its route documents. Returns whether it is a refusal."""
    route, kind = BY_PATH[path], response.headers["content-type"]
    logged, _ = caplog.text[-800:], caplog.clear()
    is_fault = response.status_code >= 500 or "internal_error" in response.text
    assert not is_fault, logged or response.text
    if response.status_code != 200:
        assert response.json()["error"]["message"]
    elif "event-stream" in kind:
        for line in response.text.split("\n"):
            if line.startswith("data: {"):
                _decode_as_any(line[6:], route.events)
    elif "json" in kind:
        replies = route.response
        _decode_as_any(response.text, replies if isinstance(replies, tuple) else (replies,))
    return response.status_code != 200


def _decode_as_any(text, kinds):
    for kind in kinds[1:]:
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.json.decode(text, type=kind)
    return msgspec.json.decode(text, type=kinds[0])
