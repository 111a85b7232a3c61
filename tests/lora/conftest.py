import pytest

from tests.lora.support import Shelf


@pytest.fixture(scope="session")
def shelf(tiny_llama, tmp_path_factory):
    return Shelf(tiny_llama, tmp_path_factory.mktemp("adapters"))
