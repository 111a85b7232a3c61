"""Saved folders: they start the same model again, or say which of their files is wrong."""

import json
import shutil
import sys
import zlib

import pytest
import torch
from safetensors.torch import load_file, save_file

from hotloop import CheckpointError, ConfigError, InvalidRequestError
from hotloop.worker.export import saving
from tests.engine.support import (
    assert_greedy,
    assert_runs_like,
    generate,
    load_reference,
    random_ids,
    start,
)
from tests.support.checkpoints import save_tiny
from tests.worker.support import Checkpoint
from tests.worker.test_fp8 import SIZES, round_layers

FORMATS = ["sharded_state", "tensorizer"]
MANIFEST = "hotloop-rank-0.json"
FIRST = {"sharded_state": "model-rank-0-part-0.safetensors", "tensorizer": "model.tensors"}
PROMPT = random_ids(40)


def save(llm, kind, folder):
    if kind == "tensorizer":
        llm.save_tensorized_model({"tensorizer_dir": folder})
    else:
        llm.save_sharded_state(folder, max_size=100_000)
    return folder


def trace(llm):
    (output,) = generate(llm, [PROMPT], 4, logprobs=0)
    return output.outputs[0].token_ids, output.outputs[0].cumulative_logprob


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with start(tiny_llama, enable_prefix_caching=False) as llm:
        yield llm


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama-biased", {}),
        ("qwen2", {"dtype": "bfloat16"}),
        ("qwen3", {"quantization": "fp8"}),
        ("gpt2", {"quantization": "fp8"}),
        ("granite", {"load_format": "dummy"}),
        ("llama", {"hf_overrides": {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}}),
    ],
)
def test_a_saved_folder_starts_exactly_the_same_model(kind, family, options, tmp_path):
    with start(save_tiny(tmp_path / "original", family), **options) as llm:
        expected, weights = trace(llm), llm.config.memory.weights
        save(llm, kind, tmp_path / "saved")
    shutil.rmtree(tmp_path / "original")
    with start(tmp_path / "saved", load_format=kind, dtype=options.get("dtype", "auto")) as llm:
        assert (trace(llm), llm.config.memory.weights) == (expected, weights)


@pytest.mark.parametrize("kind", FORMATS)
def test_published_block_scales_survive(kind, tmp_path):
    original = Checkpoint(tmp_path / "original", **SIZES)
    for name, values, scales in round_layers(original, (128, 128)):
        original.tensors |= {f"{name}.weight": values, f"{name}.weight_scale_inv": scales}
    original.config["quantization_config"] = {"quant_method": "fp8"}
    with start(original.save()) as llm, start(save(llm, kind, tmp_path / "saved")) as again:
        assert trace(again) == trace(llm)


def test_the_tokenizer_template_and_generation_settings_are_saved(worded_llama, tmp_path):
    model = shutil.copytree(worded_llama, tmp_path / "model")
    settings = {"eos_token_id": [2, 7], "temperature": 0.3, "max_new_tokens": 5}
    (model / "generation_config.json").write_text(json.dumps(settings))
    chat = [{"role": "user", "content": "abc é"}]
    with start(
        model, skip_tokenizer_init=False, chat_template="<{{ messages[0].content }}>"
    ) as llm:
        llm.save_sharded_state(tmp_path / "saved")
        with start(tmp_path / "saved", skip_tokenizer_init=False) as again:
            assert again.render_chat(chat) == llm.render_chat(chat)
            assert again.get_default_sampling_params() == llm.get_default_sampling_params()
            assert again.config.model.eos_token_ids == (2, 7)
    assert len({path.stat().st_mode for path in (tmp_path / "saved").iterdir()}) == 1


@pytest.mark.parametrize("kind", FORMATS)
def test_pushed_weights_are_saved_and_reload_in_place(kind, tiny_llama, tmp_path):
    reference = load_reference(tiny_llama)
    reference.lm_head.weight.data.neg_()
    with start(tiny_llama) as llm:
        llm.update_weights({"lm_head.weight": reference.lm_head.weight.data})
        save(llm, kind, tmp_path)
        llm.reload_weights()
        llm.reload_weights(tmp_path)
        assert_greedy(reference, generate(llm, [PROMPT], logprobs=3))


