"""A broken drafter leaves the output right, so the drafts themselves are compared here."""

import pytest

from hotloop import SamplingParams
from tests.drafters.layouts import DRAFTS, LAYOUTS, METHODS, make
from tests.drafters.support import accepted_by_position, assert_drafts, run, watching
from tests.engine.support import assert_greedy, generate, random_ids, start
from tests.support.offline_compile import compile_engine
from tests.support.replay import triton_path
from tests.support.triton_device import ON_GPU

# Random drafters are right only by the noise that they share, which a hot draw is mostly made of.
TEMPERATURES = (50, 0, 10, 1, 4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_drafts_equal_the_reference_when_chunked_cached_and_preempted(layout, tmp_path):
    """The prompts also pass the 32 positions that several of the drafters were made for."""
    pair = make(layout)
    arguments = pair.save(tmp_path)
    # They part after a whole block, where a drafter that reads a token ahead must not share it.
    prompts = [random_ids(28) + random_ids(extra, seed=extra) for extra in (1, 6, 3, 2, 9)]
    cramped = {"block_size": 4, "num_gpu_blocks_override": 18, "max_num_batched_tokens": 20}
    with watching() as proposals, start(**arguments, **cramped) as llm:
        assert llm.config.model.drafter.method == pair.method
        tokens = run(llm, prompts, TEMPERATURES, 12)
        stats, accepted = llm.get_stats(), accepted_by_position(llm)
    assert stats.cached_tokens > 0 and stats.preemptions > 0
    assert len(accepted) == DRAFTS and accepted[0] > accepted[-1] > 0
    assert len(proposals) > 15
    assert_drafts(pair, proposals)
    with start(arguments["model"]) as llm:
        assert tokens == run(llm, prompts, TEMPERATURES, 12)


@pytest.mark.parametrize("method", METHODS)
def test_drafts_stay_right_as_their_number_adapts_and_the_context_ends(method, tmp_path):
    pair = make(method)
    arguments = pair.save(tmp_path, adaptive=True) | {"max_model_len": 24}
    prompts = [random_ids(length, seed=length) for length in (12, 1, 22)]
    with watching() as proposals, start(**arguments, async_scheduling=False) as llm:
        tokens = run(llm, prompts, (0, 8, 8), 100)
    assert_drafts(pair, proposals)
    with start(arguments["model"], max_model_len=24) as llm:
        assert tokens == run(llm, prompts, (0, 8, 8), 100)


def test_a_model_that_drafts_for_itself_is_always_right_whatever_edits_its_logits(tiny_llama):
    edits = [
        {"temperature": 0, "repetition_penalty": 1.5, "frequency_penalty": 0.7, "logprobs": 2},
        {"top_k": 9, "top_p": 0.8, "presence_penalty": 1.0, "logit_bias": {7: 3.0}},
        {"allowed_token_ids": [2, 5, 6], "min_tokens": 17, "min_p": 0.2, "prompt_logprobs": 1},
    ]
    params = [SamplingParams(max_tokens=17, seed=1, **each) for each in edits]
    options = {"model": tiny_llama, "num_speculative_tokens": DRAFTS, "adaptive": False}
    with start(tiny_llama, speculative_config=options) as llm:
        results = llm.generate([random_ids(9)] * 3, params, use_tqdm=False)
        assert [len(result.outputs[0].token_ids) for result in results] == [17] * 3
        assert accepted_by_position(llm) == [3 * 4] * DRAFTS
        assert llm.config.memory.draft_share == 1


def test_mimo_runs_as_the_qwen2_that_it_is_without_its_prediction_layer(tmp_path):
    pair = make("mtp")
    with start(pair.save(tmp_path)["model"]) as llm:
        assert_greedy(pair.target, generate(llm, [random_ids(40)], logprobs=3, prompt_logprobs=3))


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")
@pytest.mark.parametrize(
    "layout",
    [
        "eagle3-speculators",
        pytest.param("mlp_speculator-tied", marks=pytest.mark.slow),
        *(
            pytest.param(layout, marks=pytest.mark.slow)
            for layout in ("draft_model", "draft_model-gpt2", "eagle", "mtp", "medusa-vllm")
        ),
    ],
)
def test_replayed_triton_kernels_draft_what_the_reference_does(layout, tmp_path):
    pair = make(layout)
    arguments = pair.save(tmp_path, num_speculative_tokens=2)
    prompts, small = [random_ids(5), random_ids(2)], {"max_num_seqs": 2, "max_model_len": 64}
    with triton_path((2, 8)) as graphs, watching() as proposals, start(**arguments, **small) as llm:
        tokens = run(llm, prompts, (1, 30), 5)
        assert accepted_by_position(llm)[0] > 0
    assert any(graph.replays for key, graph in graphs.items() if "draft" in str(key))
    assert_drafts(pair, proposals)
    with start(arguments["model"]) as llm:
        assert tokens == run(llm, prompts, (1, 30), 5)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_kernels_compile_for_hopper_and_fit_shared_memory(method, tmp_path):
    arguments = make(method).save(tmp_path, method=method, num_speculative_tokens=2)
    arguments |= {"max_num_batched_tokens": 32, "max_num_seqs": 4}
    compile_engine(90, arguments)
