"""The models of these tests, and discarded memory that cannot pass for weights."""

import pytest

from hotloop.worker.live.host_memory import HostRegion
from tests.engine.support import load_reference, start
from tests.live.support import SMALL, Stepped, trained


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    """Bytes of 0xFF are NaN in every type of float."""
    sleep = HostRegion.sleep

    def sleep_and_poison(region, keep):
        sleep(region, keep)
        if not keep:
            region.tensor().fill_(0xFF)

    monkeypatch.setattr(HostRegion, "sleep", sleep_and_poison)


@pytest.fixture(scope="session")
def old(tiny_llama):
    return load_reference(tiny_llama)


@pytest.fixture(scope="session")
def new(old):
    return trained(old)


@pytest.fixture
def llm(tiny_llama):
    with start(tiny_llama, enable_sleep_mode=True, **SMALL) as engine:
        yield engine


@pytest.fixture
def stepped(tiny_llama):
    engine = Stepped(tiny_llama)
    yield engine
    engine.core.shutdown()
