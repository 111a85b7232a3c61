"""Small templates, replies in each format, and llguidance as the judge of a grammar."""

import functools
import json

from llguidance import LLMatcher, LLTokenizer
from transformers import AutoTokenizer

from hotloop.client.grammar import grammar_of
from hotloop.client.server.assistant import (
    Assistant,
    CallArguments,
    CallStart,
    Content,
    Reasoning,
)
from hotloop.client.text.chat import ChatFormat
from hotloop.client.text.detokenizer import Detokenizer
from hotloop.client.text.tokenizer import Tokenizer
from tests.support.checkpoints import SMOLLM

KINDS = ("special", "added", "text")
MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]
MARKERS += ["<|tool_call|>", "<think>", "</think>", "[THINK]", "[/THINK]"]
HELLO = [{"role": "user", "content": "hello"}]


def tool(name, parameters=None, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


def closed(**properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    return schema | {"additionalProperties": False}


def named(name):
    return {"type": "function", "function": {"name": name}}


# One name begins with another.
TOOLS = [
    tool("get_weather", closed(city={"type": "string", "maxLength": 60})),
    tool("get", closed(days={"type": "integer", "minimum": 1, "maximum": 9})),
    tool("time.now"),
]
WEATHER = ("get_weather", {"city": 'Zürich }"\\ {🦩'})
DAYS = ("get", {"days": 3})


def _objects(calls, key="arguments"):
    return [json.dumps({"name": name, key: value}, ensure_ascii=False) for name, value in calls]


# What gives a template away, and how its model writes calls.
FORMATS = {
    "hermes": (
        "<tool_call>",
        lambda calls: "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in _objects(calls)),
    ),
    "llama": ("ipython", lambda calls: "; ".join(_objects(calls, "parameters"))),
    "llama tagged": (
        "<|python_tag|>",
        lambda calls: "<|python_tag|>" + "; ".join(_objects(calls, "parameters")),
    ),
    "mistral list": ("[TOOL_CALLS]", lambda calls: f"[TOOL_CALLS] [{', '.join(_objects(calls))}]"),
    "mistral args": (
        "[TOOL_CALLS] [ARGS]",
        lambda calls: "".join(
            f"[TOOL_CALLS]{name}[ARGS]{json.dumps(value, ensure_ascii=False)}"
            for name, value in calls
        ),
    ),
    "granite": ("<|tool_call|>", lambda calls: f"<|tool_call|>[{', '.join(_objects(calls))}]"),
}


def template(sign, opening=""):
    return (
        "{# " + sign + " #}{{ tools | tojson if tools }}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{{ " + json.dumps(opening) + " }}"
        "{% endif %}"
    )


class Vocabulary:
    def __init__(self, pretrained):
        self.tokenizer = Tokenizer(pretrained)
        self.eos = pretrained.eos_token_id
        self.guide = LLTokenizer(pretrained.backend_tokenizer.to_str(), eos_token=self.eos)

    def encode(self, *texts):
        """Each text by itself, so that a marker in two parts is spelled out."""
        return [i for ids in self.tokenizer.encode(list(texts), False) for i in ids]

    def plan(self, template, messages=HELLO, tools=TOOLS, continued=False, flags=(), **request):
        chat = ChatFormat.of(self.tokenizer.pretrained, template, None, continued, tools, None)
        assistant = Assistant(self.tokenizer, template, *flags)
        return assistant.plan(chat.render(messages), tools, **request)

    def matcher(self, plan, any_spelling=False):
        """Where only one text can follow, the masks otherwise allow only its usual tokens."""
        options = '%llguidance {"no_forcing": true}\n' if any_spelling else ""
        grammar = options + grammar_of(plan.structured_outputs).text
        matcher = LLMatcher(self.guide, grammar, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allows(self, plan, *texts):
        """Whether the masks let a model write these texts and stop."""
        matcher = self.matcher(plan, any_spelling=len(texts) > 1)
        for token in [*self.encode(*texts), self.eos]:
            if not matcher.compute_logit_bias()[token]:
                assert not matcher.is_error(), matcher.get_error()
                return False
            assert matcher.consume_token(token), matcher.get_error()
        return True

    def read(self, plan, token_ids, reason="stop"):
        """Detokenize as the server does, and parse a token at a time."""
        keep = plan.skip_special_tokens is False
        text = Detokenizer(self.tokenizer.all_pieces if keep else self.tokenizer.plain_pieces)
        return parse(plan, [text.push([token]) for token in token_ids], reason)

    def reply(self, plan, *texts):
        assert self.allows(plan, *texts), texts
        return self.read(plan, self.encode(*texts))


@functools.cache
def vocabulary(kind):
    """SmolLM2's, with the markers as special tokens, as added tokens, or not at all."""
    pretrained = AutoTokenizer.from_pretrained(SMOLLM)
    if kind != "text":
        pretrained.add_tokens(MARKERS, special_tokens=kind == "special")
    return Vocabulary(pretrained)


def parse(plan, pieces, reason="stop"):
    """The reasoning, the content, the calls with their arguments as text, and the final reason."""
    parser = plan.parser()
    events = [event for piece in pieces for event in parser.feed(piece)]
    last, reason = parser.finish(reason)
    texts, calls, ids = {Reasoning: "", Content: ""}, [], set()
    for event in events + last:
        if isinstance(event, CallStart):
            assert event.index == len(calls)
            assert event.id not in ids
            ids.add(event.id)
            calls.append((event.name, ""))
            continue
        assert event.text
        if isinstance(event, CallArguments):
            assert event.index == len(calls) - 1
            calls[-1] = (calls[-1][0], calls[-1][1] + event.text)
        else:
            texts[type(event)] += event.text
    return texts[Reasoning], texts[Content], calls, reason


def called(*calls, reasoning="", content=""):
    """What `parse` gives for a reply with these calls."""
    texts = [(name, json.dumps(value, ensure_ascii=False)) for name, value in calls]
    return reasoning, content, texts, "tool_calls"


def said(content, reasoning=""):
    return reasoning, content, [], "stop"
