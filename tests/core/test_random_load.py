"""Whatever arrives, and however small the cache, each request gets what it would get alone."""

import random
from collections import Counter

import pytest

from hotloop.protocol.plan import NO_TOKEN
from tests.core.support import FAILING_SEED, VOCAB, FakeDevice, Harness, next_token, score


def alone(prompt, context, seed, max_tokens, stop_token_ids, **_):
    """The tokens and the finish reason of a request, with no scheduler involved."""
    tokens = list(prompt)
    while len(tokens) < min(context, len(prompt) + (max_tokens or context)):
        if (token := next_token(tokens, seed)) == NO_TOKEN:
            return tokens[len(prompt) :], "error"
        tokens.append(token)
        if token in stop_token_ids:
            return tokens[len(prompt) :], "stop"
    return tokens[len(prompt) :], "length"


def random_request(rng, stems, harness):
    prompt = rng.choice(stems)[: rng.randint(1, 40)] + rng.choices(range(3), k=rng.randint(0, 3))
    ranked = harness.config.scheduling_policy == "priority"
    return {
        "prompt": prompt[: harness.config.max_model_len - 1],
        "client": rng.choice([b"one", b"two"]),
        "seed": rng.choice([0, 0, 0, 1, 2, 3, 6, FAILING_SEED]),
        "priority": rng.randint(-1, 1) * ranked,
        "arrival_time": rng.random(),
        "max_tokens": rng.choice([1, 2, 5, 12, None]),
        "stop_token_ids": rng.sample(range(VOCAB), rng.choice([0, 4])),
        "prompt_logprobs": rng.choice([None, None, 0]),
    }


def play(rng, windows=(), **arguments):
    budget = rng.choice([1, 3, 8, 17, 64])
    harness = Harness(
        FakeDevice(max_positions=56, windows=windows),
        block_size=rng.choice([1, 2, 4, 8]),
        num_gpu_blocks_override=rng.randint(12, 40),
        max_num_seqs=rng.randint(1, min(8, budget)),
        max_num_batched_tokens=budget,
        enable_prefix_caching=rng.random() < 0.85,
        **arguments,
    )
    context = harness.config.max_model_len
    stems = [rng.choices(range(VOCAB), k=40) for _ in range(3)]
    requests, aborted = {}, set()
    for _ in range(120):
        event = rng.random()
        if event < 0.25:
            request = random_request(rng, stems, harness)
            requests[harness.submit(**request)] = request
            # As the next turn of a chat does, a later prompt may go on from this one's output.
            stems.append(request["prompt"] + alone(context=context, **request)[0])
        elif event < 0.31 and requests:
            key = rng.choice(list(requests)[-8:])
            harness.abort(key)
            aborted.add(key)
        elif event < 0.33:
            harness.reset(running=rng.random() < 0.5)
        else:
            harness.step()
    harness.drain()

    for key, request in requests.items():
        tokens, reason = alone(context=context, **request)
        deltas, prompt = harness.deltas[key], request["prompt"]
        if key in aborted and key not in harness.finished:
            assert harness.tokens(key) == tokens[: len(deltas)]
        else:
            assert (harness.tokens(key), deltas[-1].finished.reason) == (tokens, reason)
        assert not any(delta.started for delta in deltas[1:])
        if deltas and request["prompt_logprobs"] is not None:
            expected = [score(prompt, position) for position in range(1, len(prompt))]
            assert deltas[0].started.prompt_logprobs == expected
    stats = harness.core.stats()
    counters = harness.core.scheduler.metrics.read(stats, True).counters
    return Counter(
        preemptions=stats.preemptions,
        cached=stats.cached_tokens,
        aborts=len(aborted),
        accepted=counters.get("spec_decode_num_accepted_tokens", 0),
    )


@pytest.mark.parametrize("second_block_size", [None, pytest.param(2, marks=pytest.mark.slow), 3])
@pytest.mark.parametrize("scheduling_policy", ["fcfs", "priority"])
@pytest.mark.parametrize("async_scheduling", [False, True])
def test_every_request_ends_with_its_own_tokens_and_nothing_leaks(
    async_scheduling, scheduling_policy, second_block_size
):
    seen = Counter()
    for seed in range(25):
        seen += play(
            random.Random(seed),
            async_scheduling=async_scheduling,
            scheduling_policy=scheduling_policy,
            second_block_size=second_block_size,
        )
    assert min(seen["preemptions"], seen["cached"], seen["aborts"]) > 30


@pytest.mark.parametrize("method", ["ngram", "eagle"])
@pytest.mark.parametrize("async_scheduling", [pytest.param(False, marks=pytest.mark.slow), True])
def test_drafts_change_no_token_and_leak_nothing(async_scheduling, method):
    seen = Counter()
    for seed in range(50):
        rng = random.Random(seed)
        drafts = {"num_speculative_tokens": rng.randint(1, 5), "adaptive": rng.random() < 0.3}
        seen += play(
            rng,
            async_scheduling=async_scheduling,
            scheduling_policy=rng.choice(["fcfs", "priority"]),
            second_block_size=rng.choice([None, 3]),
            speculative_config=drafts | {"method": method},
        )
    assert min(seen["preemptions"], seen["cached"], seen["accepted"]) > 100


@pytest.mark.parametrize("speculation", [None, {"method": "ngram", "num_speculative_tokens": 3}])
def test_a_pipeline_changes_no_token_and_leaks_nothing(speculation):
    seen = Counter()
    for seed in range(50):
        rng = random.Random(seed)
        seen += play(
            rng,
            async_scheduling=rng.random() < 0.5,
            scheduling_policy=rng.choice(["fcfs", "priority"]),
            pipeline_parallel_size=rng.randint(2, 4),
            speculative_config=speculation,
        )
    assert min(seen["preemptions"], seen["cached"]) > 100


@pytest.mark.parametrize("method", [None, pytest.param("ngram", marks=pytest.mark.slow), "eagle"])
def test_sliding_windows_change_no_token_and_leak_nothing(method):
    seen = Counter()
    for seed in range(60):
        rng = random.Random(seed)
        near, far = rng.choice([1, 2, 5, 8]), rng.choice([9, 16, 23])
        drafts = {"method": method, "num_speculative_tokens": rng.randint(1, 5), "adaptive": False}
        seen += play(
            rng,
            windows=rng.choice([(near,) * 4, (far, 0) * 2, (near, near, 0), (near, far, 0)]),
            async_scheduling=rng.random() < 0.7,
            scheduling_policy=rng.choice(["fcfs", "priority"]),
            second_block_size=rng.choice([None, None, 2]),
            pipeline_parallel_size=rng.choice([1, 1, 2, 3]),
            speculative_config=method and drafts,
        )
    assert min(seen["preemptions"], seen["cached"]) > 50
