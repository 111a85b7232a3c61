"""The engine's GPU path, padding and graphs too, run in the interpreter beside its CPU path."""

import random
import shutil

import pytest

from hotloop import LLM, SamplingParams
from hotloop.kernels import runtime
from tests.support.replay import triton_path
from tests.support.structured import held_to, save_tokenizer
from tests.support.triton_device import ON_GPU


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")
def test_the_triton_path_generates_what_the_torch_path_does(tiny_llama, tmp_path, monkeypatch):
    model = save_tokenizer(shutil.copytree(tiny_llama, tmp_path / "model"))
    rng = random.Random(0)
    prompts = [{"prompt_token_ids": rng.choices(range(300), k=n)} for n in (3, 90, 20, 5)]
    params = [
        SamplingParams(max_tokens=7, seed=1, top_k=20, top_p=0.9, logprobs=1),
        SamplingParams(max_tokens=3, temperature=0, prompt_logprobs=0),
        SamplingParams(max_tokens=4, seed=2, repetition_penalty=1.5, min_tokens=4),
        held_to({"regex": "[a-f][0-9]x"}, top_k=3),
    ]

    def generate():
        options = {"max_num_batched_tokens": 80, "max_num_seqs": 3, "multiprocess": False}
        with LLM(model, **options) as llm:
            results = llm.generate(prompts, params, use_tqdm=False)
        return [r.outputs[0].token_ids for r in results], results[0].outputs[0].cumulative_logprob

    with triton_path() as graphs:
        tokens, logprob = generate()
    assert sum(graph.replays > 0 for graph in graphs.values()) >= 3
    monkeypatch.setattr(runtime, "target_of", lambda device: None)
    assert (tokens, pytest.approx(logprob, abs=1e-4)) == generate()
