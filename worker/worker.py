"""One device's life: check it, load the model, measure, warm up, run steps, and let go."""

import gc
from collections.abc import Callable

import msgspec
import torch

from hotloop.kernels import runtime
from hotloop.protocol import extend, live
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import DeviceInfo, EngineConfig, MemoryReport, ModelInfo
from hotloop.protocol.messages import CallResult, StartProfile, StopProfile, WorkerOperation
from hotloop.protocol.plan import Masks, StepPlan
from hotloop.worker import checkpoint, device, memory, warmup
from hotloop.worker.addon import Addon
from hotloop.worker.arena import Arenas
from hotloop.worker.extension import Extension
from hotloop.worker.live.calls import LiveCalls
from hotloop.worker.loading import load_model
from hotloop.worker.parallel.group import Ranks
from hotloop.worker.profiler import Profiler
from hotloop.worker.runner import PendingStep, Runner
from hotloop.worker.runners import make_addons, make_runner
from hotloop.worker.speculation.loading import describe_drafter

Report = Callable[[str], None]


class Worker:
    """Its methods are those of the core's `Executor`, which documents them."""

    runner: Runner
    profiler: Profiler
    extension: Extension
    live: LiveCalls

    def __init__(self, ranks: Ranks | None = None) -> None:
        self.ranks = ranks or Ranks()
        self.addons: list[Addon] = []

    def inspect(self, args: EngineArgs, report: Report) -> tuple[ModelInfo, DeviceInfo]:
        self._args = args
        found = device.find_device(args.device)
        model = checkpoint.describe(args, report)
        if args.speculative_config:
            model = msgspec.structs.replace(model, drafter=describe_drafter(args, model, report))
        return model, found

    def load(self, config: EngineConfig, report: Report) -> MemoryReport:
        where = device.torch_device(config.device)
        self.profiler = Profiler(config.profiler, where)
        self.extension = Extension(self, config)
        if config.kv_cache_dtype != "auto":
            device.require_fp8(where, f"kv_cache_dtype={config.kv_cache_dtype!r}")
        held_before = 0
        if where.type == "cuda":
            torch.cuda.set_device(where)
            torch.cuda.empty_cache()
            held_before = torch.cuda.memory_reserved(where)
        arenas = Arenas(where, config.enable_sleep_mode)
        model, weights = load_model(config, arenas, self.ranks)
        self.live = LiveCalls(model, arenas, config, self._args)
        with memory.room_for_a_step(config, weights):
            self.runner = make_runner(config, model, arenas, self.ranks)
            self.addons = make_addons(self.runner, self.extension)
            if where.type == "cuda":
                report("Compiling kernels")
                runtime.load(warmup.compile_kernels(self.runner), where)
            found = memory.measure(self.runner, weights, held_before - arenas.bytes_outside_torch)
        for addon in self.addons:
            found = addon.with_reserve(found)
        return found

    def start(self, config: EngineConfig, report: Report) -> None:
        runner = self.runner
        runner.allocate_cache(config.num_blocks)
        if config.graph_sizes and not any(addon.captures_graphs for addon in self.addons):
            report("Capturing CUDA graphs")
            with device.needing(memory.graph_bytes(runner), "capturing graphs", runner.device):
                runner.capture_graphs()
        warmup.run(runner, warmup.made_up_step(config, [1]))
        runner.arenas.prepare()
        for addon in self.addons:
            addon.start(config)

    @torch.inference_mode()
    def forward(self, plan: StepPlan) -> None:
        self._plan = plan
        for addon in self.addons:
            addon.before_step(plan)
        with self.profiler.label("forward", plan):
            self.runner.forward(plan)

    @torch.inference_mode()
    def sample(self, masks: Masks | None) -> PendingStep:
        with self.profiler.label("sample", self._plan):
            return self.runner.sample(masks)

    def call(self, operation: WorkerOperation) -> CallResult:
        for addon in self.addons:
            addon.before_call(operation)
        for addon in self.addons:
            if isinstance(operation, addon.operations):
                return addon.call(operation)
        if isinstance(operation, self.runner.overlay.operations):
            return self.runner.overlay.call(operation)
        if isinstance(operation, StartProfile):
            self.profiler.start(operation.prefix)
            return None
        if isinstance(operation, StopProfile):
            return self.profiler.stop()
        if isinstance(operation, extend.Operation):
            return self.extension.call(operation)
        assert isinstance(operation, live.WorkerOperation)
        return self.live.call(operation)

    def shutdown(self) -> None:
        while self.addons:
            self.addons.pop(0).close()
        if "runner" in vars(self):
            self.runner.arenas.close()
            self.live.leave_group()
        for name in ("runner", "live", "extension"):
            vars(self).pop(name, None)
        gc.collect()
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
