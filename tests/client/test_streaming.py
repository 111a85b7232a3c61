"""`AsyncLLM`: what streams, when, and what happens when a reader stops."""

import asyncio
import inspect
import itertools

import pytest
import uvloop

from hotloop import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    AsyncLLMEngine,
    EngineArgs,
    InvalidRequestError,
    LLMEngine,
    RequestFailedError,
    RequestOutputKind,
    SamplingParams,
)
from tests.client.support import LONG_CONTEXT, assert_idle, collect, drain, endless, greedy, run

DELTA = {"output_kind": RequestOutputKind.DELTA}


@pytest.fixture(scope="module")
def engine(reciter):
    """Built outside any loop, and used by a new loop in each test."""
    args = AsyncEngineArgs(reciter, device="cpu", **LONG_CONTEXT)
    with AsyncLLMEngine.from_engine_args(args) as engine:
        yield engine


def stream(engine, prompt, params):
    return run(collect(engine.generate(prompt, params, "id")))


def recite(engine, prompt="Colours:", **options):
    """The completion in each delta."""
    outputs = stream(engine, prompt, SamplingParams(temperature=0, **DELTA, **options))
    return [output.outputs[0] for output in outputs]


def joined(deltas):
    return "".join(delta.text for delta in deltas)


async def until_generated(engine, count):
    target = (await engine.get_stats()).generated_tokens + count
    while (await engine.get_stats()).generated_tokens < target:
        await asyncio.sleep(0.01)


