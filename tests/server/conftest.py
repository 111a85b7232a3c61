"""The servers that tests share."""

import json

import pytest

from tests.client.support import save_reciter, sentencepiece_tokenizer
from tests.server.support import LONG_CONTEXT, serving
from tests.support.checkpoints import save_tiny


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
    """Needs a key. After "Colours:" it says "red green blue", and after "Mood" an emoji."""
    folder = tmp_path_factory.mktemp("reciting")
    model = save_reciter(folder / "model", ["Colours:red green blue", "Mood🦩 today"])
    template = folder / "template.jinja"
    template.write_text(
        "{{ opening }}{% for m in messages %}{{ '[note]' if m.role == 'developer' }}"
        "{{ '[calls]' if 'tool_calls' in m }}{{ m.content }}{% endfor %}"
    )
    flags = ["--chat-template", template, "--served-model-name", "reciter"]
    flags += ["--allowed-origins", '["https://app.example"]']
    with serving(folder, model, *flags, key="the-key", module="hotloop") as running:
        yield running
