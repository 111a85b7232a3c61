"""Several ranks against one: sharing a GPU over gloo, and on GPUs of their own over NCCL."""

import signal

import psutil
import pytest
import torch

from hotloop import LLM, SamplingParams
from tests.client.support import core_of
from tests.executors.support import ranks_under, tokens_of
from tests.executors.test_launcher import torchrun
from tests.gpu.test_engine import CRAMPED, ROOMY, checkpoint, reported, traffic
from tests.support.checkpoints import save_tiny
from tests.support.structured import save_tokenizer

IDS_ONLY = {"skip_tokenizer_init": True}
GPU_WIRINGS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("gloo", "nccl")]
WIRINGS = [*GPU_WIRINGS, pytest.param("cpu", marks=pytest.mark.slow)]
SPLITS = [(2, 1), (1, 2), (2, 2)]


def split(wiring, tensor, stages):
    if wiring == "nccl" and torch.cuda.device_count() < tensor * stages:
        pytest.skip(f"needs {tensor * stages} GPUs")
    device = {"gloo": ",".join(["cuda:0"] * tensor * stages), "nccl": "cuda", "cpu": "cpu"}[wiring]
    return {"device": device, "tensor_parallel_size": tensor, "pipeline_parallel_size": stages}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("model"), "qwen3")


@pytest.mark.parametrize("wiring", GPU_WIRINGS)
@pytest.mark.parametrize("sizes", SPLITS, ids=str)
def test_float32_tokens_are_those_of_one_rank(folder, wiring, sizes, capfd):
    common, ranks = {"dtype": "float32", **IDS_ONLY, **CRAMPED}, split(wiring, *sizes)
    with LLM(folder, **common) as llm:
        expected = tokens_of(llm)
    with LLM(folder, **common, **ranks) as llm:
        assert tokens_of(llm) == expected
        assert bool(llm.config.graph_sizes) == (wiring == "nccl")
    assert ("CUDA graphs are off" in capfd.readouterr().err) == (wiring == "gloo")


@pytest.mark.parametrize("wiring", WIRINGS)
@pytest.mark.parametrize("sizes", SPLITS, ids=str)
def test_logprobs_under_load_are_those_that_one_rank_gives_the_same_tokens(folder, wiring, sizes):
    with LLM(folder, **IDS_ONLY, **CRAMPED, **split(wiring, *sizes)) as llm:
        results = llm.generate(*traffic(3 if wiring == "cpu" else 30, logprobs=0), use_tqdm=False)
    whole = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    with LLM(folder, device="cpu" if wiring == "cpu" else "cuda", **IDS_ONLY, **ROOMY) as llm:
        scored = llm.generate(
            whole, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False
        )
    expected = [
        one.prompt_logprobs[at][ids[at]].logprob
        for one, ids, result in zip(scored, whole, results, strict=True)
        for at in range(len(result.prompt_token_ids), len(ids))
    ]
    errors = (reported(results) - torch.tensor(expected)).abs()
    assert errors.mean() < 0.05 and errors.max() < 0.5


@pytest.mark.parametrize("wiring", GPU_WIRINGS)
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=str)
def test_a_lost_rank_frees_the_gpus_for_the_next_group(folder, wiring, how):
    options = {"hang_timeout": 10, "dtype": "float32", **IDS_ONLY, **CRAMPED}
    with LLM(folder, **options, **split(wiring, 2, 1)) as llm:
        expected, ranks = tokens_of(llm), ranks_under(core_of(llm))
        ranks[1].send_signal(how)
        assert tokens_of(llm) == expected
        assert not any(r.is_running() and r.status() != psutil.STATUS_ZOMBIE for r in ranks)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("wiring", GPU_WIRINGS)
def test_ranks_under_torchrun_agree_with_one(wiring, tmp_path):
    device = split(wiring, 2, 1)["device"]
    model = save_tokenizer(save_tiny(tmp_path / "model", head_dim=64))
    first, second = torchrun(2, model, tmp_path, device, timeout=800)
    for engine in ("tensor", "pipeline", "updated"):
        assert first[engine] == second[engine] == first["alone"]
    assert first["steps"] == second["steps"] and first["group works"]
