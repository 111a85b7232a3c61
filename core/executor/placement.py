"""Gives each replica its device."""

from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import ConfigError
from hotloop.worker.device import find_device


def device_of(replica: int, args: EngineArgs) -> str:
    """Replicas take consecutive GPUs, starting from the one that `args.device` names."""
    first = find_device(args.device)
    if first.kind == "cpu":
        return "cpu"
    last = first.index + args.data_parallel_size - 1
    try:
        find_device(f"cuda:{last}")
    except ConfigError as error:
        raise ConfigError(
            f"data_parallel_size={args.data_parallel_size} needs a GPU for each replica, "
            f"cuda:{first.index} to cuda:{last}: {error}"
        ) from None
    return f"cuda:{first.index + replica}"