def test_parts_follow_the_pattern_and_the_size(llm, tiny_llama, tmp_path):
    pattern = "w{part}.{rank}.safetensors"
    llm.save_sharded_state(tmp_path, pattern, 30_000)
    parts = [load_file(path) for path in tmp_path.glob("w*.0.safetensors")]
    assert all(len(p) == 1 or sum(t.nbytes for t in p.values()) <= 30_000 for p in parts)
    saved = {name: tensor for part in parts for name, tensor in part.items()}
    for name, weight in load_reference(tiny_llama).state_dict().items():
        assert torch.equal(saved.pop(name.removeprefix("model.")), weight)
    assert not saved
    options = {"load_format": "sharded_state"}
    start(tmp_path, model_loader_extra_config={"pattern": pattern}, **options).shutdown()
    with pytest.raises(CheckpointError, match=r"names 'other'.*lists w0\.0"):
        start(tmp_path, model_loader_extra_config={"pattern": "other"}, **options)


def test_tensorizer_uri_names_the_weights_apart_from_the_model(llm, tiny_llama, tmp_path):
    from tensorizer import TensorDeserializer

    options = {"tensorizer_uri": str(tmp_path / "saved" / "mine.tensors")}
    llm.save_tensorized_model(options)
    with TensorDeserializer(options["tensorizer_uri"], device="cpu") as tensors:
        assert torch.equal(tensors["lm_head.weight"], load_reference(tiny_llama).lm_head.weight)
    (tmp_path / "bare").mkdir()
    shutil.copy(f"{tiny_llama}/config.json", tmp_path / "bare")
    arguments = {"load_format": "tensorizer", "model_loader_extra_config": options}
    with start(tmp_path / "bare", **arguments) as again:
        assert trace(again) == trace(llm)


@pytest.mark.parametrize("kind", FORMATS)
def test_version_1_as_documented_keeps_opening(kind, tiny_llama, tmp_path):
    """Written without the engine's code, so this fails if the format ever drifts."""
    from tensorizer import TensorSerializer

    reference, path = load_reference(tiny_llama), tmp_path / FIRST[kind]
    tensors = {name.removeprefix("model."): t for name, t in reference.state_dict().items()}
    if kind == "tensorizer":
        (writer := TensorSerializer(path)).write_state_dict(tensors)
        writer.close()
    else:
        save_file(tensors, path)
    entries = {name: ["F32", list(tensor.shape)] for name, tensor in tensors.items()}
    data = path.read_bytes()
    files = {path.name: {"size": len(data), "crc32": [zlib.crc32(data)], "tensors": entries}}
    manifest = {"version": 1, "format": kind, "rank": 0, "world_size": 1, "files": files}
    (tmp_path / MANIFEST).write_text(json.dumps(manifest))
    shutil.copy(f"{tiny_llama}/config.json", tmp_path)
    assert_runs_like(reference, tmp_path, load_format=kind)


def test_a_saved_folder_loads_from_the_hub(llm, tmp_path, monkeypatch):
    repository, cache = save(llm, "sharded_state", tmp_path / "repository"), tmp_path / "cache"
    cache.mkdir()

    def download(name, allow_patterns, **options):
        for path in repository.iterdir():
            if any(path.match(pattern) for pattern in allow_patterns):
                shutil.copy(path, cache)
        return cache

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("hotloop.core.revisions.commit_of", lambda name, revision: revision)
    with start("some/model") as again:
        assert trace(again) == trace(llm)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


def edit(**changes):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", FORMATS)
def test_damage_names_the_file_and_a_reload_writes_nothing(kind, llm, tmp_path):
    with start(save_tiny(tmp_path / "other"), load_format="dummy") as other:
        save(other, kind, tmp_path / "whole")
    expected = trace(llm)
    for file, damage, problem in [
        (FIRST[kind], flip_a_bit, "checksum"),
        (FIRST[kind], lambda path: path.write_bytes(path.read_bytes()[:-1]), "bytes, not"),
        (FIRST[kind], lambda path: path.unlink(), "No such file"),
        (MANIFEST, lambda path: path.write_text("{"), "not valid JSON"),
        (MANIFEST, edit(version=3), "version 3"),
        (MANIFEST, edit(world_size=2), "rank 0 of 2"),
        (MANIFEST, edit(files={"../x": {"size": 0, "crc32": [], "tensors": {}}}), "outside"),
    ]:
        shutil.copytree(tmp_path / "whole", tmp_path / "damaged", dirs_exist_ok=True)
        damage(tmp_path / "damaged" / file)
        with pytest.raises(CheckpointError, match=f"{file}.*{problem}"):
            start(tmp_path / "damaged", load_format=kind)
        with pytest.raises(CheckpointError, match=f"{file}.*{problem}"):
            llm.reload_weights(tmp_path / "damaged")
    assert trace(llm) == expected


