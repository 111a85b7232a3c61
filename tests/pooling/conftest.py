"""The checkpoints that pooling tests share, each as its folder and its transformers model."""

import pytest

from tests.pooling.support import save


@pytest.fixture(scope="package")
def bert(tmp_path_factory):
    return save(tmp_path_factory.mktemp("bert"), "bert")


@pytest.fixture(scope="package")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    return save(folder, "bert", "SequenceClassification", id2label=dict(enumerate("abc")))


@pytest.fixture(scope="package")
def decoder(tmp_path_factory):
    """The checkpoint has an output head, and the model does not."""
    folder, model = save(tmp_path_factory.mktemp("decoder"), "qwen3", "CausalLM")
    return folder, model.model
