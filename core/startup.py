"""Start-up, in order: inspect, resolve the config, load, size the cache, warm up."""

import dataclasses
import time

from hotloop.core import memory_plan, pooling, revisions
from hotloop.core.executor.base import Executor, Owner, Report
from hotloop.core.executor.distributed import DistributedExecutor
from hotloop.core.executor.processes import ProcessLauncher
from hotloop.core.executor.ray_actors import RayLauncher
from hotloop.core.resolve import resolve_config
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import DeviceInfo, EngineConfig, ModelInfo
from hotloop.protocol.errors import ConfigError


def make_executor(args: EngineArgs, owner: Owner) -> Executor:
    """It starts nothing before `inspect`."""
    if args.backend in ("mp", "ray"):
        launcher = RayLauncher(args, owner) if args.backend == "ray" else ProcessLauncher(args)
        return DistributedExecutor(args, launcher, owner)
    owner.report("Loading PyTorch")
    from hotloop.core.executor.local import LocalExecutor  # the first import of torch
    from hotloop.core.executor.seat import Seat

    # Several ranks under an external launcher do not come here: see executor/external.py.
    is_launched = args.backend == "external_launcher"
    return LocalExecutor(owner.replica, Seat.find(args).device if is_launched else "")


def start(args: EngineArgs, executor: Executor, report: Report) -> EngineConfig:
    began = time.monotonic()
    model, device = executor.inspect(revisions.pin(args), report)
    fitted = _fit_to_sharing(_fit_to_model(args, model, device, report), device, report)
    config = pooling.fit_config(args, resolve_config(fitted, model, device, report))
    report(f"Loading {model.name} on {device.name} in {config.dtype}")
    memory = pooling.fit_memory(args, config, executor.load(config, report))
    config = memory_plan.size_cache(args, config, memory, report)
    executor.start(config, report)
    report(f"Ready after {time.monotonic() - began:.1f} s")
    return config


def _fit_to_model(
    args: EngineArgs, model: ModelInfo, device: DeviceInfo, report: Report
) -> EngineArgs:
    why = model.why_eager or (model.drafter and model.drafter.why_eager)
    if device.kind != "cuda" or not why or args.enforce_eager:
        return args
    return _without_graphs(args, why, report)


def _fit_to_sharing(args: EngineArgs, device: DeviceInfo, report: Report) -> EngineArgs:
    exchanges = args.ranks > 1 or args.enable_expert_parallel
    if device.kind != "cuda" or device.sharers == 1 or not exchanges:
        return args
    why = f"{device.sharers} ranks share a GPU, so they exchange tensors over gloo"
    return _without_graphs(args, why, report)


def _without_graphs(args: EngineArgs, why: str, report: Report) -> EngineArgs:
    if args.cudagraph_capture_sizes:
        raise ConfigError(f"cudagraph_capture_sizes cannot be honoured: {why}")
    report(f"CUDA graphs are off: {why}")
    return dataclasses.replace(args, enforce_eager=True)
