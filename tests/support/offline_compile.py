"""Compiles an engine's kernels for a GPU that is not there, as its start-up would.

Run as `python -m tests.support.offline_compile CAPABILITY ENGINE_ARGS_JSON`, without
TRITON_INTERPRET. Prints one line for each variant: its name and its bytes of shared memory.
"""

import json
import sys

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
