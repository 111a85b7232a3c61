"""Adapters that cannot be honoured are refused by name, and nothing else is lost."""

import itertools
import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from hotloop import InvalidRequestError, LoRARequest
from tests.engine.support import start
from tests.lora.support import EVERYTHING

Q = "base_model.model.model.layers.0.self_attn.q_proj"
HEAD = "base_model.model.lm_head.base_layer.weight"


@pytest.fixture(scope="module")
def good(shelf):
    return shelf.save(target_modules=EVERYTHING)


@pytest.fixture(scope="module")
def llm(shelf, good):
    with start(shelf.model, enable_lora=True, max_lora_rank=4) as llm:
        llm.add_lora(good)
        yield llm


@pytest.fixture
def copy(good, tmp_path, ids=itertools.count(1000)):  # noqa: B008
    return LoRARequest("copy", next(ids), shutil.copytree(good.path, tmp_path / "copy"))


def edit_tensors(adapter, edit):
    path = Path(adapter.path, "adapter_model.safetensors")
    save_file(edit({key: value.clone() for key, value in load_file(path).items()}), path)


def edit_config(adapter, **changes):
    path = Path(adapter.path, "adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_refused(llm, adapter, words):
    loaded = llm.list_loras()
    with pytest.raises(InvalidRequestError, match=words) as caught:
        llm.add_lora(adapter)
    assert caught.value.field == "lora_request" and adapter.name in str(caught.value)
    assert llm.list_loras() == loaded and adapter.lora_int_id not in llm.describe_loras()


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("use_dora", True),
        ("modules_to_save", ["lm_head"]),
        ("bias", "all"),
        ("lora_bias", True),
        ("alora_invocation_tokens", [5]),
        ("init_lora_weights", "pissa_niter_4"),
        ("init_lora_weights", "olora"),
        ("trainable_token_indices", [3]),
        ("layer_replication", [[0, 2]]),
        ("target_parameters", ["mlp.experts"]),
        ("peft_type", "IA3"),
        ("task_type", "SEQ_CLS"),
        ("an_option_of_next_year", 1),
        ("r", "four"),
        ("lora_alpha", None),
    ],
)
def test_an_option_that_would_change_the_result_is_named(llm, copy, option, value):
    edit_config(copy, **{option: value})
    assert_refused(llm, copy, option)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"r": 2}, "at rank 2 needs"),
        ({"target_modules": ["q_proj"]}, "not among adapter_config.json's targets"),
        ({"layers_to_transform": [1]}, "not among"),
        ({"rank_pattern": {"(": 2}}, "not a pattern"),
        ({"lora_alpha": 1e300}, "not all finite"),
    ],
)
def test_a_config_that_contradicts_its_tensors_is_refused(llm, copy, changes, words):
    edit_config(copy, **changes)
    assert_refused(llm, copy, words)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda t: {k.replace("layers", "blocks"): v for k, v in t.items()}, "blocks.*nothing"),
        (lambda t: {k.replace("layers.1", "layers.2"): v for k, v in t.items()}, "layers.2"),
        (lambda t: t | {f"{Q}.lora_magnitude_vector": torch.ones(64)}, "lora_magnitude_vector"),
        (lambda t: t | {f"{Q}.base_layer.weight": torch.ones(64, 64)}, "not a LoRA matrix"),
        (lambda t: {k: v for k, v in t.items() if k != f"{Q}.lora_B.weight"}, "lacks.*lora_B"),
        (lambda t: t | {f"{Q}.lora_A.weight": torch.ones(4, 65)}, r"\[4, 65\].*\[4, 64\]"),
        (lambda t: t | {f"{Q}.lora_A.weight": torch.ones(4, 64).char()}, "int8"),
        (lambda t: t | {f"{Q}.lora_A.weight": torch.full((4, 64), torch.nan)}, "finite"),
        (lambda t: t | {HEAD: torch.ones(330, 64)}, "added tokens"),
        (lambda t: t | {HEAD: t[HEAD].index_fill(0, torch.tensor(7), 0.1)}, "lm_head.*differs"),
        (lambda t: {}, "no LoRA matrices"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(llm, copy, edit, words):
    edit_tensors(copy, edit)
    assert_refused(llm, copy, words)


def test_a_rank_beyond_the_limit_names_the_limit(shelf, llm):
    assert_refused(llm, shelf.save(r=5), "rank 5.*max_lora_rank=4")


def test_an_adapter_saved_in_bfloat16_matches_its_float32_base(llm, copy):
    edit_tensors(copy, lambda tensors: {key: value.bfloat16() for key, value in tensors.items()})
    assert llm.add_lora(copy)


def test_missing_and_damaged_files_are_named(llm, copy):
    weights = Path(copy.path, "adapter_model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-9])
    assert_refused(llm, copy, "cannot read.*adapter_model.safetensors")
    weights.unlink()
    assert_refused(llm, copy, "has neither")
    torch.save({"x": Path("not a tensor")}, weights.with_suffix(".bin"))
    assert_refused(llm, copy, "(?s)cannot read.*adapter_model.bin.*weights_only")
    Path(copy.path, "adapter_config.json").write_text("{")
    assert_refused(llm, copy, "not valid JSON")
    shutil.rmtree(copy.path)
    assert_refused(llm, copy, "is not a folder")


def test_a_name_that_is_no_folder_is_fetched_from_the_hub(shelf, llm, good, monkeypatch):
    def download(name, allow_patterns):
        if name != "someone/adapter":
            raise OSError("404")
        return good.path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    shelf.check(llm, [LoRARequest("hub", 900, "someone/adapter")], like=[good])
    assert_refused(llm, LoRARequest("absent", 901, "someone/else"), "Hub failed: 404")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("lora_int_id", value) for value in (0, -1, True, 1.0, "1", 2**63)],
        *[("lora_path", value) for value in ("", None, "a\0b", "\ud800")],
        ("lora_name", None),
        ("load_inplace", "yes"),
        ("tensorizer_config_dict", {}),
    ],
)
def test_a_bad_field_is_named(field, value):
    with pytest.raises(ValueError, match=field):
        LoRARequest(**{"lora_name": "a", "lora_int_id": 1, "lora_path": "b", field: value})


def test_a_saved_head_is_compared_again_under_a_new_id_but_not_after_an_eviction(shelf, good):
    other, limits = shelf.save(), {"max_loras": 1, "max_cpu_loras": 1}
    with start(shelf.model, enable_lora=True, **limits) as llm:
        llm.add_lora(good)
        llm.update_weights({"lm_head.weight": -shelf.references[None].lm_head.weight})
        outputs = [shelf.generate(llm, [each])[0].outputs[0] for each in (good, other, good)]
        assert outputs[0].token_ids == outputs[2].token_ids
        with pytest.raises(InvalidRequestError, match="differs from the model's own"):
            llm.add_lora(LoRARequest("again", 999, good.path))
