"""Models in transformers' own code under strict loading, sleep, updates, FP8, LoRA and graphs."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForSequenceClassification

from hotloop import CheckpointError
from tests.drafters.layouts import make
from tests.drafters.support import assert_drafts, run, watching
from tests.engine.support import generate, logits_of, random_ids, start
from tests.fallback.support import assert_serves, reference_of, save, tiny_config
from tests.live.conftest import poisoned  # noqa: F401
from tests.lora.support import EVERYTHING, Shelf
from tests.support.checkpoints import randomize
from tests.support.replay import triton_path
from tests.support.triton_device import ON_GPU


@pytest.fixture(scope="module")
def olmoe(tmp_path_factory):
    return save(tmp_path_factory.mktemp("olmoe"), "olmoe", num_hidden_layers=2)


@pytest.fixture(scope="module")
def neox(tmp_path_factory):
    return save(tmp_path_factory.mktemp("neox"), "gpt_neox", num_hidden_layers=2)


def test_loading_is_strict_but_passes_over_the_constants_of_older_versions(neox, tmp_path):
    tensors, layer = load_file(Path(neox, "model.safetensors")), "gpt_neox.layers.1.attention"

    def saved(tensors):
        (tmp_path / "config.json").write_text(Path(neox, "config.json").read_text())
        save_file(tensors, tmp_path / "model.safetensors")
        return str(tmp_path)

    with pytest.raises(CheckpointError, match=r"lacks final_layer_norm\.bias"):
        start(saved({k: v for k, v in tensors.items() if "final_layer_norm.bias" not in k}))
    with pytest.raises(CheckpointError, match=f"no use for {layer}.sinks"):
        start(saved(tensors | {f"{layer}.sinks": torch.ones(4)}))
    old = {f"{layer}.{name}": torch.ones(4) for name in ("bias", "rotary_emb.inv_freq")}
    with start(saved(tensors | old)) as llm:
        assert_serves(llm, reference_of(neox))


@pytest.mark.parametrize("family", ["olmoe", "cohere"])
def test_discarded_weights_come_back_under_either_set_of_names(family, tmp_path):
    model = save(tmp_path / "model", family, num_hidden_layers=2)
    old, new = reference_of(model), randomize(reference_of(model), 64, seed=1)
    with start(model, enable_sleep_mode=True) as llm:
        on_disk = load_file(Path(model, "model.safetensors"))
        for tensors, reference in ((new.state_dict(), new), (on_disk, old)):
            llm.sleep(level=2)
            llm.wake_up()
            llm.update_weights(tensors)
            assert_serves(llm, reference)
        llm.save_sharded_state(tmp_path / "saved")
    with start(tmp_path / "saved") as llm:
        assert_serves(llm, old)


def test_buffers_outlast_a_sleep_that_discards_the_weights(tmp_path):
    model = reference_of(save(tmp_path, "glm4_moe", num_hidden_layers=2))
    model.model.layers[1].mlp.gate.e_score_correction_bias.normal_()
    model.save_pretrained(tmp_path)
    with start(tmp_path, enable_sleep_mode=True) as llm:
        llm.sleep(level=2)
        llm.wake_up()
        llm.update_weights(model.named_parameters())
        assert_serves(llm, model)


def test_reloading_takes_new_weights_but_not_another_rope(neox, tmp_path):
    new = randomize(reference_of(neox), 64, seed=1)
    new.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    with start(neox) as llm:
        llm.reload_weights(str(tmp_path))
        assert_serves(llm, new)
        config["rope_parameters"]["rope_theta"] *= 2
        (tmp_path / "config.json").write_text(json.dumps(config))
        with pytest.raises(CheckpointError, match="holds another model"):
            llm.reload_weights(str(tmp_path))


@pytest.mark.parametrize(("kind", "targets"), [("olmo2", EVERYTHING), ("phi", ["lm_head"])])
def test_adapters_equal_peft(tmp_path, kind, targets):
    shelf = Shelf(save(tmp_path / "model", kind, num_hidden_layers=2), tmp_path)
    adapter = shelf.save(target_modules=targets)
    with start(shelf.model, enable_lora=True) as llm:
        shelf.check(llm, [adapter, None, adapter])


@pytest.mark.parametrize(
    ("arguments", "most_error", "most_memory"),
    [({"quantization": "fp8"}, 0.3, 0.45), ({"dtype": "bfloat16"}, 0.1, 0.55)],
)
def test_narrower_weights_stay_near_float32(olmoe, arguments, most_error, most_memory):
    prompt, reference = random_ids(60), reference_of(olmoe)
    with start(olmoe, **arguments) as llm:
        (output,) = generate(llm, [prompt], 1, prompt_logprobs=0)
        assert llm.config.memory.weights < most_memory * 4 * reference.num_parameters()
    ours = [each[t].logprob for each, t in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)]
    theirs = logits_of(reference, prompt).log_softmax(1)[range(59), prompt[1:]]
    assert 1e-4 < (torch.tensor(ours) - theirs).abs().median() < most_error


def test_such_a_model_drafts_and_is_drafted_for(neox):
    drafts = {"model": neox, "num_speculative_tokens": 3, "adaptive": False}
    with start(neox, speculative_config=drafts) as llm:
        assert_serves(llm, reference_of(neox), 16)
        assert llm.get_stats().steps <= 8


def test_a_drafter_with_learned_positions_may_be_shorter_than_its_target(neox, tmp_path):
    drafter = save(tmp_path, "opt", num_hidden_layers=1, max_position_embeddings=16)
    with start(neox, speculative_config={"model": drafter, "num_speculative_tokens": 2}) as llm:
        assert_serves(llm, reference_of(neox))


def test_such_a_model_embeds_and_classifies(neox, tmp_path):
    prompt = random_ids(20)
    ids, config = torch.tensor([prompt]), tiny_config("starcoder2", num_hidden_layers=1)
    with start(neox, convert="embed") as llm:
        (output,) = llm.embed([prompt], use_tqdm=False)
        assert llm.config.memory.weights < 4 * reference_of(neox).num_parameters()
    state = reference_of(neox).base_model(ids).last_hidden_state[0, -1]
    assert output.outputs.embedding == pytest.approx((state / state.norm()).tolist(), abs=1e-4)

    classifier = randomize(AutoModelForSequenceClassification.from_config(config), 64)
    classifier.save_pretrained(tmp_path)
    with start(tmp_path) as llm:
        (output,) = llm.classify([prompt], use_tqdm=False)
    expected = classifier(ids).logits[0].softmax(0).tolist()
    assert output.outputs.probs == pytest.approx(expected, abs=1e-4)


def test_eagle3_reads_the_inputs_of_transformers_layers(tmp_path):
    pair = make("eagle3-specforge")
    with watching() as proposals, start(**pair.save(tmp_path), model_impl="transformers") as llm:
        run(llm, [random_ids(12)], [10], 6)
    assert_drafts(pair, proposals)


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")
@pytest.mark.slow
def test_the_triton_path_replays_graphs_of_transformers_code(tmp_path):
    model = save(tmp_path, "olmoe", num_hidden_layers=1, num_attention_heads=2)
    with triton_path((1, 2, 16)) as graphs, start(model, max_num_batched_tokens=32) as llm:
        assert not llm.config.model.why_eager
        assert_serves(llm, reference_of(model))
    assert sum(graph.replays > 0 for graph in graphs.values()) >= 2
