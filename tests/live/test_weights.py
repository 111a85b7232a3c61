"""Pushed and reloaded weights give what transformers gives with those weights."""

import json
import shutil

import pytest
import torch

from hotloop.protocol import live
from hotloop.protocol.errors import (
    CheckpointError,
    ConfigError,
    EngineUnavailableError,
    InvalidRequestError,
)
from hotloop.worker.tensor_files import Stored
from tests.engine.support import generate, load_reference, start
from tests.live.support import PROMPT, SMALL, Stepped, assert_serves, greedy, trained
from tests.support.checkpoints import save_tiny

NORM = "model.norm.weight"


@pytest.fixture(scope="module")
def saved(new, tmp_path_factory):
    new.save_pretrained(folder := tmp_path_factory.mktemp("trained"))
    return folder


@pytest.mark.parametrize("family", ["llama-biased", "qwen2", "qwen3", "granite", "gpt2"])
def test_an_update_needs_no_cache_reset(family, tmp_path):
    first = load_reference(folder := save_tiny(tmp_path, family))
    second, third = trained(first), trained(first, seed=2)
    with start(folder, **SMALL) as llm:
        assert_serves(llm, first, version=0)
        assert llm.update_weights(second.state_dict()) == 1  # a tied head is in it twice
        assert assert_serves(llm, second, version=1).num_cached_tokens == 0
        for name, tensor in third.named_parameters():
            llm.update_weights([(name.removeprefix(f"{third.base_model_prefix}."), tensor)])
        assert_serves(llm, third, version=llm.get_weights_version())
        assert_serves(llm, first, version=llm.reload_weights())


def test_a_tied_matrix_goes_by_either_name_but_cannot_be_two(tmp_path):
    first = load_reference(folder := save_tiny(tmp_path, "qwen2"))
    tensors = (second := trained(first)).state_dict()
    with start(folder, **SMALL) as llm:
        with pytest.raises(InvalidRequestError, match=r"lm_head\.weight: differs from"):
            llm.update_weights(tensors | {"lm_head.weight": first.lm_head.weight})
        assert_serves(llm, first, version=0)
        del tensors["model.embed_tokens.weight"]
        assert_serves(llm, second, version=llm.update_weights(tensors))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_an_fp8_engine_requantizes_like_a_fresh_one(family, tmp_path):
    second = trained(load_reference(folder := save_tiny(tmp_path / "first", family)))
    second.save_pretrained(tmp_path / "second")
    options = SMALL | {"quantization": "fp8", "enable_sleep_mode": True}
    with start(folder, **options) as llm, start(str(tmp_path / "second"), **options) as fresh:
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(second.named_parameters())
        pushed, loaded = (generate(each, [PROMPT], logprobs=3)[0] for each in (llm, fresh))
    assert pushed.outputs[0].logprobs == loaded.outputs[0].logprobs


def test_a_bad_tensor_is_refused_before_any_is_written(llm, old, new):
    good = list(new.state_dict().items())[:3]
    for name, tensor, problem in [
        ("model.layers.9.mlp.up_proj.weight", torch.ones(96, 64), "not a tensor of this model"),
        (NORM, torch.ones(65), r"shape \[65\], but the model's is \[64\]"),
        (NORM, torch.ones(1), r"shape \[1\]"),  # copy_ would broadcast it
        (NORM, torch.ones(64, dtype=torch.int32), "is int32"),
        (NORM, torch.ones(64, device="meta"), "hold data"),
        (NORM, [1.0] * 64, "must be a torch.Tensor"),
        (*good[0], "given twice"),
    ]:
        with pytest.raises(InvalidRequestError, match=f"^{name}: .*{problem}"):
            llm.update_weights(iter([*good, (name, tensor)]))
    for wrong in (new, new.parameters(), None):
        with pytest.raises(InvalidRequestError, match=r"^named_tensors"):
            llm.update_weights(wrong)
    assert llm.update_weights({"model.rotary_emb.inv_freq": torch.ones(8)}) == 0
    assert_serves(llm, old, version=0)


def test_a_reload_after_a_push_changes_the_version_and_says_so(llm, old, new, tiny_llama, capsys):
    llm.update_weights(new.state_dict())
    assert llm.reload_weights() == 2
    said = f"Reloaded {tiny_llama} in place of the weights that were pushed: weights_version is 2"
    assert said in capsys.readouterr().err
    assert_serves(llm, old, version=2)


def test_a_reload_remembers_its_folder(llm, old, new, saved):
    assert_serves(llm, new, version=llm.reload_weights(saved))
    llm.update_weights(old.state_dict())
    assert_serves(llm, new, version=llm.reload_weights())


