"""Starts each rank through a Ray actor. Ray only places them: orders still go over ZeroMQ."""

import contextlib
import os
import re
import sys
from typing import Any

import msgspec

from hotloop.core.executor.base import Owner
from hotloop.core.executor.processes import start_rank
from hotloop.protocol import cluster
from hotloop.protocol.args import EngineArgs, is_on_hub
from hotloop.protocol.children import describe_exit, import_path
from hotloop.protocol.errors import ConfigError
from hotloop.protocol.ranks import Setup, patience

_PASSED_ON = re.compile(
    r"(?!CUDA_VISIBLE_DEVICES)(CUDA|GLOO|HF|HUGGING_FACE|NCCL|OMP|(PY)?TORCH|TRANSFORMERS|TRITON)_"
)


class RankHost:
    """The actor. Its rank is a child process, which starts with a clean environment."""

    def locate(self) -> tuple[str, list[str]]:
        ray = cluster.library()
        gpus = ray.get_runtime_context().get_accelerator_ids()["GPU"]
        return ray.util.get_node_ip_address(), gpus

    def lacks(self, paths: list[str]) -> list[str]:
        return [path for path in paths if not os.path.exists(os.path.expanduser(path))]

    def run(self, setup: bytes, passed: dict[str, str], folder: str) -> str:
        """folder: the core's, so that a relative path means the same here."""
        # A network interface has another name on each node.
        own = {name: value for name, value in os.environ.items() if name.endswith("_IFNAME")}
        variables = os.environ | passed | own | {"PYTHONPATH": os.pathsep.join(import_path())}
        where = folder if os.path.isdir(folder) else None
        process = start_rank(msgspec.json.decode(setup, type=Setup), variables, where)
        return describe_exit(process.wait())


class RayLauncher:
    """The actors, and a group that was made here, belong to this process and die with it."""

    def __init__(self, args: EngineArgs, owner: Owner) -> None:
        self._args, self._owner = args, owner
        self._made: Any = None
        self._actors: list[Any] = []
        self._endings: list[Any] = []

    def prepare(self) -> str:
        self._args = args = cluster.attach(self._args)
        assert args.ray_placement is not None
        self._ray = ray = cluster.library(args.ray_placement.address)
        if args.ray_placement.group:
            group, replica = cluster.group_of(args.ray_placement), self._owner.replica
            cluster.wait_for(group, args, self._owner.report)
        else:
            group, replica = cluster.reserve(args, 1, self._owner.report), 0
            self._made = group
        kind, places = cluster.bundles_of(group, args, replica)
        self._nodes = [node for _, node in places]
        self._warn_of_spans()
        for bundle, _ in places:
            share = min(group.bundle_specs[bundle][kind], 1)
            actor = ray.remote(RankHost).options(
                num_cpus=share * (kind == "CPU"),
                num_gpus=share * (kind == "GPU"),
                runtime_env=args.ray_placement.runtime_env or None,
                scheduling_strategy=ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(
                    group, bundle
                ),
            )
            self._actors.append(actor.remote())
        return ray.util.get_node_ip_address()

    def start(self, setups: list[Setup]) -> None:
        located = self._ask([actor.locate.remote() for actor in self._actors])
        self._check_paths([host for host, _ in located])
        passed = {name: value for name, value in os.environ.items() if _PASSED_ON.match(name)}
        for actor, setup, node in zip(self._actors, setups, self._nodes, strict=True):
            setup.host, gpus = located[setup.rank]
            setup.device, setup.folders, visible = "cpu", list(map(os.path.abspath, sys.path)), {}
            if gpus:  # NCCL takes its fast paths only to the GPUs that a process can see
                near = (each[1] for each, n in zip(located, self._nodes, strict=True) if n == node)
                seen = sorted({gpu for each in near for gpu in each})
                setup.device = f"cuda:{seen.index(gpus[0])}"
                visible = {"CUDA_VISIBLE_DEVICES": ",".join(seen)}
            encoded = msgspec.json.encode(setup)
            self._endings.append(actor.run.remote(encoded, passed | visible, os.getcwd()))

    def ending(self, rank: int, wait: float) -> str | None:
        ray = self._ray
        if not ray.wait([self._endings[rank]], timeout=wait)[0]:
            return None
        try:
            return ray.get(self._endings[rank])
        except ray.exceptions.RayError as error:
            return f"was lost with its Ray actor: {error}"

    def stop(self) -> None:
        actors, group, self._actors, self._made = self._actors, self._made, [], None
        if (actors or group) and self._ray.is_initialized():  # its exit hook may come before ours
            for actor in actors:
                with contextlib.suppress(self._ray.exceptions.RayError):
                    self._ray.kill(actor)
            if group:
                self._ray.util.remove_placement_group(group)

    def _check_paths(self, hosts: list[str]) -> None:
        """A node that lacks a folder would look for a model of that name on the Hub."""
        drafts = self._args.speculative_config
        names = (self._args.model, drafts and drafts.checkpoint)
        local = [name for name in names if name and not is_on_hub(name)]
        paths = [name if name[0] == "~" else os.path.join(os.getcwd(), name) for name in local]
        answers = self._ask([actor.lacks.remote(paths) for actor in self._actors])
        for host, missing in zip(hosts, answers, strict=True):
            if missing:
                raise ConfigError(f"the Ray node {host} has no {missing[0]}; every node needs it")

    def _ask(self, calls: list[Any]) -> list[Any]:
        ray, limit = self._ray, patience(self._args)
        try:
            return ray.get(calls, timeout=limit)
        except ray.exceptions.GetTimeoutError:
            problem = "other actors may hold the devices of its placement group"
            raise ConfigError(f"Ray has not started the ranks in {limit:g} s: {problem}") from None
        except ray.exceptions.RayError as error:
            problem = "Ray could not start a rank; every node needs Hotloop installed"
            raise RuntimeError(f"{problem}: {error}") from None

    def _warn_of_spans(self) -> None:
        size = self._args.tensor_parallel_size
        stages = (self._nodes[first : first + size] for first in range(0, len(self._nodes), size))
        if (most := max(len(set(nodes)) for nodes in stages)) > 1:
            self._owner.report(
                f"Warning: a tensor-parallel group of {size} ranks spans {most} nodes, so every "
                "layer waits for the network. Keep tensor_parallel_size within a node, and use "
                "pipeline_parallel_size across nodes"
            )
