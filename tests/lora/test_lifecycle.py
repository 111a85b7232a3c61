"""Adding, pinning, replacing and removing adapters, through every client."""

import asyncio
import os
import shutil
import signal

import psutil
import pytest
from msgspec.structs import replace

from hotloop import AsyncLLM, EngineArgs, InvalidRequestError, LoRARequest, SamplingParams
from tests.engine.support import assert_greedy, load_reference, random_ids, start
from tests.live.support import trained
from tests.lora.support import EVERYTHING

GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True, logprobs=3)


@pytest.fixture(scope="module")
def saved(shelf):
    return [shelf.save(), shelf.save(target_modules=EVERYTHING), shelf.save(r=2)]


@pytest.fixture
def llm(shelf):
    with start(shelf.model, enable_lora=True, max_loras=2) as llm:
        yield llm


def copied(adapter, folder, lora_id=500):
    return LoRARequest("copy", lora_id, shutil.copytree(adapter.path, folder, dirs_exist_ok=True))


def finish(engine):
    outputs = {}
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step()}
    return outputs


def test_more_adapters_than_slots_queue_and_only_a_deleted_one_fails(shelf, saved, tmp_path):
    gone = copied(saved[0], tmp_path / "gone")
    with start(shelf.model, enable_lora=True) as llm:
        shelf.check(llm, [gone], like=saved[:1])
        llm.add_lora(saved[0])  # which evicts it
        shutil.rmtree(gone.path)
        wanted = [*saved, gone, None, *saved, gone]
        outputs = shelf.generate(llm, wanted, on_error="return")
        stats = llm.get_stats()
    for adapter, output in zip(wanted, outputs, strict=True):
        assert output.lora_request == adapter
        if adapter == gone:
            assert "is not a folder" in str(output.error)
        else:
            assert_greedy(shelf.references[adapter], [output])
    assert (stats.num_waiting, stats.num_free_blocks) == (0, stats.num_blocks)


def test_add_list_pin_and_remove(shelf, llm, saved):
    one, two, three = (adapter.lora_int_id for adapter in saved)
    assert llm.add_lora(saved[0]) and not llm.add_lora(saved[0])
    assert llm.pin_lora(one) and llm.add_lora(saved[1]) and llm.add_lora(saved[2])
    assert llm.list_loras() == {one, three} and set(llm.describe_loras()) == {one, two, three}
    assert llm.pin_lora(two)
    with pytest.raises(ValueError, match="every slot is pinned"):
        llm.pin_lora(three)
    with pytest.raises(ValueError, match="every slot is pinned"):
        shelf.check(llm, [saved[2]])
    shelf.check(llm, [*saved[:2], None])
    assert llm.remove_lora(one) and not llm.remove_lora(one)
    shelf.check(llm, [saved[2]])
    with pytest.raises(ValueError, match=f"there is no adapter {one}"):
        llm.pin_lora(one)


def test_an_id_stands_for_one_path_until_it_is_removed(shelf, llm, saved):
    other, prompts = replace(saved[1], lora_int_id=saved[0].lora_int_id), [random_ids(70)]
    shelf.check(llm, saved[:1], prompts)
    with pytest.raises(InvalidRequestError, match="its id stands for"):
        shelf.check(llm, [other])
    llm.remove_lora(other.lora_int_id)
    shelf.check(llm, [other], prompts, like=saved[1:2])


@pytest.mark.parametrize("removed", [False, True])
def test_a_running_request_keeps_the_content_that_it_began_with(shelf, saved, tmp_path, removed):
    adapter, prompt = copied(saved[0], tmp_path), {"prompt_token_ids": random_ids(70)}
    with start(shelf.model, enable_lora=True) as llm:
        engine = llm.llm_engine
        engine.add_request("old", prompt, GREEDY, lora_request=adapter)
        while not engine.step():
            pass
        copied(saved[1], tmp_path)
        if removed:
            assert engine.remove_lora(adapter.lora_int_id) and not engine.list_loras()
        again = replace(adapter, load_inplace=not removed)
        engine.add_request("new", prompt, GREEDY, lora_request=again)
        outputs = finish(engine)
        shelf.check(llm, [adapter], like=saved[1:2])
    assert_greedy(shelf.references[saved[0]], [outputs["old"]])
    assert_greedy(shelf.references[saved[1]], [outputs["new"]])


def test_a_failed_reload_leaves_the_old_content(shelf, llm, saved, tmp_path):
    llm.add_lora(saved[0])
    with pytest.raises(InvalidRequestError, match="has no adapter_config"):
        llm.add_lora(replace(saved[0], lora_path=tmp_path, load_inplace=True))
    shelf.check(llm, saved[:1])


