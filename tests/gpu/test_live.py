"""Sleep and weight updates on a GPU: real virtual memory, CUDA IPC and NCCL, with graphs on."""

import os
import subprocess
import sys

import pytest
import torch

from hotloop import LLM, InsufficientMemoryError
from hotloop.client.control import tensors
from hotloop.protocol import live
from hotloop.worker.live.sender import WeightSender
from tests.engine.support import generate, load_reference, random_ids
from tests.live.support import trained
from tests.support.checkpoints import save_tiny

pytestmark = pytest.mark.gpu

SIZES = {"hidden_size": 512, "intermediate_size": 1408, "tie_word_embeddings": True}
OPTIONS = {"skip_tokenizer_init": True, "dtype": "bfloat16", "kv_cache_memory_bytes": 2**30}


def logprobs(llm):
    llm.reset_prefix_cache()
    return generate(llm, [random_ids(90)], 8, logprobs=3)[0].outputs[0].logprobs


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A checkpoint, a trainer's later model on the GPU, and a fresh engine's output for that."""
    first, second = (str(tmp_path_factory.mktemp(name)) for name in ("first", "second"))
    policy = trained(load_reference(save_tiny(first, **SIZES)))
    policy.save_pretrained(second)
    with LLM(second, **OPTIONS) as fresh:
        return first, policy.cuda(), logprobs(fresh)


@pytest.mark.whole_gpu
@pytest.mark.parametrize("multiprocess", [True, False])
def test_sleep_and_an_update_on_the_same_gpu(models, multiprocess, monkeypatch):
    def watched(*arguments):
        for batch in batches(*arguments):
            kinds.update(map(type, batch))
            yield batch

    (folder, policy, expected), batches, kinds = models, tensors.batches, set()
    monkeypatch.setattr(tensors, "batches", watched)
    with LLM(folder, enable_sleep_mode=True, multiprocess=multiprocess, **OPTIONS) as llm:
        before, free = logprobs(llm), torch.cuda.mem_get_info()[0]
        llm.sleep()
        assert torch.cuda.mem_get_info()[0] - free >= 0.99 * 2**30
        llm.wake_up()
        assert logprobs(llm) == before
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(policy.state_dict())
        assert logprobs(llm) == expected != before
    assert kinds == {live.Handle if multiprocess else live.Reference}


@pytest.mark.whole_gpu
def test_a_wake_without_room_fails_and_can_be_tried_again(models):
    with LLM(models[0], enable_sleep_mode=True, **OPTIONS) as llm:
        before = logprobs(llm)
        llm.sleep()
        hog = torch.empty(torch.cuda.mem_get_info()[0] - 2**29, dtype=torch.uint8, device="cuda")
        with pytest.raises(InsufficientMemoryError, match="waking kv_cache"):
            llm.wake_up()
        del hog
        torch.cuda.empty_cache()
        llm.wake_up()
        assert logprobs(llm) == before


def test_the_example_runs_with_expandable_segments(pytestconfig, tmp_path):
    from tests.support.structured import save_tokenizer

    model = save_tokenizer(save_tiny(tmp_path, **SIZES))
    script = pytestconfig.rootpath / "examples" / "policy_gradient.py"
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    command = [sys.executable, script, "--model", model, "--steps", "2"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert "version  1" in result.stdout, result.stderr


@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_a_broadcast_over_gloo_or_nccl(models, device):
    if device != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs a GPU for each rank")
    folder, policy, expected = models
    with LLM(folder, **OPTIONS) as llm, WeightSender(llm, "127.0.0.1", device=device) as sender:
        sender.send(policy.named_parameters())
        assert logprobs(llm) == expected
