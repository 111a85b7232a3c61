"""Gemma and Phi-3 with the engine's other features, and on the GPU's path."""

import pytest

from tests.engine.support import assert_greedy, generate, random_ids, start
from tests.lora.support import PRODUCTS, Shelf
from tests.parallel.support import split
from tests.support.offline_compile import compile_engine
from tests.support.replay import triton_path
from tests.support.triton_device import ON_GPU
from tests.windows.support import FULL, SLIDING, reference_of, save

PROMPTS = [random_ids(60), random_ids(9, seed=1)]
TARGETS = {"gemma3": PRODUCTS, "phi4-mini": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"]}


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return save(tmp_path_factory.mktemp("gemma"), "gemma3")


@pytest.mark.parametrize("family", TARGETS)
def test_adapters_equal_peft_on_parallel_ranks(family, tmp_path):
    shelf = Shelf(save(tmp_path / "model", family), tmp_path)
    adapter = shelf.save(target_modules=TARGETS[family])
    with split(shelf.model, enable_lora=True, max_num_batched_tokens=32, block_size=4) as llm:
        shelf.check(llm, [adapter, None], PROMPTS)


def test_a_drafter_keeps_its_own_windows(gemma):
    """The model drafts for itself, so every draft is right only if it attends as the target."""
    drafts = {"model": gemma, "num_speculative_tokens": 3, "adaptive": False}
    with start(gemma, speculative_config=drafts, block_size=4, max_num_batched_tokens=32) as llm:
        assert_greedy(reference_of(gemma), generate(llm, PROMPTS, 20, logprobs=3))
        counts = {each.name.split(":")[-1]: each for each in llm.get_metrics()}
    drafted = counts["spec_decode_num_draft_tokens"].value
    assert counts["spec_decode_num_accepted_tokens"].value == drafted > 20


def test_offloaded_prefixes_come_back(gemma):
    with start(gemma, num_gpu_blocks_override=20, kv_offloading_size=0.01) as llm:
        for prompt, cached in ((PROMPTS[0], 0), (random_ids(75, seed=9), 0), (PROMPTS[0], 48)):
            outputs = generate(llm, [prompt], 4, logprobs=3)
            assert outputs[0].num_cached_tokens == cached
    assert_greedy(reference_of(gemma), outputs)


def test_gemmas_weights_survive_sleep_and_an_update(gemma):
    reference = reference_of(gemma)
    with start(gemma, enable_sleep_mode=True) as llm:
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(reference.state_dict())
        assert_greedy(reference, generate(llm, PROMPTS, 3, logprobs=3))


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")
@pytest.mark.parametrize(
    "family",
    ["gemma3", *(pytest.param(x, marks=pytest.mark.slow) for x in ("gemma2", "phi4-mini"))],
)
@pytest.mark.slow
def test_the_triton_path_equals_transformers_with_replayed_graphs(family, tmp_path):
    layers = {"num_hidden_layers": 3, "layer_types": [SLIDING, FULL, SLIDING], "sliding_window": 6}
    model = save(tmp_path, family, **layers if "gemma" in family else {})
    options = {"block_size": 4, "max_num_batched_tokens": 12, "max_num_seqs": 2}
    with triton_path((1, 12)) as graphs, start(model, **options) as llm:
        outputs = generate(llm, [random_ids(20)], 3, logprobs=3)
    assert sum(graph.replays > 0 for graph in graphs.values()) >= 2
    assert_greedy(reference_of(model), outputs)


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")
@pytest.mark.parametrize("family", TARGETS)
def test_adapters_equal_peft_on_the_triton_path(family, tmp_path):
    shelf = Shelf(save(tmp_path / "model", family), tmp_path)
    adapter = shelf.save(target_modules=TARGETS[family])
    with triton_path((1, 8)), start(shelf.model, enable_lora=True, max_num_seqs=2) as llm:
        shelf.check(llm, [adapter], [random_ids(5)], max_tokens=2)


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize(("family", "head"), [("gemma2", 256), ("gemma3", 128), ("phi3", 96)])
def test_kernels_compile_and_fit_shared_memory(family, head, capability, tmp_path):
    sizes = {"hidden_size": 4 * head, "intermediate_size": 1024, "head_dim": head}
    if family == "phi3":
        sizes["rope_parameters"] = {"rope_type": "default", "partial_rotary_factor": 0.75}
    args = {"model": save(tmp_path, family, **sizes), "max_num_batched_tokens": 256}
    compile_engine(capability, args, {"_attend", "_add_norm", "_rope_and_cache"})