def test_files_that_changed_during_an_eviction_give_an_error(shelf, llm, saved, tmp_path):
    llm.add_lora(adapter := copied(saved[0], tmp_path))
    exact = llm.describe_loras()[adapter.lora_int_id]
    shelf.check(llm, saved[1:])
    copied(saved[2], tmp_path)
    with pytest.raises(InvalidRequestError, match="files have changed"):
        shelf.check(llm, [adapter])
    llm.remove_lora(adapter.lora_int_id)
    refused, served = shelf.generate(llm, [exact, adapter], on_error="return")
    assert "content has changed" in str(refused.error)
    assert_greedy(shelf.references[saved[2]], [served])


def test_the_metric_names_running_and_waiting_adapters(llm, saved):
    engine = llm.llm_engine
    for adapter in saved:
        engine.add_request(adapter.name, {"prompt_token_ids": [5]}, GREEDY, None, adapter)
    started = set()
    while len(started) < 2:
        started |= {output.request_id for output in engine.step()}
    (labels,) = [m.labels for m in llm.get_metrics() if m.name.endswith("lora_requests_info")]
    (waiting,) = {adapter.name for adapter in saved} - started
    assert labels["running_lora_adapters"] == ",".join(sorted(started))
    assert (labels["waiting_lora_adapters"], labels["max_lora"]) == (waiting, "2")


def test_adapters_are_refused_unless_enabled_and_well_formed(shelf, llm, saved):
    with pytest.raises(InvalidRequestError, match="2 entries for 1 prompts"):
        shelf.generate(llm, saved[:2], [[5]])
    with pytest.raises(InvalidRequestError, match="must be hotloop's LoRARequest"):
        shelf.generate(llm, [saved[0].path])
    with start(shelf.model) as plain:
        for use in (lambda: shelf.generate(plain, saved), plain.list_loras):
            with pytest.raises(ValueError, match="enable_lora=True"):
                use()


def test_drafts_are_verified_with_the_adapter(shelf, saved):
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with start(shelf.model, enable_lora=True, max_loras=2, speculative_config=ngram) as llm:
        shelf.check(llm, [saved[1], None, saved[0]], [random_ids(300, i) for i in range(3)], 16)


@pytest.mark.parametrize("level", [1, 2])
def test_adapters_survive_sleep_and_load_during_it(shelf, saved, level):
    with start(shelf.model, enable_lora=True, max_loras=2, enable_sleep_mode=True) as llm:
        shelf.check(llm, saved[:1])
        llm.sleep(level)
        assert llm.add_lora(saved[1]) and llm.pin_lora(saved[1].lora_int_id)
        llm.wake_up()
        if level == 2:
            llm.reload_weights()
        shelf.check(llm, [*saved[:2], None])


@pytest.mark.slow
def test_after_a_crash_a_stream_goes_on_unless_its_files_have_changed(shelf, saved, tmp_path):
    changing = copied(saved[0], tmp_path)
    options = {"device": "cpu", "skip_tokenizer_init": True, "enable_lora": True, "max_loras": 2}
    params = SamplingParams(max_tokens=400, temperature=0, ignore_eos=True, logprobs=3)

    async def last(stream):
        return [output async for output in stream][-1]

    async def run():
        others = set(psutil.Process().children())
        async with AsyncLLM(EngineArgs(shelf.model, **options)) as llm:
            (core,) = set(psutil.Process().children()) - others
            assert await llm.add_lora(saved[1]) and await llm.add_lora(changing)
            kept, lost = (
                llm.generate({"prompt_token_ids": [5, 6]}, params, "id", lora_request=adapter)
                for adapter in (saved[1], changing)
            )
            await asyncio.gather(anext(kept), anext(lost))
            os.kill(core.pid, signal.SIGSTOP)
            copied(saved[2], tmp_path)
            core.kill()
            with pytest.raises(InvalidRequestError, match="changed"):
                await last(lost)
            return await last(kept)

    assert_greedy(shelf.references[saved[1]], [asyncio.run(run())])


def test_a_wrong_digest_leaves_the_id_free(llm, saved):
    with pytest.raises(InvalidRequestError, match="digest"):
        llm.add_lora(replace(saved[0], digest="0" * 64))
    assert not llm.describe_loras() and llm.add_lora(saved[0])


def test_an_adapter_is_compared_only_with_valid_weights_and_only_once(shelf, saved):
    base, whole = load_reference(shelf.model), saved[1]
    with start(shelf.model, enable_lora=True, enable_sleep_mode=True, max_model_len=128) as llm:
        llm.sleep(2)
        llm.wake_up(["weights"])
        assert llm.add_lora(whole)
        llm.update_weights(base.state_dict())
        llm.wake_up()
        shelf.check(llm, [whole])
        llm.update_weights(trained(base).state_dict())
        (resident,) = shelf.generate(llm, [whole])
        shelf.generate(llm, [saved[0]])
        assert llm.list_loras() == {saved[0].lora_int_id}
        assert shelf.generate(llm, [whole])[0].outputs[0].token_ids == resident.outputs[0].token_ids
