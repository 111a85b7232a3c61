"""Engines on a tiny random model, whose output only a grammar can make sense of."""

import pytest

from hotloop import LLM
from tests.support.checkpoints import save_tiny
from tests.support.structured import END, OTHER_END, save_tokenizer


@pytest.fixture(scope="session")
def tiny_writer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny-writer")
    return save_tokenizer(save_tiny(folder, eos_token_id=[END, OTHER_END]))


@pytest.fixture(scope="module")
def llm(tiny_writer):
    with LLM(tiny_writer, device="cpu", multiprocess=False, max_logprobs=-1) as llm:
        yield llm
