"""The GPU's path in the interpreter: replicas replay the same graphs, which outlast a rebalance."""

import os
import threading
from collections import defaultdict

import pytest
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from hotloop.kernels import runtime
from hotloop.kernels.expert_slots import LANES, find_slots_torch, find_slots_triton
from hotloop.worker.graphs import Graphs
from hotloop.worker.parallel.group import Group
from tests.client.support import python
from tests.engine.support import assert_greedy, generate, load_reference, random_ids
from tests.experts.support import cores, threaded
from tests.support.checkpoints import save_tiny
from tests.support.replay import triton_path
from tests.support.triton_device import DEVICE, INTERPRETED, ON_GPU


def test_the_slot_kernel_finds_and_counts_what_torch_does(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(runtime, "target_of", lambda device: INTERPRETED)
    torch.manual_seed(0)
    ids = torch.randint(-1, 7, (150, 3), dtype=torch.int32, device=DEVICE)
    table = torch.randint(-1, 4, (7, LANES), dtype=torch.int32, device=DEVICE)
    counts = torch.ones(2, 7, LANES, dtype=torch.int64, device=DEVICE)
    expected = find_slots_torch(ids, table, counts[0])
    assert torch.equal(find_slots_triton(ids, table, counts[1]), expected)
    assert torch.equal(find_slots_triton(ids, table, None), expected)
    assert torch.equal(*counts) and (counts[0] - 1).sum() == (ids >= 0).sum()


@pytest.fixture
def replays(monkeypatch):
    """For each core's thread, the key of each forward pass that it replayed."""
    keys, turn, run, replay = defaultdict(list), threading.RLock(), Group._run, Graphs.replay

    def in_turn(function):  # neither the interpreter nor recording is safe on two threads
        def call(*arguments, **options):
            with turn:
                return function(*arguments, **options)

        return call

    def collective(*arguments):
        if recording := _get_current_dispatch_mode():
            return recording.launches.append(lambda: run(*arguments))
        run(*arguments)

    def noted(graphs, key):
        if (found := replay(graphs, key)) and isinstance(key, tuple):
            keys[threading.current_thread()].append(key)
        return found

    with triton_path(graph_sizes=(2, 32)), monkeypatch.context() as patch:
        patch.setattr(runtime, "launch", in_turn(runtime.launch))
        patch.setattr(Graphs, "capture", in_turn(Graphs.capture))
        patch.setattr(Graphs, "replay", noted)
        patch.setattr(Group, "_run", collective)
        yield keys


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")
@pytest.mark.slow
def test_replicas_replay_the_same_graphs_before_and_after_experts_move(replays, tmp_path):
    model = save_tiny(tmp_path, "mixtral", num_hidden_layers=1)
    options = {"enable_eplb": True, "eplb_config": {"num_redundant_experts": 1}}
    options |= {"max_num_batched_tokens": 48, "max_num_seqs": 2, "data_parallel_size": 2}
    with threaded(model, **options) as llm:
        outputs = generate(llm, [random_ids(20), random_ids(2)], 2, logprobs=3)
        before, graphs = llm.get_expert_load().layers[0], cores(llm)[0].executor.runner.graphs
        llm.rebalance_experts()
        outputs += generate(llm, [random_ids(34, 1)], 3, logprobs=3)  # too long for a graph
        after = llm.get_expert_load().layers[0]
        assert graphs is cores(llm)[0].executor.runner.graphs
    assert_greedy(load_reference(model), outputs)
    first, second = replays.values()
    assert first == second and {size.tokens for size, _ in first} == {2, 32}
    assert after.placement != before.placement
    assert (sum(before.ranks), sum(after.ranks)) == (2 * (21 + 3), 2 * (1 + 2))


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
def test_the_slot_kernel_compiles_once_for_any_batch(capability):
    script = f"""
import torch
from hotloop.kernels import expert_slots, runtime
from tests.support.offline_compile import pretend
pretend({capability})
table = torch.zeros(128, expert_slots.LANES, dtype=torch.int32)
with runtime.compile_only() as compiled:
    for tokens in (1, 3, 16, 2048):
        for counts in (None, table.long()):
            expert_slots.find_slots(torch.zeros(tokens, 8, dtype=torch.int32), table, counts)
print(len({{kernel.hash for kernel in compiled}}))
"""
    done = python("-c", script, env=os.environ | {"TRITON_INTERPRET": "0"})
    assert done.stdout.split() == ["2"], done.stderr
