"""A tiny model with a tokenizer, and a folder in which plugins are installed."""

import shutil

import pytest

from tests.extend.plugins import install
from tests.support.structured import save_tokenizer

ENTRY_POINTS = """
[hotloop.logits_processors]
force = tests.extend.plugins:Force
[hotloop.io_processors]
table = tests.extend.plugins:Table
"""


@pytest.fixture(scope="session")
def worded_llama(tiny_llama, tmp_path_factory):
    return save_tokenizer(shutil.copytree(tiny_llama, tmp_path_factory.mktemp("worded") / "model"))


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    return install(tmp_path_factory.mktemp("site"), ENTRY_POINTS)
