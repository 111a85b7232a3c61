"""What a restarted core gets back, and what it says of that which is gone."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from hotloop import LLM, CheckpointError, EngineArgs, InvalidRequestError
from hotloop.client.fleet.baseline import Baseline
from hotloop.protocol import live, lora
from hotloop.protocol.errors import EngineUnavailableError
from tests.client.support import core_of, drain, greedy, supervisor_of
from tests.engine.support import assert_greedy
from tests.fleet.support import IDS_ONLY, generations, planted_faults, spoil, variant
from tests.lora.support import Shelf


@pytest.fixture(scope="module")
def llm(tiny_llama, tmp_path_factory):
    folder = shutil.copytree(tiny_llama, tmp_path_factory.mktemp("restoring") / "model")
    options = {"enable_lora": True, "max_loras": 3, "enable_sleep_mode": True, "hang_timeout": 3}
    with planted_faults():
        engine = LLM(folder, **options, **IDS_ONLY)
    with engine:
        yield engine


def assert_serves(llm, model):
    assert_greedy(model, llm.generate([[5, 6, 7]], greedy(4, logprobs=3)))


def test_adapters_pause_sleep_and_a_reloaded_folder_outlive_a_crash(llm, tmp_path):
    folder = llm.config.model.folder
    model = variant(1)
    model.config.use_cache = False  # as trainers leave it
    model.save_pretrained(folder)
    version = llm.reload_weights()
    shelf = Shelf(folder, tmp_path)
    pinned, requested, changed, removed = (shelf.save() for _ in range(4))
    for adapter in (pinned, removed):
        llm.add_lora(adapter)
    llm.pin_lora(pinned.lora_int_id)
    llm.remove_lora(removed.lora_int_id)
    shelf.check(llm, [requested, changed])
    shutil.copytree(removed.lora_path, changed.lora_path, dirs_exist_ok=True)
    llm.llm_engine.add_request("kept", [5, 6, 7], greedy(200, logprobs=3))
    llm.llm_engine.step()
    llm.pause_generation("keep")
    llm.sleep(mode="keep")
    (state,) = llm._results(live.GetLiveState())

    spoil(llm, "WakeUp", 0, "kill")
    llm.wake_up(["weights"])  # it may be repeated, and is
    assert generations(llm) == [1]
    state.asleep = ["kv_cache"]
    assert llm._results(live.GetLiveState()) == [state]
    llm.wake_up()
    llm.resume_generation()
    assert_greedy(model, drain(llm.llm_engine)[-1:])
    assert llm.list_loras() == {pinned.lora_int_id, requested.lora_int_id}
    assert llm._results(lora.ListLoRAs())[0].pinned == [pinned.lora_int_id]
    outputs = shelf.check(llm, [pinned, requested, None])
    assert {output.weights_version for output in outputs} == {version}
    with pytest.raises(InvalidRequestError, match="lora_request"):
        llm.generate([5], greedy(), lora_request=changed)


def test_code_is_not_run_again_and_the_weights_that_it_changed_are_known_to_be_gone(llm, tmp_path):
    def scale(model):
        next(model.parameters()).data.mul_(2)

    def die(_):
        with open(tmp_path / "runs", "a") as runs:
            runs.write("once")
        os.kill(os.getpid(), signal.SIGKILL)

    llm.apply_model(scale)
    version = llm.get_weights_version()
    with pytest.raises(EngineUnavailableError, match=r"cut short, and is not sent again.*signal 9"):
        llm.apply_model(die)
    with pytest.raises(EngineUnavailableError, match=r"restarted.*are gone"):
        llm.generate([5], greedy())
    assert (tmp_path / "runs").read_text() == "once"
    model = variant(2)
    assert llm.update_weights(model.state_dict()) == version + 1
    assert_serves(llm, model)


@pytest.mark.slow
def test_a_folder_overwritten_since_its_reload_is_served_only_after_the_next(llm):
    llm.reload_weights()
    (model := variant(3)).save_pretrained(llm.config.model.folder)
    core_of(llm).kill()
    with pytest.raises(EngineUnavailableError, match="have changed"):
        llm.generate([5], greedy())
    llm.reload_weights()
    assert_serves(llm, model)


def test_an_update_whose_sender_falls_silent_holds_others_up_for_hang_timeout(llm):
    with LLM.connect(supervisor_of(llm).address) as silent:
        silent._results(
            live.BeginUpdate(7, [live.TensorSpec("model.norm.weight", "float32", [64])])
        )
        llm.update_weights((model := variant(4)).state_dict())
        assert_serves(llm, model)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"load_format": "sharded_state"}, "model/hotloop-rank-0.json"),
        ({"load_format": "tensorizer"}, "model/hotloop-rank-0.json"),
        ({}, "drafter/model.safetensors"),
        ({}, "drafter/pytorch_model.bin"),
    ],
)
def test_a_change_to_saved_or_drafter_weights_is_noticed(tmp_path, options, name):
    for folder in ("model", "drafter"):
        (tmp_path / folder).mkdir()
    Path(tmp_path, name).write_text("before")
    drafts = {"model": tmp_path / "drafter", "num_speculative_tokens": 2}
    baseline = Baseline(EngineArgs(tmp_path / "model", speculative_config=drafts, **options))
    baseline.check_files()
    Path(tmp_path, name).write_text("afterwards")
    with pytest.raises(CheckpointError, match=name):
        baseline.check_files()
