"""Gives float32 weights on a CPU a 16-bit copy, which halves the memory that a product reads."""

from concurrent.futures import ThreadPoolExecutor

import torch
from msgspec.structs import replace

from hotloop.kernels import matmul_cpu
from hotloop.protocol import extend, live
from hotloop.protocol.config import EngineConfig, MemoryReport
from hotloop.protocol.messages import WorkerOperation
from hotloop.protocol.plan import StepPlan
from hotloop.worker.addon import Addon
from hotloop.worker.models.layers import Linear
from hotloop.worker.runner import Runner

_MOST_OF_FREE_MEMORY = 0.25


def suits(config: EngineConfig) -> bool:
    is_widened = config.dtype == "float32" and config.model.dtype in ("bfloat16", "float16")
    return config.device.kind == "cpu" and is_widened and matmul_cpu.can_pack()


class Packing(Addon):
    """The float32 weights stay the model's own, to be read, written and put to sleep.

    A call that may do so drops the copies, and the next step makes them again.
    """

    def __init__(self, runner: Runner) -> None:
        modules = (each for network in runner.networks for each in network.modules())
        self._parts = [each for each in dict.fromkeys(modules) if isinstance(each, Linear)]
        self._sharers, self._is_current = runner.config.device.sharers, False

    def with_reserve(self, memory: MemoryReport) -> MemoryReport:
        size = sum(part.weight.nbytes // 2 for part in self._parts if part.scales is None)
        if size * self._sharers > memory.available * _MOST_OF_FREE_MEMORY:
            self._parts, size = [], 0
        return replace(memory, weights=memory.weights + size, available=memory.available - size)

    def start(self, config: EngineConfig) -> None:
        self._pack()

    def before_step(self, plan: StepPlan) -> None:
        if not self._is_current:
            self._pack()

    def before_call(self, operation: WorkerOperation) -> None:
        if self._is_current and isinstance(operation, live.WorkerOperation | extend.Operation):
            self._is_current = False
            for part in self._parts:
                part.operand = part.operand._replace(packed=None)

    def _pack(self) -> None:
        operands = sorted(self._parts, key=lambda part: -part.weight.numel())
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for part, packed in zip(operands, pool.map(_packed, operands), strict=True):
                part.operand = part.operand._replace(packed=packed)
        self._is_current = True


def _packed(part: Linear) -> object:
    return matmul_cpu.pack(part.operand.values, part.operand.bias)