@pytest.mark.parametrize("runner", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_deltas_cumulative_and_final_outputs_agree(engine, runner):
    async def each_kind():
        options = {"n": 2, "seed": 1, "max_tokens": 30, "logprobs": 1, "prompt_logprobs": 0}
        params = [SamplingParams(output_kind=kind, **options) for kind in RequestOutputKind]
        return await asyncio.gather(*(collect(engine.generate("a b", p, "id")) for p in params))

    cumulative, deltas, (final,) = run(each_kind(), runner)
    for outputs in (cumulative, deltas):
        assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert sum(output.prompt_logprobs is not None for output in deltas) == 1
    assert len(cumulative[-1].prompt_logprobs) == len(final.prompt_logprobs) == 2
    for whole in final.outputs:
        parts = [c for output in deltas for c in output.outputs if c.index == whole.index]
        assert joined(parts) == whole.text
        assert [token for part in parts for token in part.token_ids] == whole.token_ids
        assert [next(iter(e)) for part in parts for e in part.logprobs] == whole.token_ids
        assert [part.finish_reason for part in parts if part.finished()] == ["length"]
        assert parts[-1].cumulative_logprob == pytest.approx(whole.cumulative_logprob, abs=1e-3)
        snapshots = [output.outputs[whole.index] for output in cumulative]
        assert all(whole.text.startswith(snapshot.text) for snapshot in snapshots)
        assert len(snapshots[0].token_ids) < len(snapshots[-1].token_ids) == 30


def test_no_part_of_a_stop_string_is_streamed(engine):
    cut = recite(engine, stop="green bl", logprobs=0)
    assert joined(cut) == "red "
    assert (cut[-1].finish_reason, cut[-1].stop_reason) == ("stop", "green bl")
    assert sum(len(delta.token_ids) for delta in cut) == sum(len(d.logprobs) for d in cut) == 3

    whole = recite(engine, stop="blue sky")
    assert joined(whole) == "red green blue"
    assert (whole[-1].finish_reason, whole[-1].stop_reason) == ("stop", None)
    assert joined(recite(engine, stop="blue sky", max_tokens=3)) == "red green blue"


def test_a_stop_string_stops_the_core_too(engine):
    deltas = recite(engine, stop="green", ignore_eos=True, max_tokens=None, n=2)
    assert joined(deltas) == "red "
    assert_idle(run(engine.get_stats()), engine.config)


def test_stop_strings_wait_for_min_tokens_and_can_be_included(engine):
    assert joined(recite(engine, stop="en b", include_stop_str_in_output=True)) == "red green b"
    assert joined(recite(engine, stop="e")) == "r"
    assert joined(recite(engine, stop="e", min_tokens=2)) == "red green blu"
    assert recite(engine, stop="green", max_tokens=2)[-1].finish_reason == "stop"


def test_a_stop_token_is_among_the_ids_but_not_in_the_text(engine):
    (green,) = engine.get_tokenizer().encode(" green")
    deltas = recite(engine, stop_token_ids=[green])
    assert (joined(deltas), deltas[-1].token_ids[-1], deltas[-1].stop_reason) == (
        "red",
        green,
        green,
    )
    included = recite(engine, stop_token_ids=[green], include_stop_str_in_output=True)
    assert joined(included) == "red green"


def test_an_emoji_of_three_tokens_streams_whole(engine):
    assert len(engine.get_tokenizer().encode("🦩")) == 3
    deltas = recite(engine, "Mood", logprobs=0, max_tokens=4)
    assert joined(deltas) == "🦩 today"
    chosen = [entry for delta in deltas for each in delta.logprobs for entry in each.values()]
    assert [entry.decoded_token for entry in chosen] == ["", "", "🦩", " today"]
    assert b"".join(entry.token_bytes for entry in chosen).decode() == "🦩 today"
    assert joined(recite(engine, "Mood", max_tokens=2)) == ""


def test_a_slow_reader_gets_merged_outputs(engine):
    async def read_slowly():
        outputs = engine.generate("a", endless(**DELTA), "slow")
        await anext(outputs)
        await until_generated(engine, 40)
        merged = await anext(outputs)
        await outputs.aclose()
        return merged, await engine.get_stats()

    merged, stats = run(read_slowly())
    assert len(merged.outputs[0].token_ids) >= 40
    assert_idle(stats, engine.config)


def test_cancelling_four_samples_two_hundred_times_leaves_every_table_empty(engine):
    async def cancel_often():
        for round_ in range(200):
            task = asyncio.create_task(collect(engine.generate("a b", endless(n=4), "same")))
            await asyncio.sleep(round_ % 5 * 0.003)  # before, at and after the first token
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        return await engine.get_stats()

    assert_idle(run(cancel_often(), uvloop.run), engine.config)
    session = engine._session
    (seat,) = session._dispatcher.seats
    assert not (session._running or session._calls.parts)
    assert not (seat.sent or seat.queued or seat.unwanted)
    assert not (engine._streaming._requests or engine._driver._events)
    assert joined(recite(engine)) == "red green blue"


def test_breaking_out_of_a_stream_aborts_it(engine):
    async def break_out():
        async for _ in engine.generate("a", endless(), "id"):
            break
        await asyncio.sleep(0.05)  # the loop closes the abandoned generator
        return await engine.get_stats()

    assert_idle(run(break_out()), engine.config)


def test_abort_ends_every_stream_with_that_id_and_no_other(engine):
    async def abort_some():
        streams = [engine.generate("a", endless(n=2), "doomed") for _ in range(2)]
        streams.append(engine.generate("a", greedy(100), "spared"))
        results = asyncio.gather(*map(collect, streams))
        await asyncio.sleep(0)
        await engine.abort("doomed")
        return [outputs[-1] for outputs in await results], await engine.get_stats()

    lasts, stats = run(abort_some())
    reasons = [[completion.finish_reason for completion in last.outputs] for last in lasts]
    assert reasons == [["abort"] * 2, ["abort"] * 2, ["length"]]
    assert_idle(stats, engine.config)


def test_a_bad_or_failing_request_raises_in_its_own_stream_only(engine):
    async def mixed():
        masked = SamplingParams(allowed_token_ids=[2], min_tokens=1, n=2)
        requests = [([-1], greedy()), ("a", masked), ("Colours:", greedy(3))]
        streams = [collect(engine.generate(*request, "id")) for request in requests]
        return await asyncio.gather(*streams, return_exceptions=True)

    refused, failed, outputs = run(mixed())
    assert isinstance(refused, InvalidRequestError)
    assert isinstance(failed, RequestFailedError)
    assert outputs[-1].outputs[0].text == "red green blue"


def test_hundreds_of_streams_and_control_calls_all_finish(engine):
    async def worker(index):
        await asyncio.sleep(index % 20 * 0.005)
        outputs = await collect(engine.generate("Colours:", greedy(3), str(index)))
        await engine.check_health()
        return outputs[-1].request_id, outputs[-1].outputs[0].text

    async def crowd():
        return await asyncio.gather(*map(worker, range(300))), await engine.reset_prefix_cache()

    results, was_reset = run(crowd(), uvloop.run)
    assert results == [(str(index), "red green blue") for index in range(300)]
    assert was_reset is True


def test_stream_interval_spaces_outputs_out(tiny_chat):
    async def in_loop():
        args = EngineArgs(tiny_chat, device="cpu", multiprocess=False, stream_interval=10)
        async with AsyncLLM.from_engine_args(args) as engine:
            return await collect(engine.generate("a", greedy(95), "id"))

    lengths = [len(output.outputs[0].token_ids) for output in run(in_loop())]
    assert len(lengths) > 2
    assert lengths[-1] == 95
    assert all(after - before >= 10 for before, after in itertools.pairwise(lengths[:-1]))


def test_every_entry_point_gives_one_bos_and_the_same_ids(tiny_chat):
    messages = [{"role": "user", "content": "hello"}]
    args = EngineArgs(tiny_chat, device="cpu", multiprocess=False)
    with LLM.from_engine_args(args) as llm:
        tokenizer = llm.get_tokenizer()
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        outputs = llm.chat(messages, greedy(1)) + llm.generate([text, "hello"], greedy(1))
        assert outputs.pop().prompt_token_ids == tokenizer.encode("hello")
    with LLMEngine(args) as engine:
        for prompt in (text, engine.render_chat(messages)):
            engine.add_request("id", prompt, greedy(1))
        outputs += drain(engine)
    with AsyncLLM(args) as engine:
        for prompt in (text, engine.render_chat(messages)):
            outputs += stream(engine, prompt, greedy(1))

    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert expected.count(tokenizer.bos_token_id) == 1
    assert tokenizer.encode(text).count(tokenizer.bos_token_id) == 2
    assert [output.prompt_token_ids for output in outputs] == [expected] * 6


def test_an_abort_names_an_id_that_is_not_text(tiny_chat):
    args = EngineArgs(tiny_chat, device="cpu", multiprocess=False)
    with LLMEngine(args) as engine, AsyncLLM(args) as streaming:
        engine.add_request("1", "hello", greedy(2))
        for ids in (1, ["1", 1]):
            with pytest.raises(InvalidRequestError, match="must be text, got 1"):
                engine.abort_request(ids)
            with pytest.raises(InvalidRequestError, match="must be text, got 1"):
                run(streaming.abort(ids))
        assert drain(engine)[-1].outputs[0].finish_reason == "length"


@pytest.mark.parametrize("name", ["sleep", "add_lora", "get_stats", "reset_prefix_cache"])
def test_inspect_tells_which_control_calls_are_awaited(name):
    assert inspect.iscoroutinefunction(getattr(AsyncLLM, name))
    assert not inspect.iscoroutinefunction(getattr(LLM, name))