def test_a_reload_that_is_refused_leaves_the_weights_in_service(llm, old, saved, tmp_path):
    cut = shutil.copytree(saved, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes((saved / "model.safetensors").read_bytes()[:-100])
    bare = save_tiny(tmp_path / "bare", intermediate_size=128)
    (tmp_path / "bare" / "config.json").unlink()
    for path, problem in [
        (tmp_path / "nowhere", "is not a folder"),
        (cut, "cannot read"),
        (bare, "has shape"),
        (save_tiny(tmp_path / "rope", "llama-linear"), "another model: its .*rope"),
        (save_tiny(tmp_path / "eps", rms_norm_eps=0.01), "another model: its .*eps"),
    ]:
        with pytest.raises(CheckpointError, match=problem):
            llm.reload_weights(path)
    assert_serves(llm, old, version=0)


@pytest.mark.parametrize(
    ("family", "implementation", "changes"),
    [
        ("qwen3-moe", "auto", [{"num_experts_per_tok": 1}, {"norm_topk_prob": False}]),
        ("gpt2", "auto", [{"activation_function": "gelu"}]),
        ("llama", "transformers", [{"hidden_act": "relu"}]),
        ("llama", "auto", []),
    ],
)
def test_a_reload_compares_just_what_changes_a_result(family, implementation, changes, tmp_path):
    folder = save_tiny(tmp_path, family)
    config = json.loads((tmp_path / "config.json").read_text())

    def reload(change):
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        return llm.reload_weights(folder)

    with start(folder, model_impl=implementation, **SMALL) as llm:
        for change in changes:
            with pytest.raises(CheckpointError, match="another model"):
                reload(change)
        free = {"pad_token_id": 5, "attention_dropout": 0.1, "use_cache": False, "by": "a trainer"}
        free["pretraining_tp"] = 2
        assert reload(free | ({} if family == "gpt2" else {"max_position_embeddings": 1024})) == 1


def test_a_relative_folder_is_reloaded_after_a_change_of_directory(tmp_path, monkeypatch):
    reference = load_reference(save_tiny(tmp_path / "model"))
    monkeypatch.chdir(tmp_path)
    with start("model", **SMALL) as llm:
        monkeypatch.chdir(tmp_path / "model")
        assert_serves(llm, reference, version=llm.reload_weights())


def test_a_reload_that_fails_midway_takes_the_weights_out_of_service(llm, new, saved, monkeypatch):
    read = Stored.read

    def read_all_but_one(stored):
        if stored.key == NORM:
            raise OSError("the disk went away")
        return read(stored)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="went away"):
        patch.setattr(Stored, "read", read_all_but_one)
        llm.reload_weights(saved)
    with pytest.raises(EngineUnavailableError, match=r"reload failed midway \(the disk went away"):
        generate(llm, [PROMPT])
    assert_serves(llm, new, version=llm.reload_weights(saved))


def test_update_config_chooses_what_a_reload_reads(tiny_llama, old, new, saved):
    with start(tiny_llama, load_format="dummy", **SMALL) as llm:
        llm.update_config({"load_config": {"load_format": "auto"}})
        assert_serves(llm, old, version=llm.reload_weights())
        llm.update_config({"model_config": {"model": saved}})
        assert_serves(llm, old, version=1)
        for overrides, problem in [
            ({"model_config": {"dtype": "float16"}}, "model_config.dtype: cannot change"),
            ({"cache_config": {"block_size": 32}}, "cache_config.block_size: cannot change"),
            ({"load_config": {"load_format": "gguf"}}, "load_format: 'gguf'"),
            ({"load_config": "auto"}, "dict of dicts"),
        ]:
            with pytest.raises(InvalidRequestError, match=problem):
                llm.update_config(overrides)
        with pytest.raises(ConfigError, match="threads"):
            llm.update_config({"load_config": {"model_loader_extra_config": {"threads": 2}}})
        assert_serves(llm, new, version=llm.reload_weights())


def test_a_named_folder_is_read_even_by_an_engine_with_dummy_weights(tiny_llama, new, saved):
    with start(tiny_llama, load_format="dummy", **SMALL) as llm:
        assert_serves(llm, new, version=llm.reload_weights(saved))


@pytest.mark.parametrize("level, awake", [(1, []), (1, ["kv_cache"]), (2, ["weights"])])
def test_a_fresh_core_is_restored_to_the_same_state(stepped, tiny_llama, new, saved, level, awake):
    reload = live.ReloadWeights(str(saved))
    for call in (reload, live.Pause("abort"), live.Sleep(level), live.WakeUp(awake)):
        state = stepped.call(call)
    state = stepped.call(reload) if level == 2 else state
    fresh = Stepped(tiny_llama)
    assert fresh.call(live.Restore(state)) == state
    fresh.call(live.WakeUp())
    begun = greedy(new, PROMPT, 12)
    request = fresh.submit(PROMPT + begun[:2], resumed=2)  # not new, so the pause only holds it
    fresh.call(live.Resume())
    fresh.run()
    assert fresh.tokens(request) == begun[2:]
    assert fresh.deltas[request][0].weights_version == state.weights_version


@pytest.mark.parametrize("loss", ["pushed to it are gone", "have changed"])
def test_weights_that_cannot_be_restored_are_refused(stepped, tiny_llama, old, new, tmp_path, loss):
    new.save_pretrained(tmp_path)
    state = stepped.call(live.ReloadWeights(str(tmp_path)))
    if loss == "have changed":
        old.save_pretrained(tmp_path)
    else:
        state = stepped.push({NORM: torch.ones(64)})
    fresh = Stepped(tiny_llama)
    assert fresh.call(live.Restore(state)).weights_version == state.weights_version
    assert loss in fresh.end(fresh.submit()).error.message
    assert fresh.push(new.state_dict()).weights_version == state.weights_version + 1
    request = fresh.submit()
    fresh.run()
    assert fresh.tokens(request) == greedy(new, PROMPT, 12)
