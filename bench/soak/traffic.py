"""What the soak sends: a seeded pool of good requests, and bad ones with the answer due to each."""

import json
import random
import string
from dataclasses import dataclass
from typing import Any

from bench.tiny import EOS, VOCAB

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
CONTEXT = 2048
MOST_TOKENS = 200
"""No request that is read to its end generates more."""
PATTERN = "[a-f]{2}-[0-9]{3}"

Body = dict[str, Any]

_SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}},
    "required": ["a"],
    "additionalProperties": False,
}
_TOOLS = [{"type": "function", "function": {"name": "f", "parameters": _SCHEMA}}]
_LARK = f"start: /{PATTERN}/"
_SAMPLING: list[Body] = [
    {},
    {"temperature": 0},
    {"temperature": 0.7, "top_k": 20},
    {"top_p": 0.9, "min_p": 0.01},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"logit_bias": {str(EOS): 5}, "min_tokens": 2},
]


@dataclass(frozen=True)
class Good:
    path: str
    body: Body

    def variant(self, serial: int, stream: bool) -> Body:
        """The same request, with values that no other has had, for a table to grow on."""
        body = self.body | {"request_id": f"r{serial}", "user": f"u{serial}"}
        if stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if serial % 3 == 0:
            body["cache_salt"] = f"s{serial}"
        if serial % 7 == 0:
            body[f"unknown_{serial}"] = 1
        if "guided_grammar" in body:
            body["guided_grammar"] += f" // {serial}"
        return body


@dataclass(frozen=True)
class Bad:
    path: str
    data: bytes
    status: int = 400
    param: str | None = None
    code: str | None = None


def pool(size: int, rng: random.Random) -> list[Good]:
    openings = ["", "", _text(rng, 8), _text(rng, 12)]  # the long ones share cached blocks
    return [_good(index, rng.choice(openings) + _text(rng, 3), rng) for index in range(size)]


def endless(rng: random.Random, stream: bool) -> Good:
    """Unless it is aborted, it runs to the end of the context."""
    body: Body = {"max_tokens": CONTEXT, "ignore_eos": True, "stream": stream}
    body |= rng.choice([{}, {}, {"n": 2}, {"guided_regex": "[a-z]+"}])
    return _asking(rng.choice([COMPLETIONS, CHAT]), _text(rng, 4), body)


def bad(serial: int, rng: random.Random) -> Bad:
    def body(**fields: Any) -> bytes:
        # A rare one is large, so that a server which keeps hold of it shows.
        padding = "x" * 2**18 if rng.random() < 0.02 else ""
        common = {"prompt": "a", "stream": serial % 2 == 0, "user": padding}
        return json.dumps(common | fields).encode()

    role = [{"role": f"r{serial}", "content": "a"}]
    all_masked = {"allowed_token_ids": [EOS], "guided_regex": PATTERN}
    makers = [
        lambda: Bad(COMPLETIONS, body()[:-1]),
        lambda: Bad(COMPLETIONS, b"\xff" + rng.randbytes(40)),
        lambda: Bad(COMPLETIONS, body(temperature=-serial - 1), param="temperature"),
        lambda: Bad(COMPLETIONS, body(max_tokens=f"t{serial}"), param="max_tokens"),
        lambda: Bad(COMPLETIONS, body(n=10**9), param="n"),
        lambda: Bad(COMPLETIONS, body(prompt=[1, VOCAB + serial]), param="prompt"),
        lambda: Bad(
            COMPLETIONS, body(prompt=[1] * CONTEXT), param="prompt", code="context_length_exceeded"
        ),
        lambda: Bad(COMPLETIONS, body(guided_regex=f"({serial}"), param="guided_regex"),
        lambda: Bad(COMPLETIONS, body(**all_masked), code="request_failed"),
        lambda: Bad(COMPLETIONS, body(model=f"m{serial}"), 404, "model", "model_not_found"),
        lambda: Bad(CHAT, json.dumps({"messages": role}).encode(), param="messages"),
        lambda: Bad(f"/v1/{serial}", body(), 404),
    ]
    return rng.choice(makers)()


def _good(index: int, text: str, rng: random.Random) -> Good:
    """Features come round at coprime intervals, so that they meet in every combination."""
    path = CHAT if index % 2 else COMPLETIONS
    body: Body = {"seed": index, "max_tokens": rng.randint(2, 12), "return_token_ids": True}
    if index % 49 == 1 and path == CHAT:
        body |= {"tools": _TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
        body["max_tokens"] = MOST_TOKENS
    elif index % 13 == 0:
        structures: list[Body] = [{"guided_json": _SCHEMA}, {"guided_grammar": _LARK}]
        structures += [{"guided_regex": PATTERN}] * 3
        body |= structures[index // 13 % len(structures)] | {"max_tokens": MOST_TOKENS}
    else:
        body |= rng.choice(_SAMPLING)
        if index % 3 == 0:
            body["stop"] = [rng.choice(string.ascii_lowercase), "e ", "never seen"]
    if index % 5 == 0:
        body |= {"logprobs": True, "top_logprobs": 2} if path == CHAT else {"logprobs": 2}
    if index % 11 == 0:
        body["n"] = 3
    return _asking(path, text, body)


def _asking(path: str, text: str, body: Body) -> Good:
    asked = {"messages": [{"role": "user", "content": text}]} if path == CHAT else {"prompt": text}
    return Good(path, body | asked)


def _text(rng: random.Random, words: int) -> str:
    """Of 512 words, so that the tokenizer's cache of words is full after the warm-up."""
    return "".join(" " + "".join(rng.choices("abcdefgh", k=3)) for _ in range(words))
