"""Features together give what plain decoding gives. A failure prints its seed and its case.

pytest tests/combinations/test_cases.py --slow -k long runs the seeds in COMBINATION_SEEDS.
"""

import functools
import itertools
from collections import Counter
from dataclasses import replace

import pytest

from tests.combinations import engines
from tests.combinations.cases import ITSELF, draw
from tests.combinations.checks import ROUNDING, assert_plain, errors_against_transformers
from tests.combinations.driver import Driver, Result
from tests.combinations.features import CALM, CHOICES, REFUSED, ROUND, chosen_seeds, features_of
from tests.combinations.models import ADAPTERS, LAYERS, TINY, Models
from tests.engine.support import random_ids


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("combinations"), TINY)


@pytest.fixture(scope="module")
def check(models):
    """Runs a seed's case, once, and returns what happened in it."""

    @functools.cache
    def check(seed):
        print(case := draw(seed, TINY))
        crashes = case.features["crashes"]
        start = engines.in_processes if crashes else engines.stepped
        with start(case, models, device="cpu") as engine:
            played = Driver(engine, case, models).play()
        with engines.plain_for(case, models, played.context, device="cpu") as llm:
            assert_plain(played.results, llm, models)
        if case.settings.get("speculative_config", {}).get("model") == ITSELF:
            assert played.effects["accepted drafts"] == played.effects["drafts"]
        return played.effects

    return check


@pytest.mark.parametrize("seed", range(CALM))
def test_results_are_those_of_plain_decoding(check, seed):
    assert check(seed)["tokens"]


def test_results_are_those_of_plain_decoding_after_a_crash(check):
    seed = next(seed for seed in itertools.count(CALM) if draw(seed, TINY).ranks == 1)
    assert features_of(seed)["crashes"] and check(seed)["tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", chosen_seeds(default=f"{CALM}:{2 * ROUND}"))
def test_the_long_run_gives_the_results_of_plain_decoding(check, seed, record_property):
    record_property("effects", dict(check(seed)))


def test_the_features_have_something_to_do(check):
    seeds = Counter(name for seed in range(CALM) for name in +check(seed))
    wanted = ["preemptions", "cached_tokens", "tokens from the host", "accepted drafts"]
    wanted += ["stop strings", "full contexts", "aborted", "kept through sleep"]
    assert all(seeds[name] for name in wanted), seeds


@pytest.mark.parametrize("number", range(3))
def test_each_round_of_seeds_has_every_pair_of_features_on_and_off(number):
    rows = [features_of(number * ROUND + place) for place in range(ROUND)]
    choices = CHOICES | {"crashes": (False, True)}
    for first, second in itertools.combinations(choices, 2):
        drawn = {(row[first], row[second]) for row in rows}
        for a, b in itertools.product(choices[first], choices[second]):
            assert ((a, b) in drawn) == ({(first, a), (second, b)} != REFUSED), (first, second)


@pytest.mark.parametrize("layout", LAYERS)
def test_plain_decoding_is_that_of_transformers_and_peft(models, layout):
    results, template = [], draw(0, TINY).requests[0]
    with engines.plain(models, layout, TINY.context, device="cpu", enable_lora=True) as llm:
        for seed, adapter in enumerate([None, *ADAPTERS]):
            options = {"temperature": seed % 2, "seed": seed, "logprobs": 2, "prompt_logprobs": 1}
            request = replace(template, options=options, adapter=adapter)
            prompt, lora = random_ids(40, seed), models.adapter(adapter)
            (output,) = llm.generate([prompt], request.params(), lora_request=lora, use_tqdm=False)
            results.append(Result(request, prompt))
            results[-1].add(output)
    errors, _, shortfalls = errors_against_transformers(results, layout, models)
    assert max(errors) < ROUNDING and max(shortfalls) < ROUNDING
