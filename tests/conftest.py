"""Set-up for every test: kernels run on the GPU if there is one, else in Triton's interpreter."""

import gc
import os
import signal

import pytest

# Tests start several processes, and more than one busy thread in each collapses on a small machine.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import torch

from tests.support.checkpoints import save_tiny

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# A shell starts a background job with SIGINT ignored, which the tests' children would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("runs only with --slow")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Each shutdown of an engine collects garbage, and would walk all of transformers' objects."""
    gc.freeze()
    yield
    gc.collect()
    gc.unfreeze()


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """The folder of a random two-layer Llama with a 512-token context and no tokenizer."""
    return save_tiny(tmp_path_factory.mktemp("tiny-llama"))
