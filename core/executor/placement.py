"""Gives each rank of each replica its device."""

import dataclasses

from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import ConfigError
from hotloop.protocol.ranks import patience
from hotloop.worker.device import find_device

_LEAST_GROUP_SECONDS = 600.0


def device_of(replica: int, args: EngineArgs, rank: int = 0) -> str:
    """Consecutive GPUs, from the one that `args.device` names, unless it lists them all."""
    place = replica * args.ranks + rank
    needed = max(args.data_parallel_size, replica + 1) * args.ranks
    names = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
    sizes = " with ".join(f"{n}={getattr(args, n)}" for n in names if getattr(args, n) > 1)
    if listed := listed_devices(args):
        if len(listed) < needed:
            problem = f"device={args.device!r} lists {len(listed)} GPUs"
            raise ConfigError(f"{problem}, but {sizes or 'the engine'} needs {needed}")
        return listed[place]
    first = find_device(args.device)
    if first.kind == "cpu":
        return "cpu"
    last = first.index + needed - 1
    try:
        find_device(f"cuda:{last}")
    except ConfigError as error:
        raise ConfigError(
            f"{sizes or 'the engine'} needs a GPU for each rank, cuda:{first.index} to "
            f"cuda:{last}: {error}. To let ranks share one, name it for each, as in "
            "device='cuda:0,cuda:0'"
        ) from None
    return f"cuda:{first.index + place}"


def for_worker(args: EngineArgs, device: str) -> EngineArgs:
    """With the device settled, and so no longer Ray's to choose."""
    if args.backend == "ray":
        args = dataclasses.replace(
            args, distributed_executor_backend="mp", data_parallel_backend="mp", ray_placement=None
        )
    return dataclasses.replace(args, device=device)


def listed_devices(args: EngineArgs) -> list[str]:
    """Empty unless `args.device` is a list."""
    names = [name.strip() for name in args.device.split(",")] if "," in args.device else []
    if not all(name.startswith("cuda:") for name in names):
        raise ConfigError(f"device={args.device!r} must list GPUs, as in 'cuda:0,cuda:2'")
    return [f"cuda:{find_device(name).index}" for name in names]


def sharers_of(args: EngineArgs) -> int:
    """The most ranks, of any replicas, that `args.device` puts on one GPU."""
    used = listed_devices(args)[: args.data_parallel_size * args.ranks]
    return max(map(used.count, used), default=1)


def group_timeout(args: EngineArgs) -> float:
    """Long, since ranks load at different speeds. A dead or frozen one is noticed in other ways."""
    return max(patience(args), _LEAST_GROUP_SECONDS)
