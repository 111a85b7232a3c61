"""However a checkpoint was saved: the same logits, or an error that names the file or key."""

import codecs
import json
import re
import shutil

import huggingface_hub
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from hotloop import CheckpointError, ConfigError, EngineArgs
from hotloop.worker import checkpoint, models
from tests.engine.support import assert_runs_like, generate, load_reference, start
from tests.support.checkpoints import FAMILIES, GPT2, MOE_FAMILIES, save_tiny, tiny_model
from tests.worker.support import Checkpoint

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
KEY = "model.layers.1.self_attn.k_proj.weight"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.fixture
def saved(tmp_path):
    return Checkpoint(tmp_path)


@pytest.fixture
def sharded(tmp_path):
    tiny_model().save_pretrained(tmp_path, max_shard_size="100KB")
    return sorted(tmp_path.glob("*.safetensors"))


def assert_refused(model, culprit, **arguments):
    with pytest.raises(CheckpointError, match=re.escape(culprit)):
        start(model, **arguments)


def test_shards_load_and_stray_files_beside_them_are_not_read(sharded, tmp_path):
    assert len(sharded) > 2
    save_file({KEY: torch.zeros(32, 64)}, tmp_path / "consolidated.safetensors")
    (tmp_path / "._model.safetensors").write_bytes(b"resource fork")
    (tmp_path / "pytorch_model.bin").write_bytes(b"not a pickle")
    assert_runs_like(tiny_model(), tmp_path)


def test_a_missing_shard_is_named(sharded, tmp_path):
    sharded[1].unlink()
    assert_refused(tmp_path, sharded[1].name)


def test_a_tensor_in_two_files_is_refused(sharded, tmp_path):
    (tmp_path / checkpoint.INDEX_FILE).unlink()
    shutil.copy(sharded[0], tmp_path / "copy.safetensors")
    assert_refused(tmp_path, "stored twice")


def test_an_index_may_not_point_outside_its_folder(sharded, tmp_path):
    (tmp_path / checkpoint.INDEX_FILE).write_text(json.dumps({"weight_map": {KEY: "../other"}}))
    assert_refused(tmp_path, "outside the checkpoint")


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]])
def test_a_tied_matrix_may_be_under_either_or_both_names(names, tmp_path):
    saved = Checkpoint(tmp_path, tie_word_embeddings=True)
    saved.tensors |= dict.fromkeys(names, saved.tensors.pop(EMBEDDING))
    assert_runs_like(saved.reference, saved.save())


def test_a_tie_that_the_tensors_contradict_is_refused_with_a_way_out(saved):
    saved.config["tie_word_embeddings"] = True
    assert_refused(saved.save(), HEAD)
    assert_runs_like(saved.reference, saved.folder, hf_overrides={"tie_word_embeddings": False})


@pytest.mark.parametrize("family", ["qwen2", "gpt2"])
def test_a_base_model_with_tied_embeddings_generates(family, tmp_path):
    model = tiny_model(family)
    model.base_model.save_pretrained(tmp_path)
    assert_runs_like(model, tmp_path)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_weights_may_have_any_float_type(dtype, tmp_path):
    tiny_model().to(dtype).save_pretrained(tmp_path)
    assert_runs_like(load_reference(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("family", "buffers"),
    [
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq", "model.rotary_emb.cos_cached"]),
        ("gpt2", ["transformer.h.0.attn.bias", "transformer.h.1.attn.masked_bias"]),
    ],
)
def test_buffers_that_old_versions_saved_are_passed_over(family, buffers, tmp_path):
    saved = Checkpoint(tmp_path, family)
    saved.tensors |= dict.fromkeys(buffers, torch.ones(8, dtype=torch.uint8))
    assert_runs_like(saved.reference, saved.save())


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        (KEY, None),
        (HEAD, None),
        (KEY, torch.zeros(64, 32)),
        (KEY, torch.zeros(1, 64)),
        (KEY, torch.zeros(32, 64, dtype=torch.int8)),
        ("model.layers.2.mlp.up_proj.weight", torch.zeros(96, 64)),
        ("model.layers.0.self_attn.q_proj.bias", torch.zeros(64)),
    ],
)
def test_a_missing_misshapen_or_extra_tensor_is_named(saved, name, tensor):
    saved.tensors[name] = tensor
    if tensor is None:
        del saved.tensors[name]
    assert_refused(saved.save(), name.removeprefix("model."))


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "generation_config.json"])
@pytest.mark.parametrize("kept", [0, 50, -10])
def test_a_truncated_file_is_named(file, kept, tmp_path):
    save_tiny(tmp_path)
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:kept])
    assert_refused(tmp_path, file)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json"])
def test_a_missing_file_is_named(file, saved):
    (saved.folder / file).unlink()
    assert_refused(saved.folder, file)


