"""How many drafts the scheduler books, on a fake device whose drafts are right by chance."""

import pytest

from hotloop.protocol.config import MemoryReport
from tests.core.support import FakeDevice, Harness


def speculating(accuracy, share=0.0, **options):
    memory = MemoryReport(0, 0, available=4096, block=1, draft_share=share)
    device = FakeDevice("cuda", memory=memory, accuracy=accuracy, max_positions=1024)
    speculation = {"method": "ngram", "num_speculative_tokens": 4} | options
    return Harness(device, speculative_config=speculation, block_size=64)


def drafts_a_request(harness, steps=16):
    """The mean of the drafts verified, and of those proposed, over the next steps."""
    verified = proposed = 0
    for _ in range(steps):
        harness.step()
        plan = harness.device.plan
        verified += len(plan.sampled) / len(plan.rows) - 1
        proposed += plan.depth
    return verified / steps, proposed / steps


def test_good_drafts_are_all_verified_and_counted():
    harness = speculating(accuracy=1)
    key = harness.submit([1, 2], max_tokens=101)
    harness.drain()
    assert len(harness.tokens(key)) == 101 and harness.core.stats().steps == 21
    measures = harness.core.scheduler.metrics.read(harness.core.stats(), True)
    names = ("num_drafts", "num_draft_tokens", "num_accepted_tokens")
    assert [measures.counters[f"spec_decode_{name}"] for name in names] == [20, 80, 80]
    assert [each.value for each in measures.labelled if "per_pos" in each.name] == [20] * 4


@pytest.mark.parametrize(("share", "proposed"), [(0.0, 4), (0.1, 1 / 8)])
def test_wrong_drafts_stop_being_verified_until_they_improve(share, proposed):
    harness = speculating(accuracy=0, share=share)
    harness.submit([1, 2], max_tokens=1000)
    harness.step(40)
    assert drafts_a_request(harness) == (0, proposed)
    harness.device.accuracy = 1
    harness.step(24)
    assert drafts_a_request(harness) == (4, 4)


def test_a_large_batch_gets_fewer_drafts():
    lengths = []
    for requests in (1, 200):
        harness = speculating(accuracy=0.6)
        for index in range(requests):
            harness.submit([index % 50], seed=index, max_tokens=100)
        harness.step(6)
        lengths.append(drafts_a_request(harness, 6)[0])
    assert lengths[0] > 2.5 and lengths[1] < 1.5


def test_without_adapting_even_wrong_drafts_are_all_verified():
    harness = speculating(accuracy=0, adaptive=False)
    harness.submit([1, 2], max_tokens=200)
    harness.step(40)
    assert drafts_a_request(harness) == (4, 4)
