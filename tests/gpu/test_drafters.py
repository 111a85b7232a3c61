"""Every drafting network on a GPU, with graphs on."""

import pytest

from hotloop import SamplingParams
from tests.drafters.layouts import LAYOUTS, METHODS, make
from tests.drafters.support import accepted_by_position, assert_drafts, run, watching
from tests.engine.support import random_ids, start

pytestmark = pytest.mark.gpu

CRAMPED = {
    "device": "auto",
    "block_size": 16,
    "num_gpu_blocks_override": 40,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 16,
}


def traffic(count):
    return [random_ids(70 * (i % 2)) + random_ids(1 + 37 * i % 150, seed=i) for i in range(count)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-3), ("float16", 0.1)])
def test_drafts_equal_the_reference(layout, dtype, tolerance, tmp_path):
    pair = make(layout)
    with watching() as proposals, start(**pair.save(tmp_path), **CRAMPED, dtype=dtype) as llm:
        run(llm, traffic(8), (0, 1, 4, 30) * 2, 16)
        assert accepted_by_position(llm)[-1] > 0
    assert_drafts(pair, proposals, tolerance)


@pytest.mark.parametrize("method", METHODS)
def test_with_batch_invariance_tokens_and_logprobs_are_bitwise_those_without_drafts(
    method, tmp_path
):
    arguments, prompts = make(method).save(tmp_path), traffic(24)
    params = [
        SamplingParams(max_tokens=60, temperature=i % 4 * 5, seed=i, ignore_eos=True, logprobs=top)
        for i, top in enumerate([None] * 22 + [1] * 2)
    ]

    def generate(llm):
        outputs = [result.outputs[0] for result in llm.generate(prompts, params, use_tqdm=False)]
        return [(output.token_ids, output.cumulative_logprob) for output in outputs]

    with start(arguments["model"], **CRAMPED, batch_invariant=True) as llm:
        expected = generate(llm)
    with start(**arguments, **CRAMPED, batch_invariant=True) as llm:
        assert generate(llm) == expected
        assert accepted_by_position(llm)[-1] > 0 and llm.get_stats().preemptions > 0
