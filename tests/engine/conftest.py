"""One tiny engine, and the transformers model that it has to agree with."""

import pytest

from tests.engine.support import load_reference, start


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with start(tiny_llama, max_logprobs=-1) as llm:
        yield llm


@pytest.fixture(scope="session")
def reference(tiny_llama):
    return load_reference(tiny_llama)
