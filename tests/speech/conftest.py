import pytest

from tests.speech.support import save_whisper


@pytest.fixture(scope="session")
def tiny_whisper(tmp_path_factory):
    """Its folder, and the transformers model."""
    folder = tmp_path_factory.mktemp("tiny-whisper")
    return str(folder), save_whisper(folder)
