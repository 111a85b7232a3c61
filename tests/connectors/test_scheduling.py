"""However slow or faulty a connector is, each request gets what it would get alone."""

import random
import time
from collections import Counter

import pytest

from hotloop import KVTransferConfig
from hotloop.core.connectors import decode, transfers
from tests.client.support import wait_until
from tests.connectors.fake import STORE, Connected, CopyingDevice
from tests.connectors.support import FAILURES, HITS
from tests.core.support import VOCAB
from tests.core.test_random_load import alone, random_request

LONG = list(range(1, 34))


@pytest.fixture(autouse=True)
def no_naps(monkeypatch):
    monkeypatch.setattr(transfers, "_NAP_SECONDS", 0)
    monkeypatch.setattr(decode, "_CONNECT_SECONDS", 0)


def random_engine(rng):
    budget = rng.choice([3, 8, 17, 64])
    drafts = {"method": rng.choice(["ngram", "eagle"]), "num_speculative_tokens": 3}
    features = [{}, {}, {"speculative_config": drafts}, {"pipeline_parallel_size": 2}]
    return rng.choice(features) | {
        "block_size": rng.choice([1, 2, 4, 8]),
        "second_block_size": rng.choice([None, None, 3]),
        "num_gpu_blocks_override": rng.randint(12, 40),
        "max_num_seqs": rng.randint(1, min(8, budget)),
        "max_num_batched_tokens": budget,
        "async_scheduling": rng.random() < 0.7,
        "scheduling_policy": rng.choice(["fcfs", "priority"]),
    }


def play(rng, harness, prefill=None):
    context = harness.config.max_model_len
    stems = [rng.choices(range(VOCAB), k=40) for _ in range(3)]
    requests, aborted = {}, set()
    for _ in range(150):
        event = rng.random()
        if event < 0.2:
            request = random_request(rng, stems, harness)
            # The fake device tells a salt from the seed, which a prefill engine does not get.
            request["seed"] *= 3 if prefill else 1
            requests[harness.submit(**request)] = request
        elif event < 0.25 and requests:
            aborted.add(key := rng.choice(list(requests)[-6:]))
            harness.abort(key)
        elif event < 0.27:
            connector = not prefill and rng.random() < 0.3
            rng.choice([harness, prefill or harness]).reset(rng.random() < 0.7, connector)
        else:
            harness.step()
            if prefill:
                prefill.step()
    while prefill and (harness.core.has_work or prefill.core.has_work):
        harness.step()
        prefill.step()
    harness.drain()
    for key, request in requests.items():
        tokens, reason = alone(context=context, **request)
        if key in aborted and key not in harness.finished:
            assert harness.tokens(key) == tokens[: len(harness.deltas[key])]
        else:
            assert (harness.tokens(key), harness.deltas[key][-1].finished.reason) == (
                tokens,
                reason,
            )
    counts = {name: harness.counter(name) for name in (HITS, FAILURES, "num_preemptions")}
    return Counter(counts)


@pytest.mark.parametrize(
    ("offloads", "store"),
    [(True, None), pytest.param(False, STORE, marks=pytest.mark.slow), (True, STORE)],
)
def test_slow_and_failing_loads_change_no_token_and_leak_nothing(offloads, store):
    seen = Counter()
    for seed in [*range(40), 1088]:  # the last has a request that no longer fits once it has loaded
        rng = random.Random(seed)
        device = CopyingDevice(rng, rng.choice([0.3, 0.9, 1]), rng.choice([0, 0.1]))
        blocks = rng.choice([1, 5, 30, 200]) if offloads else None
        seen += play(rng, Connected(device, blocks, kv_transfer_config=store, **random_engine(rng)))
    assert seen[HITS] > 500 and min(seen[FAILURES], seen["num_preemptions"]) > 10


def start_pair(rng, address, arguments, **options):
    device, lender = CopyingDevice(rng, 0.9), CopyingDevice(rng)
    device.lender = lender
    harness = Connected(device, kv_transfer_config=KVTransferConfig.decode(address), **arguments)
    config = KVTransferConfig.prefill(address, **options)
    prefill = Connected(lender, kv_transfer_config=config, **arguments)
    wait_until(lambda: harness.core.transfers.connectors[-1]._choose() is not None, 5)
    return harness, prefill


@pytest.fixture
def pair(address):
    engines = start_pair(random.Random(0), address, {})
    yield engines
    for each in engines:
        each.core.shutdown()


def test_a_pair_changes_no_token_and_leaks_nothing_on_either_side(address):
    seen = Counter()
    for seed in range(12):
        rng = random.Random(seed)
        arguments = random_engine(rng) | {"host_blocks": rng.choice([None, 20])}
        harness, prefill = start_pair(rng, f"{address}{seed}", arguments)
        seen += play(rng, harness, prefill)
        prefill.drain()
        harness.core.shutdown()
        prefill.core.shutdown()
    assert seen[HITS] > 300


