"""Streams that outlive their core on a GPU."""

import pytest

from hotloop import LLM, RequestOutputKind
from tests.client.support import core_of, drain
from tests.gpu.test_engine import ROOMY, checkpoint, traffic

pytestmark = pytest.mark.gpu


def test_batch_invariant_streams_are_bitwise_the_same_after_a_crash(tmp_path):
    folder = checkpoint(tmp_path, "llama-llama3")
    prompts, params = traffic(32, logprobs=1, frequency_penalty=0.5)
    for each in params:
        each.max_tokens, each.output_kind = 400, RequestOutputKind.CUMULATIVE
    with LLM(folder, batch_invariant=True, skip_tokenizer_init=True, **ROOMY) as llm:
        undisturbed = llm.generate(prompts, params, use_tqdm=False)
        engine = llm.llm_engine
        for index, (prompt, each) in enumerate(zip(prompts, params, strict=True)):
            engine.add_request(str(index), prompt, each)
        early = []
        while not any(len(output.outputs[0].token_ids) > 20 for output in early):
            early += engine.step()
        core_of(engine).kill()
        last = {int(output.request_id): output for output in early + drain(engine)}
        assert llm.get_stats().generated_tokens > 0  # by the second core
    for index, expected in enumerate(undisturbed):
        assert last[index].outputs == expected.outputs
