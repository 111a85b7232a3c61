"""An engine's place in a Ray cluster: the connection to it, and a bundle for each rank."""

import contextlib
import dataclasses
import math
import os
import signal
import socket
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from hotloop.protocol.args import EngineArgs, RayPlacement, checked
from hotloop.protocol.errors import ConfigError
from hotloop.protocol.ranks import patience

_FIRST_WAIT_SECONDS = 2.0


def initialize_ray_cluster(engine_args: EngineArgs, ray_address: str | None = None) -> Any:
    """Connect to a Ray cluster or start one, and reserve a device for each rank of an engine.

    Returns the placement group, which is the current one if there is one. An engine that is
    started with `engine_args` runs there, and leaves the group for the caller to remove.
    """
    # This refuses any other backend, before Ray has started.
    args = dataclasses.replace(checked(engine_args), ray_placement=RayPlacement(""))
    placement = _connect(ray_address)
    earlier = engine_args.ray_placement
    if earlier and not placement.group and earlier.address == placement.address:
        with contextlib.suppress(ConfigError):  # or a second call would wait behind the first
            placement = replace(placement, group=group_of(earlier).id.hex())
    args.ray_placement = placement
    if placement.group:
        group = group_of(placement)
        wait_for(group, args, _say)
    else:
        group = reserve(args, args.data_parallel_size, _say)
    bundles_of(group, args, args.data_parallel_size - 1)
    engine_args.ray_placement = replace(placement, group=group.id.hex())
    return group


def attach(args: EngineArgs) -> EngineArgs:
    """The arguments with what only the caller's process knows: its cluster, node and group."""
    if args.backend != "ray" or args.ray_placement:
        return args
    return dataclasses.replace(args, ray_placement=_connect(None))


def library(address: str | None = None) -> Any:
    """Ray, connected. Without an address it finds a cluster as `ray.init` does, or starts one."""
    try:
        import ray
    except ImportError:
        raise ConfigError("the ray backend needs Ray: pip install 'hotloop[ray]'") from None
    if not ray.is_initialized():
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        handler = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, include_dashboard=False, logging_level="warning")
        except (ConnectionError, ValueError) as error:
            raise ConfigError(f"cannot reach a Ray cluster at {address}: {error}") from None
        finally:
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)
    return ray


def group_of(placement: RayPlacement) -> Any:
    ray = library()
    from ray.util.placement_group import PlacementGroup

    try:
        group = PlacementGroup(ray.PlacementGroupID.from_hex(placement.group))
        state = ray.util.placement_group_table(group)["state"]
    except (KeyError, TypeError, ValueError):
        state = "REMOVED"
    if state == "REMOVED":
        raise ConfigError(f"the Ray cluster has no placement group {placement.group}")
    return group


def reserve(args: EngineArgs, replicas: int, report: Callable[[str], None]) -> Any:
    """A new group, packed onto few nodes. Ray removes it if this process dies."""
    ray, assigned = library(), args.ray_placement
    kind = _device_kind(args, ray.cluster_resources())
    labels: list[dict[str, str]] = [{} for _ in range(replicas * args.ranks)]
    # Replicas that reserve one by one would all wait for the same node's devices.
    if assigned and replicas == args.data_parallel_size:
        nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        if nodes.get(assigned.node, {}).get(kind):
            labels[0] = {"ray.io/node-id": assigned.node}
    bundles = [{kind: 1} for _ in labels]
    group = ray.util.placement_group(bundles, "PACK", bundle_label_selector=labels)
    try:
        wait_for(group, args, report, ", one of them on this node" * bool(labels[0]))
    except BaseException:
        ray.util.remove_placement_group(group)
        raise
    return group


def wait_for(group: Any, args: EngineArgs, report: Callable[[str], None], note: str = "") -> None:
    ray, limit = library(), patience(args)
    deadline, pause = time.monotonic() + limit, _FIRST_WAIT_SECONDS
    while not group.wait(math.ceil(max(min(pause, deadline - time.monotonic()), 1))):
        wanted: Counter[str] = sum(map(Counter, group.bundle_specs), Counter())
        free, total = ray.available_resources(), ray.cluster_resources()
        lack = "; ".join(
            f"{count:g} {name} wanted{note}, {free.get(name, 0):g} of {total.get(name, 0):g} free, "
            f"{max(count - free.get(name, 0), 0):g} missing"
            for name, count in wanted.items()
        )
        if time.monotonic() >= deadline:
            raise ConfigError(
                f"Ray has found no room for the ranks in {limit:g} s: {lack}. "
                "`ray status` shows what uses the cluster"
            )
        report(f"Waiting for room in the Ray cluster: {lack}")
        pause *= 2


def bundles_of(group: Any, args: EngineArgs, replica: int) -> tuple[str, list[tuple[int, str]]]:
    """The kind of device, and the bundle and node of each of the group's `replica`-th ranks."""
    specs = group.bundle_specs
    kind = _device_kind(args, sum(map(Counter, specs), Counter()))
    nodes = library().util.placement_group_table(group)["bundles_to_node_id"]
    own = args.ray_placement.node if args.ray_placement else ""
    # A bundle with several devices takes several ranks. One with part of a GPU takes one.
    places = [(i, nodes[i]) for i, s in enumerate(specs) for _ in range(math.ceil(s.get(kind, 0)))]
    # Neighbours share a stage, and exchange the most.
    places.sort(key=lambda place: (place[1] != own, place[1]))
    if len(places) < (needed := (replica + 1) * args.ranks):
        raise ConfigError(
            f"the ranks need {needed} {kind}, but the placement group has {len(places)}: {specs}"
        )
    return kind, places[needed - args.ranks : needed]


def _connect(address: str | None) -> RayPlacement:
    ray = library(address)
    context, current = ray.get_runtime_context(), ray.util.get_current_placement_group()
    if address and _is_elsewhere(address, context.gcs_address):
        raise ConfigError(
            f"this process is connected to the Ray cluster at {context.gcs_address}, not to "
            f"{address}; call ray.shutdown() first"
        )
    group = current.id.hex() if current else ""
    return RayPlacement(context.gcs_address, context.get_node_id(), group, {**context.runtime_env})


def _is_elsewhere(address: str, head: str) -> bool:
    """Ray takes "auto" and the like too, and for a loopback address it puts the node's own."""
    (host, _, port), (head_host, _, head_port) = address.rpartition(":"), head.rpartition(":")
    if not port.isdigit() or "://" in host or address == head:
        return False
    try:
        found, wanted = map(socket.gethostbyname, (host, head_host))
    except OSError:
        return True
    return port != head_port or not (found == wanted or found.startswith("127."))


def _device_kind(args: EngineArgs, resources: dict[str, Any]) -> str:
    is_gpu = args.device == "cuda" or (args.device == "auto" and resources.get("GPU"))
    return "GPU" if is_gpu else "CPU"


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
