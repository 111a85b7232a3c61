"""The cases of tests/combinations in bfloat16, in the engine's own process and with graphs on.

COMBINATION_SEEDS chooses the seeds. With --slow, a few also run on the CPU, to test these tests.
"""

from dataclasses import replace
from statistics import fmean

import pytest
import torch

from tests.combinations import engines
from tests.combinations.cases import draw
from tests.combinations.checks import (
    assert_grammars_hold,
    assert_plain,
    errors_against_transformers,
)
from tests.combinations.driver import Driver
from tests.combinations.features import ROUND, chosen_seeds
from tests.combinations.models import Models, Scale

WIDE = Scale(
    sizes={"hidden_size": 512, "intermediate_size": 1408, "head_dim": 128},
    stretch=4,
    crowd=3,
    block_sizes=(64,),
    chunks=(32, 128),
    drafts=(3,),
    networks=("eagle3",),
    slots=(2,),
    token_bytes=2048,
)
RUNS = [
    *(pytest.param("cuda", s, marks=pytest.mark.gpu) for s in chosen_seeds(f"0:{ROUND}")),
    *(pytest.param("cpu", s, marks=pytest.mark.slow) for s in (1, 19)),
]
ONE_RANK = {"tensor_parallel_size": 1, "pipeline_parallel_size": 1}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("combinations"), WIDE)


def play(case, models, device, **changes):
    """Ranks that lack GPUs of their own share one, which rules out graphs."""
    case = replace(case, settings=case.settings | changes)
    print(case)
    shares = device == "cuda" and case.ranks > torch.cuda.device_count()
    place = ",".join(["cuda:0"] * case.ranks) if shares else device
    # Other tests may be compiling on every core.
    with engines.in_processes(case, models, device=place, hang_timeout=120) as engine:
        assert bool(engine.config.graph_sizes) == (device == "cuda" and not shares)
        played = Driver(engine, case, models).play()
    print(dict(played.effects))
    return played


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("device", "seed"), RUNS)
def test_with_batch_invariance_results_are_bitwise_those_of_plain_decoding(models, device, seed):
    """On one rank, since the bits depend on how a model is split."""
    case, exact = draw(seed, models.scale), device == "cuda"
    common = {"batch_invariant": True, "dtype": "bfloat16"} if exact else {}
    played = play(case, models, device, **ONE_RANK, **common)
    common |= {"device": device, "block_size": case.settings["block_size"]}
    with engines.plain_for(case, models, played.context, **common) as llm:
        assert_plain(played.results, llm, models, exact)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("device", "seed"), RUNS)
def test_default_kernels_are_about_as_close_to_float32_as_transformers_own(models, device, seed):
    case = draw(seed, models.scale)
    played = play(case, models, device, dtype="bfloat16", logprobs_mode="raw_logprobs")
    assert_grammars_hold(played.results)
    ours, theirs, shortfalls = errors_against_transformers(
        played.results, case.layout, models, device
    )
    print(f"transformers: mean {fmean(theirs):.4f}, most {max(theirs):.4f}")
    print(f"ours: {len(ours)}, mean {fmean(ours or [0]):.4f}, most {max(ours, default=0):.4f}")
    print(f"shortfalls: {len(shortfalls)}, most {max(shortfalls, default=0):.4f}")
    assert max(ours, default=0) <= 2 * max(theirs)
    assert len(ours) < 200 or fmean(ours) <= 1.5 * fmean(theirs)
    assert max(shortfalls, default=0) <= 3 * max(theirs)  # two logits can each be off
