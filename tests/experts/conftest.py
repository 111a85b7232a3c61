import pytest

from tests.engine.support import load_reference, start
from tests.experts.support import run
from tests.support.checkpoints import save_tiny


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Eight experts in each of two layers, of which a token takes three."""
    return save_tiny(tmp_path_factory.mktemp("experts"), "qwen3-moe")


@pytest.fixture(scope="module")
def reference(model):
    return load_reference(model)


@pytest.fixture(scope="module")
def alone(model):
    """What one rank generates."""
    with start(model) as llm:
        return run(llm)
