"""Checkpoints for the client's tests."""

import pytest

from tests.client.support import save_reciter, sentencepiece_tokenizer
from tests.support.checkpoints import save_tiny


@pytest.fixture(scope="session")
def tiny_chat(tmp_path_factory):
    """A random Llama with a SentencePiece-style tokenizer and a chat template."""
    folder = tmp_path_factory.mktemp("tiny-chat")
    sentencepiece_tokenizer().save_pretrained(folder)
    return save_tiny(folder)


@pytest.fixture(scope="session")
def reciter(tmp_path_factory):
    """After "Colours:" it says "red green blue", and after "Mood" an emoji of three tokens."""
    texts = ["Colours:red green blue", "Mood🦩 today"]
    return save_reciter(tmp_path_factory.mktemp("reciter"), texts)
