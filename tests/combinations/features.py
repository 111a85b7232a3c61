"""Which features a seed switches on. Each round of seeds covers every pair of them."""

import functools
import itertools
import os
import random

ROUND = 24
CALM = 18
"""The first seeds of a round have no crash, so they can do without processes."""

_EVEN, _SELDOM = (False, True), (False, False, False, True)
CHOICES = {
    "prefix_caching": (False, True, True),
    "chunking": _EVEN,
    "preemption": _EVEN,
    "async_scheduling": (False, True, True),
    "priorities": _SELDOM,
    "lora": _EVEN,
    "speculation": (False, "ngram", "draft_model", "hidden_states"),
    "grammars": _EVEN,
    "logprobs": _EVEN,
    "prompt_logprobs": _EVEN,
    "penalties": _EVEN,
    "samples": _EVEN,
    "stop_strings": _EVEN,
    "windows": _EVEN,
    "offload": _EVEN,
    "tensor_parallel": _SELDOM,
    "pipeline_parallel": _SELDOM,
    "aborts": _EVEN,
    "sleep": _EVEN,
}
"""A value that is listed twice is twice as likely."""
REFUSED = {("prefix_caching", False), ("offload", True)}


def features_of(seed):
    """The value of each of `CHOICES`, and of "crashes"."""
    return dict(_round(seed // ROUND)[seed % ROUND])


def chosen_seeds(default):
    """COMBINATION_SEEDS=7 is that seed alone, and 24:240 is a range without its end."""
    first, is_range, end = os.environ.get("COMBINATION_SEEDS", default).partition(":")
    return range(int(first), int(end) if is_range else int(first) + 1)


@functools.cache
def _round(number):
    rng = random.Random(number)
    values = [(name, value) for name, each in CHOICES.items() for value in dict.fromkeys(each)]
    pairs = [(a, b) for a, b in itertools.combinations(values, 2) if a[0] != b[0]]
    calm = _covering(rng, CALM, [pair for pair in pairs if set(pair) != REFUSED])
    crashing = _covering(rng, ROUND - CALM, [(value,) for value in values])
    return [row | {"crashes": place >= CALM} for place, row in enumerate(calm + crashing)]


def _covering(rng, count, wanted):
    """Random rows. Whatever none of them has is then written into one, until nothing is missing."""
    rows = [{name: rng.choice(each) for name, each in CHOICES.items()} for _ in range(count)]
    while True:
        for row in rows:
            if row.items() >= REFUSED:
                row.update(rng.choice([{"prefix_caching": True}, {"offload": False}]))
        missing = [
            values for values in wanted if not any(row.items() >= set(values) for row in rows)
        ]
        if not missing:
            return rows
        rng.choice(rows).update(rng.choice(missing))
