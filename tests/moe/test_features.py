"""Models with experts under weight updates, sleep, export, adapters and speculation."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from hotloop import LoRARequest
from hotloop.protocol.errors import InvalidRequestError
from tests.engine.support import (
    assert_greedy,
    assert_runs_like,
    generate,
    load_reference,
    random_ids,
    start,
)
from tests.live.conftest import poisoned  # noqa: F401
from tests.lora.support import Shelf
from tests.support.checkpoints import randomize, save_tiny, tiny_model

PROMPTS = [random_ids(20), random_ids(7, seed=1)]


def assert_serves(llm, reference, length=4):
    assert_greedy(reference, generate(llm, PROMPTS, length, logprobs=3))


@pytest.mark.parametrize(
    "family", ["mixtral", pytest.param("qwen3-moe", marks=pytest.mark.slow), "granite-moe"]
)
def test_discarded_weights_come_back_under_either_set_of_names(family, tmp_path):
    model = save_tiny(tmp_path / "model", family)
    old, new = load_reference(model), randomize(tiny_model(family), 64, seed=1)
    with start(model, enable_sleep_mode=True) as llm:
        on_disk = load_file(tmp_path / "model" / "model.safetensors")
        for tensors, reference in ((new.state_dict(), new), (on_disk, old)):
            llm.sleep(level=2)
            llm.wake_up()
            llm.update_weights(tensors)
            assert_serves(llm, reference)
        name = next(name for name in new.state_dict() if name.endswith("experts.down_proj"))
        with pytest.raises(InvalidRequestError, match=f"{name}.* has shape"):
            llm.update_weights({name: new.state_dict()[name][1:]})
        llm.sleep()
        llm.wake_up()
        assert_serves(llm, old)
        llm.save_sharded_state(tmp_path / "saved")
    assert_runs_like(old, tmp_path / "saved")


def test_adapters_on_attention_equal_peft_and_those_on_experts_are_refused(tmp_path):
    shelf = Shelf(save_tiny(tmp_path / "model", "qwen3-moe"), tmp_path)
    attention = [f"{name}_proj" for name in "qkvo"]
    adapter = shelf.save(target_modules=attention)
    stacked = shelf.save(target_modules=attention, target_parameters=["experts.down_proj"])
    with start(shelf.model, enable_lora=True, max_loras=2) as llm:
        with pytest.raises(ValueError, match=r"experts\.down_proj"):
            shelf.generate(llm, [stacked])
        for number, module in enumerate(("mlp.gate", "mlp.experts.3.up_proj"), 10):
            (folder := tmp_path / module).mkdir()
            (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4}))
            key = f"base_model.model.model.layers.0.{module}.lora_A.weight"
            save_file({key: torch.zeros(4, 64)}, folder / "adapter_model.safetensors")
            with pytest.raises(ValueError, match=module):
                shelf.generate(llm, [LoRARequest(module, number, folder)])
        shelf.check(llm, [adapter, None, adapter])


def test_a_model_with_experts_drafts_and_is_drafted_for(tmp_path):
    model = save_tiny(tmp_path, "granite-moe")
    drafts = {"model": model, "num_speculative_tokens": 3, "adaptive": False}
    with start(model, speculative_config=drafts) as llm:
        assert_serves(llm, load_reference(model), 16)
        assert llm.get_stats().steps <= 8