def test_a_folder_of_another_format_is_refused(llm, tiny_llama, tmp_path):
    with pytest.raises(CheckpointError, match=f"{MANIFEST} is missing.*save_sharded_state"):
        start(tiny_llama, load_format="sharded_state")
    with pytest.raises(CheckpointError, match="of the format 'sharded_state'"):
        start(save(llm, "sharded_state", tmp_path), load_format="tensorizer")


@pytest.mark.parametrize("kind", FORMATS)
def test_nothing_is_overwritten(kind, llm, tiny_llama):
    with pytest.raises(FileExistsError, match=r"holds config\.json"):
        save(llm, kind, tiny_llama)


def test_a_save_that_breaks_off_leaves_nothing_that_loads(llm, tmp_path, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        if "part-2" in path.name:
            shutil.copytree(tmp_path / "saved", tmp_path / "killed")  # as a SIGKILL would leave it
            raise OSError(28, "No space left on device")
        save_file(tensors, path, metadata)

    monkeypatch.setattr(saving, "save_file", fill_the_disk)
    with pytest.raises(OSError, match=r"cannot save to .*No space left"):
        save(llm, "sharded_state", tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    with pytest.raises(CheckpointError):
        start(tmp_path / "killed")
    with pytest.raises(CheckpointError):
        llm.reload_weights(tmp_path / "killed")
    with pytest.raises(FileExistsError, match="an unfinished save"):
        save(llm, "sharded_state", tmp_path / "killed")


def test_bad_arguments_write_nothing(llm, tmp_path):
    for field, arguments in [
        ("pattern", {"pattern": "model.safetensors"}),
        ("pattern", {"pattern": "../{rank}{part}.safetensors"}),
        ("pattern", {"pattern": "{rank}{part}{rank.real}.safetensors"}),
        ("max_size", {"max_size": 0}),
        ("path", {"path": "scheme://bucket/model"}),
        ("path", {"path": None}),
    ]:
        with pytest.raises(InvalidRequestError, match=f"^{field}: "):
            llm.save_sharded_state(**{"path": tmp_path / "saved"} | arguments)
    with pytest.raises(InvalidRequestError, match="encryption_keyfile"):
        llm.save_tensorized_model({"tensorizer_dir": tmp_path, "encryption_keyfile": "key"})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("kind", "options", "problem"),
    [
        ("auto", {"pattern": "x"}, "which has none"),
        ("dummy", {"seed": 1}, "which has none"),
        ("sharded_state", {"patern": "x"}, "which has pattern"),
        ("sharded_state", {"pattern": 1}, "must be text"),
        ("tensorizer", {"tensorizer_uri": "scheme://bucket/m.tensors"}, "local path"),
        ("tensorizer", {"tensorizer_uri": "a", "tensorizer_dir": "b"}, "cannot be given with"),
    ],
)
def test_loader_options_are_honoured_or_refused(tiny_llama, kind, options, problem):
    with pytest.raises(ConfigError, match=f"model_loader_extra_config: .*{problem}"):
        start(tiny_llama, load_format=kind, model_loader_extra_config=options)


def test_a_missing_extra_says_what_to_install(llm, tmp_path, monkeypatch):
    save(llm, "tensorizer", tmp_path / "saved")
    monkeypatch.setitem(sys.modules, "tensorizer", None)
    with pytest.raises(ConfigError, match=r"pip install 'hotloop\[tensorizer\]'"):
        save(llm, "tensorizer", tmp_path / "again")
    with pytest.raises(ConfigError, match=r"pip install 'hotloop\[tensorizer\]'"):
        start(tmp_path / "saved", load_format="tensorizer")
