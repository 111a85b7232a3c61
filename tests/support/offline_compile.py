"""Compiles an engine's kernels for a GPU that is not there, as its start-up would.

Tests call `compile_engine` or `compile_offline`, which run such a script in a process of its own,
since the tests' Triton only interprets.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec
import torch
import triton
from triton.backends.compiler import GPUTarget

from hotloop.core.pooling import fit_config
from hotloop.core.resolve import resolve_config
from hotloop.kernels import runtime
from hotloop.protocol.args import EngineArgs
from hotloop.worker import warmup
from hotloop.worker.arena import Arenas
from hotloop.worker.loading import load_model
from hotloop.worker.parallel.group import Ranks
from hotloop.worker.runners import make_runner
from hotloop.worker.worker import Worker

SHARED_BYTES = {80: 163 * 1024, 86: 99 * 1024, 90: 227 * 1024}


def compile_offline(module, capability, *arguments, expected=()):
    """Check that the `expected` kernels are among those that compile, and that all fit the chip.

    The module prints a line for each variant: its name, its bytes of shared memory, and anything
    else. Returns the words of each line.
    """
    done = subprocess.run(
        [sys.executable, "-m", module, *map(str, (capability, *arguments))],
        env={key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    variants = [line.split() for line in done.stdout.splitlines()]
    missing = set(expected) - {name for name, *_ in variants}
    assert not missing, f"{missing} were not compiled"
    for name, shared, *_ in variants:
        assert int(shared) <= SHARED_BYTES[capability], f"{name} takes {shared} bytes"
    assert variants
    return variants


def compile_engine(capability, engine_args, expected=()):
    """As `compile_offline`, for all that an engine compiles. Returns the kernels' names."""
    variants = compile_offline(__name__, capability, json.dumps(engine_args), expected=expected)
    return {name for name, _ in variants}


class AbsentGPU:
    """As much of a Triton driver as compiling takes."""

    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def pretend(capability):
    triton.runtime.driver.set_active(AbsentGPU(capability))
    target = runtime.Target(capability, 132, SHARED_BYTES[capability])
    runtime.target_of = lambda device: target


def main():
    pretend(int(sys.argv[1]))
    args = EngineArgs(**json.loads(sys.argv[2]), device="cpu", load_format="dummy")
    model, cpu = Worker().inspect(args, print)
    config = resolve_config(args, model, msgspec.structs.replace(cpu, kind="cuda"), print)
    config = msgspec.structs.replace(fit_config(args, config), device=cpu)
    with runtime.compile_only():
        arenas = Arenas(torch.device("cpu"))
        runner = make_runner(config, load_model(config, arenas, Ranks())[0], arenas, Ranks())
    for kernel in warmup.compile_kernels(runner):
        print(kernel.name, kernel.metadata.shared)


if __name__ == "__main__":
    main()
