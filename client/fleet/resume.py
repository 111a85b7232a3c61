"""What becomes of the samples that a core held when it died: most resume, and a killer fails."""

import os
from collections.abc import Iterable

import numpy as np
from msgspec.structs import replace

from hotloop.client.sample import Crashes, Sample
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.messages import NewRequest

_SUSPECT_AFTER = 2
"""Crashes with no token between them. One alone says nothing: every running sample saw it."""
_GUILTY_AFTER = 2
"""Crashes while on trial. One could be a coincidence."""


def resubmission(sample: Sample) -> NewRequest:
    """The request that generates the rest of a sample.

    A draw depends only on the seed, the position and the logits, and the core works out penalties,
    limits and grammar state from the tokens. Text and stop strings never left the client.
    """
    first = sample.submitted
    if not sample.token_ids:
        return first
    return replace(
        first,
        prompt=np.concatenate([first.prompt, np.array(sample.token_ids, np.int32)]),
        params=replace(first.params, prompt_logprobs=None),  # they came with the first token
        resumed=len(sample.token_ids),
    )


def record_crash(samples: Iterable[Sample], blamed: int | None, config: EngineConfig) -> None:
    """`samples` are in the order in which the core got them."""
    if config.scheduling_policy == "priority":
        samples = sorted(samples, key=lambda s: (s.submitted.priority, s.submitted.arrival_time))
    for position, sample in enumerate(samples):
        if (crashes := sample.crashes) is None or crashes.length != len(sample.token_ids):
            crashes = sample.crashes = Crashes(len(sample.token_ids), int.from_bytes(os.urandom(7)))
        # Those further back were still waiting, and a trial for each would take long.
        crashes.seen += position < config.max_num_seqs
        crashes.blamed += crashes.ticket == blamed


def is_suspect(sample: Sample) -> bool:
    return sample.crashes is not None and sample.crashes.seen >= _SUSPECT_AFTER


def is_guilty(sample: Sample) -> bool:
    return times_blamed(sample) >= _GUILTY_AFTER


def times_blamed(sample: Sample) -> int:
    return 0 if sample.crashes is None else sample.crashes.blamed
