"""These tests start many engines, and each collects garbage, which is slow in pytest's heap."""

import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    gc.freeze()
    yield
    gc.unfreeze()