def test_a_prefill_engine_takes_back_what_a_dead_decode_engine_was_lent(pair):
    harness, prefill = pair
    harness.submit(LONG)
    harness.step()
    wait_until(lambda: prefill.step() or prefill.device.jobs, 5)
    assert prefill.core.stats().num_free_blocks == prefill.config.num_blocks - 8
    harness.core.shutdown()
    wait_until(lambda: prefill.step() or not prefill.core.has_work, 5)
    prefill.drain()


def test_a_prompt_is_computed_here_if_the_prefill_engine_goes_during_the_transfer(pair):
    harness, prefill = pair
    harness.device.speed = 0
    key = harness.submit(LONG, max_tokens=3)
    wait_until(lambda: harness.step() or prefill.step() or harness.device.jobs, 5)
    prefill.core.shutdown()
    wait_until(lambda: harness.step() or key in harness.finished, 5)
    assert harness.tokens(key) == alone(LONG, 56, 0, 3, ())[0]
    assert harness.counter(FAILURES) == 1 and "has gone" in harness.reports[-1]


def stuck(**arguments):
    device = CopyingDevice(random.Random(0), speed=0)
    return Connected(device, **{"kv_transfer_config": STORE} | arguments)


@pytest.fixture
def skip_ahead(monkeypatch):
    def skip(seconds, clock=time.monotonic):
        monkeypatch.setattr(time, "monotonic", lambda: clock() + seconds)

    return skip


def test_a_stuck_load_holds_up_nobody_and_is_given_up_at_its_timeout(skip_ahead):
    harness = stuck(kv_transfer_config=STORE | {"kv_connector_extra_config": {"timeout": 100}})
    slow, quick = harness.submit(LONG, max_tokens=2), harness.submit([1, 2], max_tokens=2)
    harness.step(5)
    assert harness.finished == [quick] and not harness.reset()
    skip_ahead(100)
    harness.step(5)
    assert harness.finished == [quick, slow] and harness.counter(FAILURES) == 1


def test_a_save_that_was_done_in_time_is_not_reported_as_late_after_slow_steps(skip_ahead):
    store = STORE | {"kv_role": "kv_producer", "kv_connector_extra_config": {"timeout": 100}}
    harness = Connected(CopyingDevice(random.Random(0), speed=1), kv_transfer_config=store)
    harness.submit(LONG, max_tokens=8)
    harness.step(3)
    skip_ahead(100)
    harness.drain()
    assert harness.device.store and not [text for text in harness.reports if "failed" in text]


def test_a_running_request_takes_the_blocks_of_a_later_one_that_is_loading():
    harness = stuck(num_gpu_blocks_override=10)
    first = harness.submit([7, 7], max_tokens=30)
    harness.submit(LONG)
    harness.step(33)
    assert harness.finished == [first] and not harness.core.stats().preemptions


def test_an_urgent_request_takes_the_row_of_one_that_is_loading():
    harness = stuck(max_num_seqs=1, scheduling_policy="priority")
    harness.submit(LONG, priority=1)
    harness.step(2)
    urgent = harness.submit([7, 7], max_tokens=2)
    harness.step(4)
    assert harness.finished == [urgent]


def test_samples_of_one_prompt_load_it_once_and_survive_an_abort_of_the_first():
    harness = Connected(CopyingDevice(random.Random(0), speed=1), kv_transfer_config=STORE)
    harness.cached_tokens(LONG)
    harness.reset()
    harness.device.speed = 0
    first, *others = [harness.submit(LONG, seed=3 * n, max_tokens=2) for n in range(4)]
    harness.step(3)
    assert len(harness.device.jobs) == 1
    harness.abort(first)
    harness.device.speed = 1
    harness.drain()
    assert harness.finished[1:] == others and harness.counter(HITS) == 32
    assert harness.core.stats().prefill_tokens == len(LONG) + 3


def test_the_host_drops_its_least_recently_used_prefix():
    harness = Connected(CopyingDevice(random.Random(0), speed=1), 12, num_gpu_blocks_override=5)
    prompts = [[token] * 17 for token in range(5)]
    for prompt in [*prompts[:3], prompts[0], *prompts[3:]]:
        harness.cached_tokens(prompt)
    assert harness.cached_tokens(prompts[0]) == 16
    assert harness.cached_tokens(prompts[1]) == 0


def test_offloading_adds_no_call_to_steps_that_load_nothing(monkeypatch):
    harness = Connected(CopyingDevice(random.Random(0)), 40, num_gpu_blocks_override=10)
    monkeypatch.setattr(harness.device, "call", None)
    for token in range(4):
        harness.cached_tokens([token] * 33)
    assert len(harness.device.host) > 20
