"""Callers' code, processors and saved weights on a GPU, with graphs. Without one, on the CPU."""

import itertools

import pytest
import torch

from hotloop import LLM
from tests.engine.support import generate, random_ids
from tests.extend import plugins
from tests.support.checkpoints import save_tiny

PROMPTS = [random_ids(70, seed) for seed in range(3)]
DEVICES = [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]


@pytest.fixture(params=DEVICES)
def options(request):
    sizes = {"num_gpu_blocks_override": 64, "max_num_seqs": 8, "max_num_batched_tokens": 256}
    return {"device": request.param, "skip_tokenizer_init": True} | sizes


def tokens(llm, **params):
    llm.reset_prefix_cache()  # a cached prefix changes the order of sums
    return [output.outputs[0].token_ids for output in generate(llm, PROMPTS, 12, **params)]


def test_processors_edit_the_steps_that_use_them(tiny_llama, options):
    with LLM(tiny_llama, logits_processors=[plugins.Force, plugins.NoRepeatPair], **options) as llm:
        plain = tokens(llm)
        assert tokens(llm, temperature=1, top_p=0.9, extra_args={"force": 7}) == [[7] * 12] * 3
        for ids in tokens(llm, allowed_token_ids=list(range(8)), extra_args={"no_repeat": True}):
            assert len(set(itertools.pairwise(ids))) == 11
        assert tokens(llm) == plain


@pytest.mark.parametrize("quantization", [None, "fp8"])
def test_graphs_see_changed_weights_and_a_save_holds_them(options, quantization, tmp_path):
    def reverse(model):
        model.head.weight = torch.nn.Parameter(model.head.weight.flip(0), requires_grad=False)

    model = save_tiny(tmp_path / "model", hidden_size=256, intermediate_size=512)
    with LLM(model, quantization=quantization, enable_sleep_mode=True, **options) as llm:
        before = tokens(llm)
        (norm,) = llm.apply_model(lambda model: model.norm.weight)
        assert norm.shape == (256,) and llm.get_weights_version() == 0
        llm.apply_model(reverse)
        after = tokens(llm)
        assert after != before and llm.get_weights_version() == 1
        llm.save_sharded_state(tmp_path / "saved", max_size=2**20)
    with LLM(tmp_path / "saved", load_format="sharded_state", **options) as llm:
        assert tokens(llm) == after
