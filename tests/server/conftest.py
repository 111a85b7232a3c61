"""The servers that tests share."""

import json
from unittest import mock

import pytest
from transformers import AutoTokenizer

from tests.client import support as client_support
from tests.client.support import save_reciter, sentencepiece_tokenizer
from tests.server.support import LONG_CONTEXT, serving
from tests.support.checkpoints import SMOLLM, save_tiny

RECITED = ["Colours:red green blue", "Mood🦩 today", "Weather<tool_call>", "</tool_call>"]
RECITED += ["Why<think>let me see</think>Because"]
TEMPLATE = (
    "{# <tool_call> <think> #}{{ opening | default('no default') }}{{ tools | tojson if tools }}"
    "{% for m in messages %}{{ '[note]' if m.role == 'developer' }}"
    "{{ '[thought %s]' % m.reasoning_content if m.reasoning_content }}"
    "{{ '[answer to %s]' % m.tool_call_id if m.role == 'tool' }}{{ m.content }}"
    "{{ '[calls]' if 'tool_calls' in m }}{% for call in m.tool_calls %}"
    "[{{ call.id }} {{ call.function.name }} {{ call.function.arguments.city }}]{% endfor %}"
    "{% endfor %}{{ '<think></think>' if enable_thinking is false }}"
)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """A random Llama with a chat template, whose own sampling default is greedy in effect."""
    folder = tmp_path_factory.mktemp("chat-model")
    sentencepiece_tokenizer().save_pretrained(folder)
    save_tiny(folder)
    settings = {"eos_token_id": 2, "do_sample": True, "top_k": 1}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return str(folder)


@pytest.fixture(scope="package")
def server(chat_model, tmp_path_factory):
    """Runs four sequences at once, admits twelve, and reads a long prompt in many steps."""
    flags = [*LONG_CONTEXT, "--served-model-name", "tiny", "org/alias", "--health-timeout", 3]
    flags += ["--max-num-seqs", 4, "--max-num-queued-reqs", 12, "--max-num-batched-tokens", 16]
    flags += ["--scheduling-policy", "priority"]
    with serving(tmp_path_factory.mktemp("server"), chat_model, *flags) as running:
        yield running


@pytest.fixture(scope="package")
def reciting(tmp_path_factory):
    """Needs a key, and goes on with each of `RECITED`. A grammar decides whatever else it says."""
    folder = tmp_path_factory.mktemp("reciting")
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.save_pretrained(folder / "tokenizer")
    with mock.patch.object(client_support, "SMOLLM", folder / "tokenizer"):
        model = save_reciter(folder / "model", RECITED)
    (folder / "template.jinja").write_text(TEMPLATE)
    flags = ["--chat-template", folder / "template.jinja", "--served-model-name", "reciter"]
    flags += ["--allowed-origins", '["https://app.example"]', "--enable-auto-tool-choice"]
    flags += ["--default-chat-template-kwargs", '{"opening": ""}']
    with serving(folder, model, *flags, key="the-key", module="hotloop") as running:
        yield running
