import functools

import pytest

from tests.images.support import FAMILIES, Reference, save_tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """By family, a checkpoint's folder and its `Reference`."""

    @functools.cache
    def make(family):
        folder = save_tiny(tmp_path_factory.mktemp(family), family)
        return folder, Reference(folder)

    return make


@pytest.fixture(params=FAMILIES)
def either(request, tiny):
    return tiny(request.param)


@pytest.fixture
def qwen(tiny):
    return tiny("qwen2_5_vl")
