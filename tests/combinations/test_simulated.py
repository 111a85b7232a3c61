"""The scheduler's features all at once, on a simulated device that checks every read of its KV.

With no model, a seed is quick, so this reaches tighter corners than test_cases.py can.
"""

import random
from collections import Counter

import pytest
from msgspec.structs import replace

from tests.combinations.features import chosen_seeds
from tests.connectors import test_scheduling
from tests.connectors.fake import STORE, Connected, CopyingDevice
from tests.connectors.test_scheduling import no_naps  # noqa: F401
from tests.core import test_random_load

LOADS = 100
"""For each seed."""


def play(rng):
    near, far = rng.choice([1, 2, 5, 8]), rng.choice([9, 16, 23])
    windows = rng.choice([(), (near,) * 4, (far, 0) * 2, (near, near, 0), (near, far, 0)])
    method = rng.choice([None, "ngram", "draft_model", "eagle", "medusa"])
    drafts = {"num_speculative_tokens": rng.choice([1, 2, 5, 16]), "adaptive": rng.random() < 0.3}
    features = {
        "speculative_config": method and drafts | {"method": method},
        "pipeline_parallel_size": rng.choice([1, 1, 2, 3]),
        "async_scheduling": rng.random() < 0.7,
        "scheduling_policy": rng.choice(["fcfs", "priority"]),
    }
    host, store = rng.choice([None, None, 1, 5, 200]), rng.choice([None, None, STORE])
    print(windows, features, host, store)
    if not (host or store):
        return test_random_load.play(rng, windows, **features)
    device = CopyingDevice(rng, rng.choice([0.3, 0.9, 1]), rng.choice([0, 0.1]))
    device.model = replace(device.model, num_layers=len(windows) or 4, windows=windows)
    settings = test_scheduling.random_engine(rng) | features | {"second_block_size": None}
    return test_scheduling.play(rng, Connected(device, host, kv_transfer_config=store, **settings))


@pytest.mark.slow
@pytest.mark.parametrize("seed", chosen_seeds(default="0:10"))
def test_simulated_requests_get_their_own_tokens_and_nothing_leaks(seed):
    rng, seen = random.Random(seed), Counter()
    for _ in range(LOADS):
        seen += play(rng)
    assert seen["preemptions"] and seen["accepted"] and seen["external_prefix_cache_hits"]
