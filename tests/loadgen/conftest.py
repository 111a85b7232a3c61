"""A mock server for each test."""

import pytest

from tests.loadgen.mock import mock_server


@pytest.fixture
def mock():
    with mock_server() as server:
        yield server
