"""Ranks placed by Ray. Each cluster lives in on_ray.py, cut off from any network."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys

import pytest

from hotloop import ConfigError, EngineArgs, initialize_ray_cluster
from hotloop.protocol.address import private_folder
from tests.client.support import ROOT
from tests.engine.support import start
from tests.executors.support import tokens_of
from tests.experts.support import save_skewed

# With process ids of its own too, nothing that Ray starts can outlive the script.
ISOLATED = ["unshare", "-rnpf", "--mount-proc", "--kill-child", "setsid"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


def on_ray(scene, model):
    """What the script saw, and its log."""
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs the ray extra")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs a network namespace, to keep Ray from cloud metadata addresses")
    folder = private_folder()
    variables = os.environ | {"PYTHONPATH": str(ROOT), "RAY_TMPDIR": folder, "HOME": folder}
    command = [*ISOLATED, sys.executable, "-m", "tests.executors.on_ray", scene, model]
    try:
        done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=250)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


@pytest.fixture(scope="module")
def expected(tiny_llama):
    with start(tiny_llama) as llm:
        return tokens_of(llm)


@pytest.mark.slow
def test_ranks_on_two_nodes_give_the_tokens_of_one_and_leave_nothing(tiny_llama, expected):
    seen, log = on_ray("across_nodes", tiny_llama)
    assert seen["tokens"] == expected
    assert (seen["strategy"], sorted(seen["on our node"])) == ("PACK", [False, True])
    assert seen["settings"] == ["passed on"] * 2 and seen["cleared"]
    assert "tensor-parallel group of 2 ranks spans 2 nodes" in log


@pytest.mark.slow
def test_a_cluster_that_is_too_small_is_waited_for_and_then_named(tiny_llama):
    seen, log = on_ray("too_small", tiny_llama)
    assert "3 CPU wanted" in seen["error"] and "2 of 2 free, 1 missing" in seen["error"]
    assert 2 <= log.count("Waiting for room") <= 4 and seen["cleared"]


@pytest.mark.slow
def test_replicas_are_placed_and_a_killed_core_gives_its_room_to_the_next(tiny_llama, expected):
    seen, _ = on_ray("replicas_and_crashes", tiny_llama)
    assert seen["tokens"] == seen["afterwards"] == expected
    assert (seen["nodes"], seen["groups"], seen["cleared"]) == (2, 2, True)


@pytest.mark.slow
def test_experts_spread_over_nodes_give_the_tokens_of_one_rank_as_the_group_changes(tmp_path):
    with start(model := save_skewed(tmp_path)) as llm:
        alone = tokens_of(llm)
    seen, _ = on_ray("spread_experts", model)
    assert seen == {"tokens": [alone] * 3, "groups": [2, 3, 2]}


@pytest.mark.slow
def test_the_current_placement_group_is_used_and_kept(tiny_llama, expected):
    seen, _ = on_ray("in_the_current_group", tiny_llama)
    assert seen == {"tokens": expected, "groups": 1, "left": 1}


@pytest.mark.slow
def test_initialize_ray_cluster_starts_one_and_reserves_a_group(tiny_llama, expected):
    seen, _ = on_ray("with_no_cluster", tiny_llama)
    assert seen.pop("same group")
    assert seen == {"tokens": expected, "groups": 1, "ranks": 1, "same handler": True, "left": True}


@pytest.mark.slow
def test_each_rank_gets_a_gpu_of_its_own_and_sees_its_neighbours(tiny_llama):
    seen, _ = on_ray("gpus_in_name_only", tiny_llama)
    assert (seen["bundles"], seen["devices"]) == ([{"GPU": 1}] * 2, ["cuda:0", "cuda:1"])
    first, second = seen["visible"]
    assert first == second and len(set(first.split(","))) == 2


def test_a_missing_extra_says_what_to_install(tiny_llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match=r"pip install 'hotloop\[ray\]'"):
        start(tiny_llama, distributed_executor_backend="ray", multiprocess=True)
    with pytest.raises(ConfigError, match="Ray cannot place"):
        initialize_ray_cluster(EngineArgs(tiny_llama, distributed_executor_backend="mp"))
