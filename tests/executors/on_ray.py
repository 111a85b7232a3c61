"""Runs engines on a Ray cluster of its own: SCENE MODEL. Its last line is what it saw, as JSON.

Ray asks cloud metadata addresses where it runs, even with usage statistics and the dashboard off.
So this script leaves out the server that asks, and runs only where loopback is the whole network.
"""

import json
import os
import shutil
import signal
import socket
import sys

if [name for _, name in socket.if_nameindex()] != ["lo"]:
    raise SystemExit("run this in a network namespace that has only loopback")
os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
os.environ.pop("RAY_ADDRESS", None)

import pytest
import ray
from ray._private.node import Node
from ray.cluster_utils import Cluster

from hotloop import LLM, ConfigError, EngineArgs, initialize_ray_cluster
from hotloop.core.executor.base import Owner
from hotloop.core.executor.ray_actors import RayLauncher
from hotloop.protocol.messages import PROTOCOL_VERSION
from hotloop.protocol.ranks import Setup
from tests.client.support import core_of, freeze, has_exited, wait_until
from tests.executors.support import ranks_under, tokens_of

Node.start_api_server = lambda *args, **kwargs: None
scene, model = sys.argv[1:]
COMMON = {"device": "cpu", "skip_tokenizer_init": True}
SPLIT = COMMON | {"tensor_parallel_size": 2, "distributed_executor_backend": "ray"}


def two_nodes(first=1):
    cluster = Cluster()
    for cpus in (first, 1):
        cluster.add_node(num_cpus=cpus, object_store_memory=80 * 2**20, include_dashboard=False)
    ray.init(cluster.address)


def groups():
    return [
        each for each in ray.util.placement_group_table().values() if each["state"] != "REMOVED"
    ]


def is_clear(ranks):
    """Whether the processes have gone, and Ray has all of its room back."""
    wait_until(lambda: all(map(has_exited, ranks)) and not groups(), 30)
    return wait_until(lambda: ray.available_resources().get("CPU") == 2, 30)


def across_nodes():
    two_nodes()
    os.environ["NCCL_A_SETTING"] = "passed on"
    os.chdir(os.environ["HOME"])  # which is not where the nodes were started
    with LLM(shutil.copytree(model, "relative"), **SPLIT) as llm:
        (group,), ranks = groups(), ranks_under()
        seen = {"tokens": tokens_of(llm), "strategy": group["strategy"]}
        own = ray.get_runtime_context().get_node_id()
        seen["on our node"] = [node == own for node in group["bundles_to_node_id"].values()]
        seen["settings"] = llm.collective_rpc(lambda worker: os.environ["NCCL_A_SETTING"])
    seen["cleared"] = is_clear(ranks)
    return seen


def too_small():
    two_nodes()
    try:
        initialize_ray_cluster(EngineArgs(model, pipeline_parallel_size=3, hang_timeout=1))
    except ConfigError as error:
        return {"error": str(error), "cleared": is_clear([])}


def replicas_and_crashes():
    two_nodes()
    with LLM(model, data_parallel_size=2, data_parallel_backend="ray", **COMMON) as llm:
        ranks, seen = ranks_under(), {"tokens": tokens_of(llm)}
        seen["nodes"] = len({group["bundles_to_node_id"][0] for group in groups()})
        freeze(ranks[0])
        for replica in (0, 1):
            core_of(llm, replica).kill()
        seen["afterwards"] = tokens_of(llm)
        wait_until(lambda: all(map(has_exited, ranks)) and len(ranks_under()) == 2, 60)
        seen["groups"], ranks = len(groups()), ranks_under()
    return seen | {"cleared": is_clear(ranks)}


def spread_experts():
    two_nodes(first=2)
    options = {"enable_expert_parallel": True, "enable_eplb": True, "data_parallel_backend": "ray"}
    with LLM(model, data_parallel_size=2, **options, **COMMON) as llm:
        seen = {"tokens": [tokens_of(llm)], "groups": [len(groups())]}
        for size in (3, 2):
            llm.scale_elastic_ep(size)
            seen["tokens"].append(tokens_of(llm))
            seen["groups"].append(len(groups()))
    return seen


def in_the_current_group():
    two_nodes()
    group = ray.util.placement_group([{"CPU": 1}] * 2)

    @ray.remote(num_cpus=0)
    def task():
        with LLM(model, multiprocess=False, **SPLIT) as llm:
            return {"tokens": tokens_of(llm), "groups": len(groups())}

    where = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
    return ray.get(task.options(scheduling_strategy=where).remote()) | {"left": len(groups())}


def gpus_in_name_only():
    """Ray counts GPUs without looking for them, so this goes as far as starting the ranks."""
    ray.init("local", num_cpus=1, num_gpus=3, include_dashboard=False)
    args = EngineArgs(model, tensor_parallel_size=2, distributed_executor_backend="ray")
    launcher = RayLauncher(args, Owner(print))
    launcher.prepare()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        launcher.start(setups := [Setup(PROTOCOL_VERSION, r, address, address) for r in (0, 1)])
        ranks = wait_until(lambda: len(found := ranks_under()) == 2 and found, 60)
        visible = [rank.environ()["CUDA_VISIBLE_DEVICES"] for rank in ranks]
    seen = {"bundles": list(groups()[0]["bundles"].values()), "visible": visible}
    launcher.stop()
    return seen | {"devices": sorted(setup.device for setup in setups)}


def with_no_cluster():
    args, handler = EngineArgs(model, **COMMON), signal.getsignal(signal.SIGTERM)
    group = initialize_ray_cluster(args, "local")
    with LLM.from_engine_args(args) as llm:
        seen = {"tokens": tokens_of(llm), "groups": len(groups()), "ranks": len(ranks_under())}
    seen["same group"] = initialize_ray_cluster(args, args.ray_placement.address).id == group.id
    with pytest.raises(ConfigError, match=r"not to 127\.0\.0\.1:1;"):
        initialize_ray_cluster(args, "127.0.0.1:1")
    seen["same handler"] = signal.getsignal(signal.SIGTERM) == handler
    return seen | {"left": [each["placement_group_id"] for each in groups()] == [group.id.hex()]}


print(json.dumps(globals()[scene]()), flush=True)
ray.shutdown()  # before the exit hooks stop its nodes