def test_json_may_start_with_a_byte_order_mark(sharded, tmp_path):
    for path in tmp_path.glob("*.json"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    assert_runs_like(tiny_model(), tmp_path)


@pytest.mark.parametrize("type_key", ["type", "rope_type"])
@pytest.mark.parametrize("family", ["llama", "llama-linear", "llama-llama3", "llama-yarn"])
def test_rope_may_be_spelled_as_before_transformers_5(family, type_key, tmp_path):
    saved = Checkpoint(tmp_path, family)
    rope = saved.config.pop("rope_parameters")
    saved.config["rope_theta"] = int(rope.pop("rope_theta"))
    rope[type_key] = rope.pop("rope_type")
    saved.config["rope_scaling"] = None if family == "llama" else rope
    assert_runs_like(saved.reference, saved.save())


@pytest.mark.parametrize("old_spelling", [False, True])
@pytest.mark.parametrize(
    ("overrides", "result"),
    [
        ({"rope_parameters": YARN}, YARN | {"rope_theta": 5000.0}),
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 5000.0}),
        ({"rope_parameters": YARN | {"rope_theta": 99.0}}, YARN | {"rope_theta": 99.0}),
        ({"rope_theta": 99.0}, {"rope_type": "linear", "factor": 4.0, "rope_theta": 99.0}),
        ({"rope_scaling": None}, {"rope_type": "default", "rope_theta": 5000.0}),
    ],
)
def test_rope_overrides_replace_what_they_name_in_either_spelling(
    overrides, result, old_spelling, tmp_path
):
    saved = Checkpoint(tmp_path, "llama-linear")
    if old_spelling:
        saved.config["rope_scaling"] = rope = saved.config.pop("rope_parameters")
        saved.config["rope_theta"] = rope.pop("rope_theta")
    assert_runs_like(tiny_model(rope_parameters=result), saved.save(), hf_overrides=overrides)


def test_yarns_attn_factor_multiplies_its_usual_amplitude(saved):
    reference = tiny_model(rope_parameters=YARN | {"rope_theta": 99.0, "attention_factor": 1.0})
    rope = YARN | {"rope_theta": 99.0, "attn_factor": 0.8782488562869419}
    assert_runs_like(reference, saved.save(), hf_overrides={"rope_parameters": rope})


@pytest.mark.parametrize(
    ("family", "overrides", "why"),
    [
        ("llama", {"max_positon_embeddings": 64}, "nearest name is 'max_position_embeddings'"),
        ("llama", {"rope_parameters": {"factor": 4.0}}, "give a rope_type"),
        ("llama", {"rope_scaling": {"rope_type": "default", "factor": 4.0}}, "give a rope_type"),
        ("llama", {"sliding_window": 16}, "no layer would have a window"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 16}, "see layer_types"),
        ("qwen2", {"attention_bias": True}, "always False"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(tmp_path, family, overrides, why):
    with pytest.raises(ConfigError, match=why):
        start(Checkpoint(tmp_path, family).save(), hf_overrides=overrides)


def test_the_generation_configs_end_tokens_replace_the_configs_but_not_an_override(saved):
    (saved.folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 9}))
    for overrides, expected in ((None, (9,)), ({"eos_token_id": 5}, (9, 5))):
        args = EngineArgs(str(saved.save()), hf_overrides=overrides)
        assert checkpoint.describe(args, print).eos_token_ids == expected


@pytest.mark.parametrize("model_type", sorted({x for x, _ in (FAMILIES | MOE_FAMILIES).values()}))
def test_omitted_settings_take_the_defaults_of_transformers(model_type, tmp_path):
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4}
    if model_type != "gpt2":
        sizes = {"hidden_size": 128, "num_attention_heads": 64}
        sizes |= {"intermediate_size": 32, "num_hidden_layers": 2}
    bare = {"model_type": model_type, "vocab_size": 320, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(bare))
    full = AutoConfig.from_pretrained(tmp_path)
    family = models.FAMILIES[model_type]
    assert family.describe(bare) == family.describe(full.to_dict())

    settings = {k: v for k, v in full.to_dict().items() if k in family.config_keys}
    if model_type == "qwen3_moe":  # its config has no head_dim, but the tiny model's does
        settings["head_dim"] = 2
    known = (FAMILIES | MOE_FAMILIES).items()
    tiny = next(name for name, (kind, _) in known if kind == model_type)
    saved = Checkpoint(tmp_path, tiny, **settings)
    saved.config = bare
    assert_runs_like(saved.reference, saved.save(), max_model_len=128)


@pytest.mark.parametrize(
    ("change", "culprit"),
    [
        ({"model_type": "mamba", "architectures": None}, "model_type"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "architectures"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": None}, "hidden_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "rope_type 'dynamic'"),
        ({"rope_scaling": {"type": "llama3", "factor": 2.0}}, "low_freq_factor"),
        ({"rope_theta": 1.0}, "rope_theta"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_theta"),
        ({"eos_token_id": "</s>"}, "eos_token_id"),
        ({"is_causal": False}, "is_causal"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_named(saved, change, culprit):
    saved.config |= change
    assert_refused(saved.save(), culprit)


def test_dummy_weights_need_no_files_and_leave_the_random_state_alone(saved):
    (saved.folder / "model.safetensors").unlink()
    before = torch.get_rng_state()
    with start(saved.folder, load_format="dummy") as llm:
        (output,) = generate(llm, [[1, 2, 3]], 1, logprobs=0)
    assert output.outputs[0].cumulative_logprob == pytest.approx(-5.768, abs=0.01)  # log(1 / 320)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_cached_hub_model_shows_no_download(capfd):
    checkpoint.describe(EngineArgs(GPT2), print)
    capfd.readouterr()
    checkpoint.describe(EngineArgs(GPT2), print)
    assert "Fetching" not in "".join(capfd.readouterr())


def test_only_the_indexed_weights_of_a_usable_hub_model_are_fetched(sharded, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    cache.mkdir()

    def download(name, allow_patterns, **options):
        for file in allow_patterns:
            if (tmp_path / file).exists():  # as the Hub passes over a pattern that matches nothing
                shutil.copy(tmp_path / file, cache)
        return cache

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr("hotloop.core.revisions.commit_of", lambda name, revision: revision)
    awq = {"quantization_config": {"quant_method": "awq"}}
    assert_refused("some/model", "awq", hf_overrides=awq)
    assert not list(cache.glob("*.safetensors"))
    assert_runs_like(tiny_model(), "some/model")
