"""Requests whose tokens must not depend on how a model is split, and the ranks' processes."""

import random

import psutil

from hotloop import SamplingParams


def traffic(vocabulary=300, max_tokens=12):
    """Greedy and seeded requests, of several lengths."""
    prompts = [random.Random(i).choices(range(3, vocabulary), k=5 + 11 * i) for i in range(4)]
    params = [
        SamplingParams(max_tokens=max_tokens, temperature=i % 2, seed=i, ignore_eos=True)
        for i in range(4)
    ]
    return prompts, params


def tokens_of(llm, **options):
    outputs = llm.generate(*traffic(**options), use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


def ranks_under(process=None):
    """In the order in which they were started."""
    found = []
    for child in (process or psutil.Process()).children(recursive=True):
        try:
            found += [child] * ("hotloop.core.executor.rank_process" in child.cmdline())
        except psutil.NoSuchProcess:
            continue
    return sorted(found, key=lambda child: (child.create_time(), child.pid))
