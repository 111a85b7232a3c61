"""Sleep and new weights beside other features: drafters, adapters, asyncio and the benchmark."""

import asyncio

import pytest

from bench import live as bench
from bench.shape import Shape
from hotloop import AsyncLLM, EngineArgs, SamplingParams
from tests.engine.support import generate, start
from tests.live.support import PROMPT, SMALL, assert_serves, greedy
from tests.lora.support import Shelf


def test_a_drafter_keeps_its_weights_through_level_2(tiny_llama, old, new):
    def accepted():
        before = counted()
        assert generate(llm, [PROMPT], 24)[0].outputs[0].token_ids == greedy(old, PROMPT, 24)
        return counted() - before

    def counted():
        return next(m.value for m in llm.get_metrics() if m.name.endswith("num_accepted_tokens"))

    drafter = {"method": "draft_model", "model": tiny_llama, "num_speculative_tokens": 3}
    options = {"speculative_config": drafter | {"adaptive": False}, "enable_sleep_mode": True}
    with start(tiny_llama, **options | SMALL) as llm:
        first = accepted()
        llm.sleep(level=2)
        llm.wake_up()
        assert_serves(llm, new, version=llm.update_weights(new.state_dict()))
        llm.update_weights(old.state_dict())
        assert accepted() == first > 0


def test_an_adapter_keeps_its_slot_through_level_2(tiny_llama, old, tmp_path):
    adapter = (shelf := Shelf(tiny_llama, tmp_path)).save()
    with start(tiny_llama, enable_lora=True, enable_sleep_mode=True, **SMALL) as llm:
        shelf.check(llm, [adapter, None])
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(old.state_dict())
        shelf.check(llm, [adapter, None])


def test_updates_from_several_tasks_at_once_all_arrive(tiny_llama, new):
    async def main():
        options = {"device": "cpu", "multiprocess": False, "skip_tokenizer_init": True}
        engine = AsyncLLM.from_engine_args(EngineArgs(tiny_llama, **options | SMALL))
        try:
            pairs = list(new.named_parameters())
            await asyncio.gather(*(engine.update_weights([pair]) for pair in pairs))
            params = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
            outputs = [output async for output in engine.generate(PROMPT, params, "a")]
            assert outputs[-1].outputs[0].token_ids == greedy(new, PROMPT, 6)
            assert outputs[-1].weights_version == len(pairs)
        finally:
            engine.shutdown()

    asyncio.run(main())


@pytest.mark.slow
def test_the_benchmark_runs_on_a_cpu(tiny_llama):
    figures = bench.measure(Shape.load(tiny_llama), "cpu", repeats=1)
    assert figures.same_output and figures.same_graphs
    assert "Level 2: wake" in bench.markdown(figures)
