"""Models in transformers' own code on a GPU, with graphs where it allows, against transformers."""

import pytest
import torch

from hotloop import LLM
from tests.fallback.support import reference_of, save
from tests.gpu.support import compiling_nothing
from tests.gpu.test_engine import CRAMPED, VOCAB, of_chosen, reported, traffic

pytestmark = pytest.mark.gpu

_WIDE = {"hidden_size": 512, "max_position_embeddings": 2048, "vocab_size": VOCAB}
_WINDOWED = {"sliding_window": 200}
FAMILIES = {
    "olmo2": {},
    "starcoder2": _WINDOWED,
    "gpt_neox": {},
    "cohere": {},
    "opt": {"word_embed_proj_dim": 256},
    "stablelm": {},
    "vaultgemma": _WINDOWED | {"head_dim": 128},
    "olmoe": {},
    "jetmoe": {"kv_channels": 64},  # it reads tensors on the host
}
_ENGINE = CRAMPED | {"num_gpu_blocks_override": 96, "skip_tokenizer_init": True}


def errors(model, results, dtype=None):
    """From transformers in float32: ours, or its own in `dtype`."""
    values = of_chosen(reference_of(model, dtype).cuda(), results) if dtype else reported(results)
    return (values - of_chosen(reference_of(model).cuda(), results)).abs()


@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16_is_as_close_to_float32_as_transformers_own(family, tmp_path):
    model = save(tmp_path / "model", family, **_WIDE | FAMILIES[family])
    with LLM(model, **_ENGINE) as llm, compiling_nothing(llm):
        assert bool(llm.config.graph_sizes) == (family != "jetmoe")
        results = llm.generate(*traffic(24, logprobs=0), use_tqdm=False)
        results += llm.generate(*traffic(1, seed=1, logprobs=0), use_tqdm=False)
    assert errors(model, results).median() <= 1.3 * errors(model, results, torch.bfloat16).median()


@pytest.mark.parametrize("family", ["olmo2", "vaultgemma", "olmoe"])
def test_float32_equals_transformers(family, tmp_path):
    model = save(tmp_path, family, **_WIDE | FAMILIES[family])
    with LLM(model, dtype="float32", **_ENGINE) as llm:
        results = llm.generate(*traffic(12, logprobs=0), use_tqdm=False)
    assert errors(model, results).quantile(0.99) < 1e-3


def test_layers_that_read_the_kv_of_others_equal_transformers(tmp_path):
    sizes = _WIDE | _WINDOWED | {"head_dim": 64, "vocab_size_per_layer_input": VOCAB}
    model = save(tmp_path, "gemma3n_text", **sizes)
    with LLM(model, dtype="float32", **_ENGINE) as llm:
        assert llm.config.model.kv_sources == (0, 1, 0, 1)
        results = llm.generate(*traffic(12, logprobs=0), use_tqdm=False)
    assert errors(model, results).quantile(0.99) < 1e-3
