"""Every fuzzer has a quick run and a long one. FUZZ_SEED gives both of them other inputs."""

import os

import pytest
from huggingface_hub import constants

from tests.fuzz.campaign import Campaign

LONG = pytest.param("long", marks=[pytest.mark.slow, pytest.mark.timeout(1800)])


@pytest.fixture(params=["quick", LONG])
def campaign(request):
    seed = f"{request.node.name} {os.environ.get('FUZZ_SEED', 0)}"
    return Campaign(seed, request.param == "long")


@pytest.fixture(scope="module", autouse=True)
def confined(tmp_path_factory):
    """No input is fetched from the Hub, or written to the checkout, by this process or a child."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        patch.chdir(tmp_path_factory.mktemp("cwd"))
        yield
