"""These tests start many engines, and each shutdown collects garbage."""

import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """Otherwise most of their time goes to walking transformers' objects."""
    gc.freeze()
    yield
    gc.unfreeze()
