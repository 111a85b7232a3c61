"""What an engine takes from a launcher's default process group: a rank, and a store to meet at."""

import socket
from typing import Any

import torch.distributed as dist


def join_world(device: str) -> tuple[int, int]:
    """This process's rank, and the number of processes. Raises `ValueError` with no launcher."""
    if not dist.is_initialized():
        dist.init_process_group("gloo" if device == "cpu" else "cpu:gloo,cuda:nccl")
    return dist.get_rank(), dist.get_world_size()


def world_store(prefix: str) -> Any:
    """No collective ever runs on the default group, so the trainer's own keep their order."""
    return dist.PrefixStore(prefix, dist.distributed_c10d._get_default_store())


def address_facing(host: str) -> str:
    """Ours on the route to `host`, and so the only one to listen on. Nothing is sent."""
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return probe.getsockname()[0]
