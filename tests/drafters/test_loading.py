"""A drafter that does not fit is refused at start-up, with the cause, and one that does loads."""

import shutil
from pathlib import Path

import pytest
import torch

from hotloop import CheckpointError, ConfigError
from hotloop.worker.speculation import runner
from tests.drafters.layouts import LAYOUTS, METHODS, SIZE, make
from tests.drafters.support import accepted_by_position, assert_drafts, run, watching
from tests.engine.support import random_ids, start
from tests.support.checkpoints import VOCAB, tiny_model

LAYER = 3 * SIZE + 3 * 96
"""A tiny layer's weights for each channel of the stream: attention's, and the MLP's."""


@pytest.fixture
def loaded(monkeypatch):
    """Gains (drafter, target, bytes) for each engine that starts."""
    found, load = [], runner.load_drafter

    def record(config, target, arenas):
        model, size = load(config, target, arenas)
        found.append((model, target, size))
        return model, size

    monkeypatch.setattr(runner, "load_drafter", record)
    return found


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "give a method or a model"),
        ({"method": "eagle"}, "method='eagle' needs a model"),
        ({"method": "ngram", "model": "x"}, "uses no model, got 'x'"),
        ({"method": "ngram", "revision": "v2"}, "revision='v2' needs a model"),
        ({"model": "x", "prompt_lookup_max": 3}, "prompt_lookup_max=3 needs method='ngram'"),
        ({"method": "mtp", "prompt_lookup_min": 1}, "prompt_lookup_min=1 needs method='ngram'"),
        ({"method": "ngram", "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "min=4 is more"),
        ({"method": "mtp"}, "a llama model has no prediction layer"),
        ({"model": ".", "revision": "v2"}, "revision='v2' applies to a Hub model"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(options, cause, tiny_llama):
    with pytest.raises(ConfigError, match=f"speculative_config: .*{cause}"):
        start(tiny_llama, speculative_config={"num_speculative_tokens": 2} | options)


def test_ngram_may_be_named_as_the_model(tiny_llama):
    options = {"model": "[ngram]", "num_speculative_tokens": 2, "prompt_lookup_min": 7}
    with start(tiny_llama, speculative_config=options) as llm:
        assert llm.config.model.drafter.method == "ngram"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_missing_or_unexplained_tensor_is_named(layout, tmp_path):
    pair = make(layout)
    prefix = "model.mtp_layers.0." if pair.method == "mtp" else ""
    whole = pair.tensors
    pair.tensors = whole | {f"{prefix}stray.weight": torch.ones(2)}
    with pytest.raises(CheckpointError, match=r"the drafter .*no use for .*stray\.weight"):
        start(**pair.save(tmp_path / "more"))

    ends = ("o_proj.weight", "c_proj.weight", "0.0.linear.bias", "layers.0.weight", "ln.0.bias")
    gone = next(name for name in whole if name.startswith(prefix) and name.endswith(ends))
    pair.tensors = {name: tensor for name, tensor in whole.items() if name != gone}
    with pytest.raises(CheckpointError, match=f"the drafter .*lacks .*{gone[-9:]}"):
        start(**pair.save(tmp_path / "less"))


@pytest.mark.parametrize("method", [method for method in METHODS if method != "mtp"])
def test_a_drafter_for_another_target_is_refused(method, tmp_path):
    pair = make(method)
    pair.target = tiny_model(vocab_size=1000, num_hidden_layers=8)
    with pytest.raises(ConfigError, match=r"vocabulary has 3.. tokens and the target's 1000"):
        start(**pair.save(tmp_path / "vocabulary"))
    if method != "draft_model":
        pair.target = tiny_model(hidden_size=32, num_hidden_layers=8)
        with pytest.raises(ConfigError, match=f"size {SIZE}, but the target's hidden size is 32"):
            start(**pair.save(tmp_path / "width"))


@pytest.mark.parametrize(
    "layout", ["eagle-qwen2", "eagle3-speculators", "medusa", "mlp_speculator"]
)
@pytest.mark.parametrize("padding", [-128, 128])
def test_a_target_that_is_padded_differently_is_served(layout, padding, tmp_path):
    pair = make(layout)
    pair.target = tiny_model(vocab_size=VOCAB + padding)
    arguments, prompts = pair.save(tmp_path), [[5, VOCAB + padding - 1] * 3]
    with start(**arguments) as llm, start(arguments["model"]) as plain:
        assert run(llm, prompts, [30], 20) == run(plain, prompts, [30], 20)
        assert accepted_by_position(llm)[0] > 0


@pytest.mark.parametrize(
    ("layout", "config", "options", "cause"),
    [
        ("medusa", {}, {"num_speculative_tokens": 6}, "=6 is more than its 5 heads"),
        ("mlp_speculator-tied", {}, {"num_speculative_tokens": 5}, "=5 is more than its 4 heads"),
        ("eagle", {}, {"method": "eagle3"}, "for method='eagle', not 'eagle3'"),
        ("eagle3", {}, {"method": "draft_model"}, "for method='eagle3', not 'draft_model'"),
        ("draft_model", {}, {"method": "eagle"}, "lacks .*fc.weight"),
        ("eagle", {"bias": False}, {}, "no use for fc.bias"),
        ("eagle", {"intermediate_size": 32}, {}, r"gate_proj.* has shape \[96, 64\]"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 8]}, {}, "target's 8 layers"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": [1, 2]}, {}, r"fc\.weight .* has shape"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state"),
        ("eagle3", {"num_hidden_layers": 2}, {}, "num_hidden_layers"),
        ("eagle3", {"draft_vocab_size": 100}, {}, "d2t .* implies 100 integers"),
        ("mtp", {"num_nextn_predict_layers": 0}, {"method": "mtp"}, "no prediction layer"),
    ],
)
def test_a_checkpoint_that_cannot_do_what_is_asked_is_refused(
    layout, config, options, cause, tmp_path
):
    pair = make(layout)
    pair.config |= config
    with pytest.raises(ConfigError, match=f"the drafter .*{cause}"):
        start(**pair.save(tmp_path, **options))


def test_a_draft_vocabulary_beyond_the_target_s_is_refused(tmp_path):
    pair = make("eagle3")
    pair.tensors["d2t"][-1] = VOCAB
    with pytest.raises(CheckpointError, match=f"d2t .* different tokens below {VOCAB}"):
        start(**pair.save(tmp_path))


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_torch_file_gives_tensors_or_an_error_and_never_runs_code(tmp_path):
    pair = make("medusa")
    arguments, path = pair.save(tmp_path), tmp_path / "drafter" / pair.file
    torch.save(pair.tensors, path, _use_new_zipfile_serialization=False)
    start(**arguments).shutdown()
    with pytest.raises(CheckpointError, match="load_format='safetensors' rules out"):
        start(**arguments, load_format="safetensors")
    for content, cause in (({"0": Touch(tmp_path / "ran")}, "cannot read"), ([1], "dictionary")):
        torch.save(content, path)
        with pytest.raises(CheckpointError, match=cause):
            start(**arguments)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(CheckpointError, match=r"cannot read .*medusa_lm_head\.pt"):
        start(**arguments)
    path.unlink()
    with pytest.raises(CheckpointError, match="has no safetensors file"):
        start(**arguments)


@pytest.mark.parametrize("method", METHODS)
def test_dummy_weights_need_only_the_config(method, tmp_path, loaded):
    pair = make(method)
    arguments = pair.save(tmp_path, method=method, num_speculative_tokens=2)
    next(tmp_path.glob(f"{'target' if method == 'mtp' else 'drafter'}/{pair.file}")).unlink()
    with start(**arguments, load_format="dummy") as llm:
        run(llm, [random_ids(5)], [1], 12)
        assert accepted_by_position(llm)[1] > 0  # all logits are near zero, so the noise decides
    assert all(0 < weight.abs().max() <= 1e-3 for weight in loaded[0][0].parameters())


@pytest.mark.parametrize("method", ["eagle", "eagle3", "mtp"])
def test_a_drafter_follows_the_target_s_embedding_and_head_and_holds_no_copy(
    method, tmp_path, loaded
):
    pair = make(method)
    with watching() as proposals, start(**pair.save(tmp_path)) as llm, torch.no_grad():
        drafter, _, size = loaded[0]
        weights = pair.target.state_dict()
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            weights[name].copy_(weights[name].flip(0))
        llm.update_weights(weights)
        run(llm, [random_ids(5)], [0], 4)
    assert_drafts(pair, proposals)
    assert not any(weight.shape == (VOCAB, SIZE) for weight in drafter.parameters())
    assert size == sum(tensor.nbytes for tensor in (*drafter.parameters(), *drafter.buffers()))


@pytest.mark.parametrize("layout", ["draft_model", "eagle3", "medusa-vllm"])
def test_a_drafter_outlives_the_deepest_sleep(layout, tmp_path):
    pair, prompts = make(layout), [random_ids(20)]
    with watching() as proposals, start(**pair.save(tmp_path), enable_sleep_mode=True) as llm:
        before = run(llm, prompts, [30], 6)
        llm.sleep(2)
        llm.wake_up()
        llm.reload_weights()
        proposals.clear()
        assert run(llm, prompts, [30], 6) == before
    assert_drafts(pair, proposals)


@pytest.mark.parametrize(
    ("layout", "weights"),
    [
        ("eagle", SIZE * (2 * SIZE + LAYER + VOCAB)),
        ("medusa", SIZE * (SIZE + VOCAB)),
        ("mlp_speculator-tied", 48 * (SIZE + VOCAB)),
    ],
)
def test_a_draft_is_priced_by_the_weights_that_it_reads(layout, weights, tmp_path):
    with start(**make(layout).save(tmp_path)) as llm:
        assert llm.config.memory.draft_share == weights / (SIZE * (2 * LAYER + VOCAB))


def test_fp8_quantizes_the_drafter_s_layers_too(tmp_path, loaded):
    arguments = make("mtp").save(tmp_path)
    with start(**arguments, quantization="fp8") as llm:
        run(llm, [random_ids(5)], [30], 12)
        assert accepted_by_position(llm)[0] > 0
    assert loaded[0][0].layer.qkv.weight.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("layout", ["eagle", "medusa", "mlp_speculator"])
def test_a_hub_drafter_is_fetched_in_one_format_only(layout, tmp_path, monkeypatch):
    pair = make(layout)
    arguments, cache = pair.save(tmp_path, model="org/drafter", revision="v2"), tmp_path / "cache"
    for stray in {"optimizer.pt", "training_args.bin", "medusa_lm_head.pt"} - {pair.file}:
        (tmp_path / "drafter" / stray).touch()
    cache.mkdir()

    def snapshot_download(name, revision, allow_patterns, **options):
        assert (name, revision) == ("org/drafter", "org/drafter at v2")
        for path in (path for x in allow_patterns for path in (tmp_path / "drafter").glob(x)):
            shutil.copy(path, cache)
        return str(cache)

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr("hotloop.core.revisions.commit_of", lambda *given: " at ".join(given))
    with start(**arguments) as llm:
        assert llm.config.model.drafter.method == pair.method
    assert {path.name for path in cache.iterdir()} == {"config.json", pair.file}


def test_a_saved_mimo_takes_its_prediction_layer_from_the_published_checkpoint(tmp_path):
    pair = make("mtp")
    arguments, saved = pair.save(tmp_path), str(tmp_path / "saved")
    with start(**arguments) as llm:
        llm.save_sharded_state(saved)
    with pytest.raises(ConfigError, match="give the published checkpoint as model"):
        start(**arguments | {"model": saved})
    options = arguments["speculative_config"] | {"method": "mtp", "model": arguments["model"]}
    with watching() as proposals, start(saved, speculative_config=options) as llm:
        run(llm, [random_ids(5)], [0], 4)
    assert_drafts(pair, proposals)
