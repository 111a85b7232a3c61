"""Verifying drafts on a GPU, from graphs, with the n-gram drafter."""

import pytest

from hotloop import LLM
from tests.gpu.support import compiling_nothing
from tests.gpu.test_engine import CRAMPED, checkpoint, traffic
from tests.support.structured import held_to, save_tokenizer

pytestmark = pytest.mark.gpu

# Among three tokens, a guess is often right.
FEW = {"allowed_token_ids": [7, 8, 9]}


def accepted(llm):
    return next(m.value for m in llm.get_metrics("") if m.name == "spec_decode_num_accepted_tokens")


@pytest.mark.parametrize("drafts", [1, 4, 16])
def test_with_batch_invariance_drafts_change_no_bit(drafts, tmp_path):
    folder = save_tokenizer(checkpoint(tmp_path, "llama-llama3"))
    prompts, params = traffic(30, logprobs=2, frequency_penalty=0.1, top_p=0.9, **FEW)
    params[::7] = [held_to({"regex": "(abc[01]){20}"}, seed=i) for i in range(5)]

    def run(llm):
        results = llm.generate(prompts, params, use_tqdm=False)
        results += llm.generate(*traffic(30, seed=1, **FEW), use_tqdm=False)  # drawn from graphs
        return [(r.outputs[0].token_ids, r.outputs[0].logprobs) for r in results]

    with LLM(folder, batch_invariant=True, **CRAMPED) as llm:
        plain = run(llm)
    speculation = {"method": "ngram", "num_speculative_tokens": drafts, "adaptive": drafts == 4}
    with LLM(folder, batch_invariant=True, speculative_config=speculation, **CRAMPED) as llm:
        assert run(llm) == plain
        assert accepted(llm) > 300 and llm.get_stats().preemptions


def test_in_float32_drafts_change_no_token_and_compile_nothing(tmp_path):
    folder = checkpoint(tmp_path, "qwen3")
    options = {"dtype": "float32", "skip_tokenizer_init": True, "multiprocess": False} | CRAMPED

    def run(llm):
        return [r.outputs[0].token_ids for r in llm.generate(*traffic(12, **FEW), use_tqdm=False)]

    with LLM(folder, **options) as llm:
        plain = run(llm)
    speculation = {"method": "ngram", "num_speculative_tokens": 4}
    with LLM(folder, speculative_config=speculation, **options) as llm, compiling_nothing(llm):
        assert run(llm) == plain
        assert accepted(llm) > 100
