"""A model whose products are split among ranks gives what transformers gives."""

import pytest

from tests.engine.support import assert_runs_like, load_reference
from tests.support.checkpoints import save_tiny
from tests.support.ranks import thread_ranks


@pytest.mark.parametrize(
    ("family", "overrides", "tensor", "stages"),
    [
        *((name, {}, 2, 1) for name in ("llama", "llama-biased", "qwen2", "qwen3", "granite")),
        ("mistral", {}, 2, 1),  # one KV head
        ("llama-biased", {"vocab_size": 331}, 4, 1),  # two ranks to a KV head
        ("gpt2", {"vocab_size": 323}, 2, 1),
        ("gpt2", {"n_head": 3, "n_embd": 48, "n_layer": 3}, 3, 1),
        ("gpt2", {"n_layer": 3}, 1, 3),
        ("qwen2", {"vocab_size": 323}, 2, 2),  # tied across stages
        ("granite", {}, 2, 2),
    ],
    ids=str,
)
def test_ranks_equal_transformers(tmp_path, family, overrides, tensor, stages):
    model = save_tiny(tmp_path, family, **overrides)
    with thread_ranks():
        sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}
        assert_runs_like(load_reference(model), model, **sizes)
