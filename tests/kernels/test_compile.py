"""Every kernel that start-up compiles builds for Ampere and for Hopper, and fits the chip."""

import pytest

from tests.support.checkpoints import save_tiny
from tests.support.offline_compile import compile_engine

EVERY_ENGINE = {
    *("_scatter", "_prepare", "_add_norm", "_rope_and_cache", "_attend", "_matmul_few"),
    *("_apply_rules", "_apply_penalties", "_find_cutoffs", "_best_of_tile", "_commit"),
    "_to_logprobs",
}
NGRAM = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 4}}


@pytest.mark.parametrize(
    ("capability", "options", "also"),
    [
        (80, NGRAM, {"_matvec", "_swiglu", "_accept", "_look_up"}),
        (90, {}, {"_matvec"}),
        (
            90,
            {"quantization": "fp8", "kv_cache_dtype": "fp8", "batch_invariant": True} | NGRAM,
            {"_matmul_many", "_accept", "_look_up"},
        ),
    ],
)
def test_kernels_compile_and_fit_shared_memory(capability, options, also, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "vocab_size": 8192}
    model = save_tiny(tmp_path, "qwen3", num_hidden_layers=1, **sizes)
    args = {"model": model, "max_num_batched_tokens": 256, "max_num_seqs": 8} | options
    compile_engine(capability, args, EVERY_ENGINE | also)
