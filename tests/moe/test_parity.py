"""In float32, models with experts give transformers' tokens and logprobs."""

import pytest
from transformers import AutoTokenizer

from hotloop.kernels import runtime
from tests.engine.support import assert_greedy, generate, load_reference, random_ids, start
from tests.engine.test_parity import ENDINGS, OPENING, check_under_pressure
from tests.support.checkpoints import GRANITE_MOE, MOE_FAMILIES, save_tiny
from tests.support.replay import triton_path
from tests.support.triton_device import ON_GPU


@pytest.mark.parametrize("family", MOE_FAMILIES)
def test_every_family_equals_transformers_when_chunked_cached_and_preempted(family, tmp_path):
    model = save_tiny(tmp_path, family)
    prompts = [random_ids(150) + random_ids(extra, seed=extra) for extra in (1, 6, 3, 0, 9)]
    check_under_pressure(model, load_reference(model), prompts, async_scheduling=True)


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")
def test_replayed_graphs_equal_transformers_and_send_padding_to_no_expert(tmp_path, monkeypatch):
    model = save_tiny(tmp_path, "qwen3-moe", num_hidden_layers=1, num_experts=6)
    launch, sorted_ids, kernels = runtime.launch, [], set()

    def watched(kernel, grid, first, *args, **options):
        launch(kernel, grid, first, *args, **options)
        kernels.add(kernel.__name__)
        if kernel.__name__ == "_sort_pairs":
            sorted_ids.append(first.clone())

    monkeypatch.setattr(runtime, "launch", watched)
    with triton_path((1, 8)) as graphs, start(model, max_num_batched_tokens=32) as llm:
        outputs = generate(llm, [random_ids(n, seed=n) for n in (3, 9, 5)], 2, logprobs=3)
        assert (sorted_ids[-1] >= 0).all(1).tolist() == [True] * 3 + [False] * 5
        outputs += generate(llm, [random_ids(1)], 2, logprobs=3)
    assert_greedy(load_reference(model), outputs)
    assert sum(graph.replays > 0 for graph in graphs.values()) >= 2
    assert kernels >= {"_route", "_gate_up_matvec", "_down_matvec", "_grouped"}


@pytest.mark.slow
def test_real_granite_equals_transformers():
    """It takes 2.5 GB of download and 13 GB of memory."""
    tokenizer = AutoTokenizer.from_pretrained(GRANITE_MOE)
    prompts = tokenizer([OPENING + ending for ending in ENDINGS]).input_ids
    check_under_pressure(GRANITE_MOE, load_reference(GRANITE_MOE), prompts, async_scheduling=True)
