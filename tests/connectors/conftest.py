"""A private address, and a model with a tokenizer."""

import shutil

import pytest

from hotloop.protocol.address import private_folder
from tests.support.structured import save_tokenizer


@pytest.fixture
def address():
    folder = private_folder()
    yield f"ipc://{folder}/kv"
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def model(tiny_llama, tmp_path_factory):
    return save_tokenizer(shutil.copytree(tiny_llama, tmp_path_factory.mktemp("kv") / "model"))
