"""The order in which requests run, and what the prefix cache keeps."""

import subprocess
import sys

import numpy as np
import pytest

from hotloop.core import stats
from hotloop.protocol.messages import NewRequest, Submit
from hotloop.protocol.params import TokenParams
from tests.core.support import VOCAB, Harness


def test_fcfs_serves_in_order_of_submission_whatever_the_stated_arrival():
    harness = Harness(max_num_seqs=1)
    keys = [harness.submit([token], arrival_time=-float(token)) for token in range(5)]
    harness.drain()
    assert harness.finished == keys


def test_a_short_request_does_not_overtake_a_long_one_that_waits_for_blocks():
    harness = Harness(num_gpu_blocks_override=8)
    keys = [harness.submit([n] * n, max_tokens=3) for n in (20, 21, 1)]
    harness.drain()
    assert harness.finished == keys


def test_priority_comes_first_and_then_arrival_time():
    harness = Harness(max_num_seqs=1, scheduling_policy="priority")
    ranks = [(1, 0.0), (0, 5.0), (0, 2.0), (-3, 9.0), (0, 2.0)]
    keys = [harness.submit([1], priority=p, arrival_time=t) for p, t in ranks]
    harness.drain()
    assert harness.finished == [keys[i] for i in (3, 2, 4, 1, 0)]


@pytest.mark.parametrize("limit", [{"max_num_seqs": 2}, {"num_gpu_blocks_override": 12}])
def test_an_urgent_request_preempts_only_the_least_urgent_one(limit):
    harness = Harness(scheduling_policy="priority", **limit)
    last, middle = (harness.submit([p] * 13, priority=p, max_tokens=8) for p in (2, 1))
    harness.step(3)
    urgent = harness.submit([3] * 20, priority=0, max_tokens=1)
    harness.drain()
    assert harness.finished == [urgent, middle, last]
    assert harness.core.stats().preemptions == 1


def test_a_long_prefill_shares_each_step_with_running_decodes():
    harness = Harness(max_num_batched_tokens=8)
    harness.submit([1], max_tokens=50)
    harness.step()
    harness.submit([2] * 30)
    for _ in range(4):
        harness.step()
        assert harness.device.plan.counts == [1, 7]


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_async_scheduling_launches_a_step_before_the_last_one_is_read(async_scheduling):
    harness = Harness(async_scheduling=async_scheduling)
    key = harness.submit([1], max_tokens=5)
    harness.step(3)
    assert len(harness.tokens(key)) == 3 - async_scheduling
    harness.drain()
    assert harness.core.stats().steps == 5


@pytest.mark.parametrize(("probe", "left"), [(1, 12), (2, 4)])
def test_eviction_takes_the_least_recently_used_prefix_from_its_tail(probe, left):
    harness = Harness(num_gpu_blocks_override=8)
    assert [harness.cached_tokens([token] * 13) for token in (1, 2, 1)] == [0, 0, 12]
    harness.cached_tokens([3] * 13)  # four blocks, of which two were blank
    assert harness.cached_tokens([probe] * 13) == left


def test_a_block_matches_only_after_the_same_prefix():
    harness = Harness()
    harness.cached_tokens([1] * 4 + [2] * 4 + [0])
    harness.cached_tokens([3] * 4 + [0])
    assert harness.cached_tokens([3] * 4 + [2] * 4 + [0]) == 4


def test_generated_blocks_are_reused_and_the_last_prompt_token_is_not():
    harness = Harness()
    key = harness.submit([1, 2, 3], max_tokens=10)
    harness.drain()
    sequence = [1, 2, 3, *harness.tokens(key)]
    assert harness.cached_tokens(sequence) == 12
    assert harness.cached_tokens(sequence[:12]) == 8


def test_only_requests_with_the_same_salt_share_blocks():
    harness = Harness()
    hits = [harness.cached_tokens([1] * 9, seed=salt) for salt in (0, 1, 2, 0, 1, 2)]
    assert hits == [0, 0, 0, 8, 8, 8]


def test_nothing_is_shared_with_prefix_caching_off():
    harness = Harness(enable_prefix_caching=False)
    assert [harness.cached_tokens([1] * 9) for _ in range(2)] == [0, 0]


def test_a_reset_waits_for_running_requests_unless_told_to_restart_them():
    harness = Harness()
    undisturbed = harness.submit([1] * 9)
    harness.drain()
    key = harness.submit([1] * 9)
    harness.step(4)
    assert harness.reset() is False
    assert harness.reset(running=True) is True
    harness.drain()
    assert harness.tokens(key) == harness.tokens(undisturbed)
    assert harness.cached_tokens([1] * 9) == 8
    assert harness.reset() is True
    assert harness.cached_tokens([1] * 9) == 0


def test_the_core_checks_requests_itself():
    harness = Harness()
    good, bad = harness.submit([1]), harness.submit([VOCAB])
    harness.drain()
    assert harness.deltas[bad][0].finished.error.field == "prompt_token_ids"
    assert len(harness.tokens(good)) == 16


def test_an_id_sent_twice_ends_with_one_error():
    harness = Harness()
    request = NewRequest(7, np.ones(3, np.int32), TokenParams(seed=0))
    harness.core.handle(b"", Submit([request, request]))
    harness.drain()
    assert [delta.finished.error.field for delta in harness.deltas[b"", 7]] == ["id"]


@pytest.mark.parametrize("disabled", [False, True])
def test_statistics_are_logged_every_ten_busy_seconds_if_asked(disabled, monkeypatch):
    now = 0.0
    monkeypatch.setattr(stats.time, "monotonic", lambda: now)
    harness = Harness(disable_log_stats=disabled, async_scheduling=False, max_num_seqs=1)
    now += 3600  # idle time lowers no rate
    for _ in range(2):
        harness.submit([1] * 100, max_tokens=50)
    for _ in range(50):
        now += 0.25
        harness.step()
    lines = [line for line in harness.reports if "tokens/s" in line]
    assert len(lines) == (not disabled)
    assert disabled or "10 prompt and 4 generated tokens/s, 1 running, 1 waiting" in lines[0]


def test_the_scheduler_never_imports_torch(pytestconfig):
    script = (
        "import sys, hotloop.core.process; from tests.core.support import Harness;"
        "assert Harness().cached_tokens([1]) == 0; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=pytestconfig.rootpath, check=True)


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_every_stage_of_a_pipeline_has_an_equal_share_of_the_decodes(async_scheduling):
    harness = Harness(pipeline_parallel_size=3, async_scheduling=async_scheduling)
    keys = [harness.submit([index, 1], max_tokens=100) for index in range(12)]
    harness.step(6)
    for _ in range(30):
        steps = harness.core.stats().steps
        harness.step()
        launched = harness.core.stats().steps - steps
        assert not launched or len(harness.device.plan.rows) == 4
        assert len(harness.core.in_flight) >= 2, "beside the step that has just settled"
    lengths = [len(harness.tokens(key)) for key in keys]
    assert max(lengths) - min(lengths) <= 1
