"""Start-up, in order: inspect, resolve the config, load, size the cache, warm up."""

import time

from hotloop.core import memory_plan
from hotloop.core.executor.base import Executor, Report
from hotloop.core.resolve import resolve_config
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import EngineConfig


def local_executor(report: Report) -> Executor:
    report("Loading PyTorch")
    from hotloop.core.executor.local import LocalExecutor  # the first import of torch

    return LocalExecutor()


def start(args: EngineArgs, executor: Executor, report: Report) -> EngineConfig:
    began = time.monotonic()
    model, device = executor.inspect(args, report)
    config = resolve_config(args, model, device, report)
    report(f"Loading {model.name} on {device.name} in {config.dtype}")
    memory = executor.load(config, report)
    config = memory_plan.size_cache(args, config, memory, report)
    executor.start(config, report)
    report(f"Ready after {time.monotonic() - began:.1f} s")
    return config
