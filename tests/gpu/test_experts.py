"""Expert parallelism on GPUs: over NCCL with graphs, or sharing one GPU over gloo."""

import pytest
import torch

from hotloop import LLM
from tests.experts.support import assert_same, run, save_skewed

pytestmark = pytest.mark.gpu

SMALL = {"dtype": "float32", "skip_tokenizer_init": True, "num_gpu_blocks_override": 64}
SMALL |= {"max_num_seqs": 8, "max_num_batched_tokens": 128}


@pytest.mark.parametrize("shared", [True, False], ids=["gloo", "nccl"])
@pytest.mark.parametrize("tensor, sizes", [(2, [1]), (1, [2]), (1, [2, 3, 2]), (2, [2])], ids=str)
def test_tokens_are_one_ranks_across_rebalances_and_sizes(shared, tensor, sizes, tmp_path):
    ranks = tensor * max(sizes)
    if not shared and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    model = save_skewed(tmp_path)
    with LLM(model, **SMALL) as llm:
        alone = run(llm, 40)
    spread = {"enable_expert_parallel": True, "enable_eplb": True, "tensor_parallel_size": tensor}
    spread |= {"device": ",".join(["cuda:0"] * ranks) if shared else "cuda"}
    with LLM(model, data_parallel_size=sizes[0], **spread, **SMALL) as llm:
        assert bool(llm.config.graph_sizes) != shared
        assert_same(run(llm, 40), alone)
        before = llm.get_expert_load().imbalance
        for size in sizes:
            llm.scale_elastic_ep(size)
            llm.rebalance_experts()
            llm.reset_prefix_cache()
            assert_same(run(llm, 40), alone)
        assert llm.get_expert_load().imbalance < before
        assert not any(llm._session.restarts)
