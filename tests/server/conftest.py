"""The servers that tests share."""

import json
from unittest import mock

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.client import support as client_support
from tests.client.support import save_reciter, sentencepiece_tokenizer
from tests.server.support import LONG_CONTEXT, serving
from tests.support.checkpoints import SMOLLM, save_tiny

RECITED = ["Colours:red green blue", "Mood🦩 today", "Weather<tool_call>", "</tool_call>"]
RECITED += ["Why<think>let me see</think>Because"]
FAVOURED = ["<|im_end|>", "</tool_call>", "}", "{", "<tool_call>", '"', ":", ",", "true"]
TEMPLATE = (
    "{# <tool_call> <think> #}{{ opening | default('no default') }}{{ tools | tojson if tools }}"
    "{% for m in messages %}{{ '[note]' if m.role == 'developer' }}"
    "{{ '[thought %s]' % m.reasoning_content if m.reasoning_content }}"
    "{{ '[answer to %s]' % m.tool_call_id if m.role == 'tool' }}{{ m.content }}"
    "{{ '[calls]' if 'tool_calls' in m }}{% for call in m.tool_calls %}"
    "[{{ call.id }} {{ call.function.name }} {{ call.function.arguments.city }}]{% endfor %}"
    "{% endfor %}{{ '<think></think>' if enable_thinking is false }}"
)


def favour(folder, token_ids):
    """Where a reciter cannot recite, it takes the first of these that a grammar allows."""
    tensors = load_file(path := f"{folder}/model.safetensors")
    tensors["model.norm.weight"][:] = 1
    tensors["model.embed_tokens.weight"][:, -1] = 0.25
    tensors["lm_head.weight"][:, -1] = 0
    for rank, token_id in enumerate(token_ids):
        tensors["lm_head.weight"][token_id, -1] = max(34 - 4 * rank, 14)
    save_file(tensors, path, {"format": "pt"})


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
    """Needs a key, and goes on with each of `RECITED`. Elsewhere it ends as soon as it may."""
    folder = tmp_path_factory.mktemp("reciting")
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", "<think>", "</think>"])
    tokenizer.save_pretrained(folder / "tokenizer")
    with mock.patch.object(client_support, "SMOLLM", folder / "tokenizer"):
        model = save_reciter(folder / "model", RECITED)
    favour(model, tokenizer.convert_tokens_to_ids(FAVOURED))
    (folder / "template.jinja").write_text(TEMPLATE)
    flags = ["--chat-template", folder / "template.jinja", "--served-model-name", "reciter"]
    flags += ["--allowed-origins", '["https://app.example"]', "--enable-auto-tool-choice"]
    flags += ["--default-chat-template-kwargs", '{"opening": ""}']
    with serving(folder, model, *flags, key="the-key", module="hotloop") as running:
        yield running
