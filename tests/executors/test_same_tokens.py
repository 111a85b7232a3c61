"""In float32, ranks in processes of their own give the tokens that one rank gives."""

import json
from pathlib import Path

import pytest

from tests.client.support import has_exited, wait_until
from tests.engine.support import start
from tests.executors.support import ranks_under, tokens_of
from tests.support.checkpoints import GPT2, SMOLLM


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "tensor", "stages"), [(GPT2, 2, 1), (SMOLLM, 3, 1), (SMOLLM, 1, 2), (GPT2, 2, 2)]
)
def test_real_models(model, tensor, stages):
    with start(model) as llm:
        expected = tokens_of(llm, max_tokens=8)
    sizes = {"tensor_parallel_size": tensor, "pipeline_parallel_size": stages}
    with start(model, multiprocess=True, **sizes) as llm:
        assert tokens_of(llm, max_tokens=8) == expected


def test_tensor_and_pipeline_together_with_a_trace_from_each_rank(tiny_llama, tmp_path):
    with start(tiny_llama) as llm:
        expected = tokens_of(llm)
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    traces = {"torch_profiler_dir": str(tmp_path)}
    with start(tiny_llama, multiprocess=True, profiler_config=traces, **sizes) as llm:
        ranks = ranks_under()
        llm.start_profile()
        assert tokens_of(llm) == expected
        paths = llm.stop_profile()
        assert [each["pid"] for each in llm.collective_rpc("get_worker_info")] == [
            rank.pid for rank in ranks
        ]
        assert not any("libtorch" in each.path for each in ranks[0].parent().memory_maps())
    assert len(set(paths)) == 4 and all(json.loads(Path(path).read_text()) for path in paths)
    wait_until(lambda: all(map(has_exited, ranks)), 10)
