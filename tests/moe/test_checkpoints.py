"""Experts load under every name and format in use, and a wrong checkpoint is refused by name."""

import pytest
import torch
from safetensors.torch import load_file

from hotloop import CheckpointError
from tests.engine.support import assert_runs_like, start
from tests.worker.support import Checkpoint
from tests.worker.test_fp8 import assert_close, errors, quantize

FAMILIES = ["mixtral", "qwen3-moe", "granite-moe"]
# Neither size is a multiple of the 128 channels in a block.
WIDE = {"hidden_size": 192, "moe_intermediate_size": 160, "num_hidden_layers": 1, "num_experts": 4}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_stacked_tensors_of_a_state_dict_load(family, tmp_path):
    saved = Checkpoint(tmp_path, family)
    saved.tensors = saved.reference.state_dict()
    assert any(name.endswith("experts.gate_up_proj") for name in saved.tensors)
    assert_runs_like(saved.reference, saved.save())


def test_a_config_that_leaves_settings_out_gets_transformers_defaults(tmp_path):
    saved = Checkpoint(tmp_path, "mixtral", num_local_experts=8)
    for key in ("num_local_experts", "num_experts_per_tok", "rope_parameters", "rms_norm_eps"):
        del saved.config[key]
    assert_runs_like(saved.reference, saved.save())


def test_qwens_number_of_experts_is_read_under_its_published_name(tmp_path):
    saved = Checkpoint(tmp_path, "qwen3-moe")
    saved.config["num_experts"] = saved.config.pop("num_local_experts", 8)
    assert_runs_like(saved.reference, saved.save())


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, r"num_experts_per_tok \(5\) must be at most"),
        ("mixtral", {"num_local_experts": 0}, "num_local_experts"),
        ("mixtral", {"num_local_experts": 5}, r"experts\.4\.w1"),
        ("qwen3-moe", {"num_experts": 7, "num_local_experts": 8}, "same setting, but differ"),
        ("qwen3-moe", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
        ("qwen3-moe", {"mlp_only_layers": [1]}, r"lacks layers\.1\.mlp\.gate_proj"),
        ("granite-moe", {"intermediate_size": 48}, r"input_linear.* implies \[6, 96, 64\]"),
    ],
)
def test_a_config_that_does_not_fit_is_named(family, changes, message, tmp_path):
    saved = Checkpoint(tmp_path, family)
    saved.config |= changes
    with pytest.raises(CheckpointError, match=message):
        start(saved.save())


def test_an_expert_that_is_stored_both_alone_and_stacked_is_refused(tmp_path):
    saved, name = Checkpoint(tmp_path, "qwen3-moe"), "model.layers.0.mlp.experts.down_proj"
    saved.tensors[name] = saved.reference.state_dict()[name]
    with pytest.raises(CheckpointError, match="stored twice"):
        start(saved.save())


def rounded(saved, tile):
    """Round the reference's experts and their inputs. Yields each name, values and scales."""
    experts, at = saved.reference.model.layers[0].mlp.experts, "model.layers.0.mlp.experts"
    for expert, (gate_up, down) in enumerate(
        zip(experts.gate_up_proj.data, experts.down_proj.data, strict=True)
    ):
        for name, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
            values, scales, weight[:] = quantize(weight, *tile)
            yield f"{at}.{expert}.{name}_proj", values, scales

    def forward(x, ids, shares):
        x, y = quantize(x, 1, 999)[2], torch.zeros_like(x)
        for expert in ids.unique():
            token, choice = torch.where(ids == expert)
            gate, up = (x[token] @ experts.gate_up_proj[expert].T).chunk(2, 1)
            inner = quantize(experts.act_fn(gate) * up, 1, 999)[2]
            y[token] += inner @ experts.down_proj[expert].T * shares[token, choice, None]
        return y

    experts.forward = forward


def test_published_block_scaled_experts_equal_their_dequantized_weights(tmp_path):
    saved = Checkpoint(tmp_path, "qwen3-moe", **WIDE)
    saved.config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    for name, values, scales in rounded(saved, (128, 128)):
        saved.tensors |= {f"{name}.weight": values, f"{name}.weight_scale_inv": scales}
    assert_close(saved.reference, saved.save())


def test_quantizing_at_load_covers_the_experts_and_not_the_router(tmp_path):
    saved = Checkpoint(tmp_path, "qwen3-moe", **WIDE)
    assert len(list(rounded(saved, (1, 999)))) == 12
    for name, layer in saved.reference.named_modules():
        if name.endswith("_proj"):
            layer.weight.data = quantize(layer.weight.data, 1, 999)[2]
            layer.register_forward_pre_hook(lambda _, x: quantize(x[0][0], 1, 999)[2][None])
    assert_close(saved.reference, tmp_path, quantization="fp8")
    assert errors(saved.reference, tmp_path).median() > 0.01

    with start(tmp_path, quantization="fp8") as llm:
        llm.save_sharded_state(tmp_path / "saved")
    tensors = load_file(next((tmp_path / "saved").glob("*.safetensors")))
    assert tensors["layers.0.mlp.gate.weight"].dtype == torch.float32
    assert tensors["layers.0.mlp.experts.3.down_proj.weight"].dtype == torch.float8_e4m3fn
    assert_close(saved.reference, tmp_path / "saved")
