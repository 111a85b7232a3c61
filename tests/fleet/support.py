"""Engines to attach to, and ways to make cores fail."""

import asyncio
import contextlib
import subprocess
from pathlib import Path

import pytest
import torch

from tests.client.support import running_python
from tests.support.checkpoints import tiny_model

IDS_ONLY = {"device": "cpu", "skip_tokenizer_init": True}
KEY = "a key that is long enough"


@contextlib.contextmanager
def planted_faults():
    """Engines made in this block run faults/sitecustomize.py in all of their cores."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent / "faults")
        yield


@contextlib.contextmanager
def engine_command(*args, **options):
    """`hotloop engine`, once it is ready, and its address."""
    command = ("-m", "hotloop", "engine", *args, "--device", "cpu")
    with running_python(*command, stderr=subprocess.PIPE, **options) as process:
        for line in process.stderr:
            if "engine ready at" in line:
                yield process, line.split()[-1]
                return
        raise AssertionError(f"the engine did not start: {line}")


def spoil(engine, call, replica, how="raise"):
    """Under `planted_faults`, that replica's next call of this kind raises, or kills it."""
    Path(engine.config.model.folder, f"{call}-{replica}").write_text(how)


def variant(seed):
    """The tiny Llama after some training."""
    model, generator = tiny_model(), torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def salted(salt, ids=(5, 6, 7)):
    return {"prompt_token_ids": list(ids), "cache_salt": salt}


def tokens(outputs):
    return [[sample.token_ids for sample in output.outputs] for output in outputs]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


def generations(engine):
    """How many cores of each replica this client has seen die."""
    return [seat.status.generation for seat in engine._session._dispatcher.seats]
