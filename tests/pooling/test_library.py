"""Pooling through `LLM`, `AsyncLLM` and IO processors: tasks, bad input, the core's checks."""

import asyncio

import numpy as np
import pytest

from hotloop import (
    AsyncLLM,
    EngineArgs,
    InvalidRequestError,
    IOProcessor,
    PoolingParams,
    RequestFailedError,
)
from hotloop.core.engine import EngineCore
from hotloop.protocol.messages import NewRequest, Submit
from hotloop.protocol.params import TokenParams
from hotloop.protocol.pooling import Pool
from tests.engine.support import start
from tests.extend.plugins import install
from tests.pooling.support import PROMPTS, assert_close, encoded, run, unit

LOCAL = {"device": "cpu", "multiprocess": False, "skip_tokenizer_init": True}


class Centroid(IOProcessor):
    def merge_pooling_params(self, params=None):
        return params or PoolingParams(dimensions=3)

    def pre_process(self, prompt, request_id):
        return prompt

    def post_process(self, model_output, request_id):
        return np.mean([each.outputs.data for each in model_output], 0)


@pytest.fixture(scope="module")
def llm(bert):
    with start(bert[0]) as engine:
        yield engine


def test_a_task_that_the_model_lacks_is_a_clear_error_both_ways(llm, classifier, tiny_llama):
    with start(tiny_llama) as generator, start(classifier[0]) as labeller:
        assert generator.get_supported_tasks() == ("generate",)
        assert labeller.get_supported_tasks() == ("classify",)
        assert labeller.classify([5], use_tqdm=False)[0].outputs.num_classes == 3
        for call, task in [
            (lambda: generator.embed([5]), "embed"),
            (lambda: generator.llm_engine.add_request("a", [5], PoolingParams()), "embed"),
            (lambda: labeller.embed([5]), "embed"),
            (lambda: labeller.score([5], [6]), "score"),
            (lambda: llm.classify([5]), "classify"),
            (lambda: llm.generate([5]), "generate"),
            (lambda: llm.chat([{"role": "user", "content": "Hi"}]), "generate"),
        ]:
            with pytest.raises(InvalidRequestError, match=f"supports .*, but not '{task}'"):
                call()


@pytest.mark.parametrize(
    ("prompt", "params", "field"),
    [
        ([5] * 65, {}, "prompt"),
        ({"prompt_token_ids": []}, {}, "prompt"),
        ([5, 9999], {}, "prompt_token_ids"),
        ({"prompt_token_ids": [5, 6], "token_type_ids": [0, 2]}, {}, "token_type_ids"),
        ({"prompt_token_ids": [5, 6], "token_type_ids": [0]}, {}, "token_type_ids"),
        ([5], {"dimensions": 65}, "dimensions"),
        ([5], {"dimensions": 0}, "dimensions"),
        ([5], {"truncate_prompt_tokens": 65}, "truncate_prompt_tokens"),
        ([5], {"truncate_prompt_tokens": "all"}, "truncate_prompt_tokens"),
        ([5], {"normalize": True, "use_activation": False}, "normalize"),
        ([5], {"task": "token_embed"}, "task"),
    ],
)
def test_bad_input_names_its_field(llm, prompt, params, field):
    with pytest.raises(InvalidRequestError) as raised:
        llm.embed([prompt], pooling_params=PoolingParams(**params))
    assert raised.value.field == field


def test_a_bad_row_spoils_only_itself_and_truncation_keeps_the_start(llm, bert):
    long, typed = PROMPTS[3] + [7], {"prompt_token_ids": [5, 6], "token_type_ids": [0, 1]}
    params = [None, PoolingParams(truncate_prompt_tokens=-1), None]
    bad, *good = llm.embed([long, long, typed], pooling_params=params, on_error="return")
    assert (bad.error.field, bad.outputs.embedding) == ("prompt", [])
    expected = [run(bert[1], PROMPTS[3]), run(bert[1], [5, 6], token_type_ids=[0, 1])]
    assert_close([each.outputs.embedding for each in good], [unit(x[0]) for x in expected])
    assert llm.embed([]) == llm.score([5], []) == []


def test_a_result_that_is_not_a_number_fails_its_request(bert):
    with start(bert[0]) as llm:
        llm.apply_model(lambda model: model.embedding.weight[7].fill_(float("nan")).numel())
        bad, good = llm.embed([[7], [8]], use_tqdm=False, on_error="return")
    assert isinstance(bad.error, RequestFailedError)
    assert good.outputs.hidden_size == 64


def test_async_encode_and_io_processors(bert, tmp_path, monkeypatch):
    entry = "[hotloop.io_processors]\ncentroid = tests.pooling.test_library:Centroid\n"
    monkeypatch.syspath_prepend(install(tmp_path, entry))
    firsts = np.array([run(bert[1], ids)[0] for ids in PROMPTS])

    async def main():
        async with AsyncLLM(EngineArgs(bert[0], io_processor_plugin="centroid", **LOCAL)) as llm:

            async def encode(ids):
                return [each.outputs.data async for each in llm.encode(ids, None, "a")]

            assert_close(await asyncio.gather(*map(encode, PROMPTS)), unit(firsts)[:, None])
            return await llm.process({"data": PROMPTS})

    with start(bert[0], io_processor_plugin="centroid") as llm:
        (output,) = llm.encode({"data": PROMPTS}, pooling_task="plugin")
        assert_close(encoded(llm), unit(firsts))
    assert_close([asyncio.run(main()), output.outputs], [unit(firsts[:, :3]).mean(0)] * 2)


def test_the_core_checks_what_a_client_says_about_pooling(classifier):
    core, prompt = EngineCore(EngineArgs(classifier[0], **LOCAL), print), np.ones(3, np.int32)
    wrong = [None, Pool(per_token=True), Pool(skip=3), Pool(token_types=prompt * 2)]
    wrong.append(Pool(token_types=prompt.astype(np.float32)))
    requests = [
        NewRequest(number, prompt, TokenParams(seed=0), pooling=pool)
        for number, pool in enumerate([*wrong, Pool()])
    ]
    core.handle(b"client", Submit(requests))
    while core.has_work:
        core.step()
    ((_, outputs),) = core.take_messages()
    core.shutdown()
    assert [each.finished.reason for each in outputs.deltas] == ["error"] * len(wrong) + ["stop"]
