"""FP8 weights and KV, against transformers with the same values rounded to FP8."""

import pytest
import torch
from transformers import DynamicCache

from hotloop import CheckpointError
from tests.engine.support import generate, load_reference, logits_of, random_ids, start
from tests.worker.support import Checkpoint

FP8 = torch.float8_e4m3fn
PROMPT = random_ids(60)
# Neither size is a multiple of the 128 channels in a block.
SIZES = {"hidden_size": 192, "intermediate_size": 320, "num_hidden_layers": 1}
FLOAT8 = {"config_groups": {"group_0": {"weights": {"type": "float", "num_bits": 8}}}}


def quantize(x, rows, columns):
    """FP8 values, a scale for each tile of rows x columns, and what the two stand for."""
    strips = x.split(rows)
    scales = torch.tensor(
        [[tile.abs().max() / 448 for tile in s.split(columns, 1)] for s in strips]
    )
    spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
    spread = spread[: x.shape[0], : x.shape[1]]
    values = (x / spread).clamp(-448, 448).to(FP8)
    return values, scales, values.float() * spread


def round_layers(saved, tile=(1, 999), ignored="no layer"):
    """Round the reference's weights and their inputs. Yields each name, values and scales."""
    for name, layer in saved.reference.named_modules():
        if name.endswith("_proj") and ignored not in name:
            values, scales, layer.weight.data = quantize(layer.weight.data, *tile)
            layer.register_forward_pre_hook(lambda _, x: quantize(x[0][0], 1, 999)[2][None])
            yield name, values, scales


def errors(reference, model, **arguments):
    with start(model, max_num_batched_tokens=16, **arguments) as llm:
        (output,) = generate(llm, [PROMPT], 1, prompt_logprobs=0)
    ours = [
        at[token].logprob for at, token in zip(output.prompt_logprobs[1:], PROMPT[1:], strict=True)
    ]
    expected = logits_of(reference, PROMPT[:-1]).log_softmax(1)[range(len(ours)), PROMPT[1:]]
    return (torch.tensor(ours) - expected).abs()


def assert_close(reference, model, **arguments):
    """A value near a rounding boundary may fall on either side, so a few positions can differ."""
    found = errors(reference, model, **arguments)
    assert found.median() < 1e-3 and found.max() < 0.1


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_quantizing_at_load_scales_each_channel_and_each_token(family, tmp_path):
    saved = Checkpoint(tmp_path, family, **SIZES)
    assert len(list(round_layers(saved))) == 7
    assert_close(saved.reference, tmp_path, quantization="fp8")
    assert errors(saved.reference, tmp_path).median() > 0.01


def test_quantizing_at_load_shrinks_gpt2_and_stays_near_it(tmp_path):
    saved = Checkpoint(tmp_path, "gpt2")
    assert 1e-3 < errors(saved.reference, tmp_path, quantization="fp8").mean() < 0.15
    with start(tmp_path) as plain, start(tmp_path, quantization="fp8") as small:
        assert small.config.memory.weights < 0.6 * plain.config.memory.weights


@pytest.mark.parametrize(
    ("config", "tile", "suffix", "shape", "ignored"),
    [
        ({"quant_method": "fp8"}, (999, 999), "scale", (), "no layer"),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, (999, 999), "scale", (1,), "mlp"),
        ({"quant_method": "fbgemm_fp8"}, (1, 999), "scale", (-1, 1), "self_attn"),
        ({"quant_method": "compressed-tensors", **FLOAT8}, (1, 999), "scale", (-1,), "down_proj"),
        ({"quant_method": "compressed-tensors", **FLOAT8}, (128, 128), "scale", None, "o_proj"),
        ({"quant_method": "fp8"}, (128, 128), "scale_inv", None, "no layer"),
        ({"quant_algo": "fp8_pb_wo"}, (128, 128), "scale", "four axes", "no layer"),
    ],
)
def test_published_layouts_equal_their_dequantized_weights(
    config, tile, suffix, shape, ignored, tmp_path
):
    saved = Checkpoint(tmp_path, **SIZES)
    saved.config["quantization_config"] = config
    for name, values, scales in round_layers(saved, tile, ignored):
        saved.tensors[f"{name}.weight"] = values
        sizes = {None: scales.shape, "four axes": (len(scales), 1, -1, 1)}.get(shape, shape)
        saved.tensors[f"{name}.weight_{suffix}"] = scales.view(sizes)
        if name.endswith("k_proj"):
            saved.tensors[f"{name}.output_scale"] = torch.ones(())
        saved.tensors[f"{name}.input_scale"] = torch.ones(())
    assert_close(saved.reference, saved.save())
    assert_close(saved.reference, tmp_path, quantization="fp8")


def test_quantization_is_honoured_if_only_the_config_claims_fp8(tmp_path):
    saved = Checkpoint(tmp_path, **SIZES)
    saved.config["quantization_config"] = {"quant_method": "compressed-tensors"}
    list(round_layers(saved))
    assert_close(saved.reference, saved.save(), quantization="fp8")


@pytest.mark.parametrize(
    "scales", [None, torch.ones(3, 3), torch.ones(192, 3), torch.ones(2, 2, dtype=torch.uint8)]
)
def test_missing_or_unusual_scales_are_named(scales, tmp_path):
    saved, name = Checkpoint(tmp_path, **SIZES), "layers.0.self_attn.o_proj.weight"
    saved.tensors[f"model.{name}"] = torch.zeros(192, 192, dtype=FP8)
    if scales is not None:
        saved.tensors[f"model.{name}_scale"] = scales
    with pytest.raises(CheckpointError, match=f"{name}_scale"):
        start(saved.save())


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "gptq", "bits": 4},
        {"load_in_8bit": True},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        {
            "quant_method": "compressed-tensors",
            "config_groups": {"g": {"weights": {"num_bits": 4}}},
        },
    ],
)
def test_other_quantized_formats_are_refused(config, load_format, tiny_llama):
    with pytest.raises(CheckpointError, match="only FP8 ones are supported"):
        start(tiny_llama, load_format=load_format, hf_overrides={"quantization_config": config})


def test_an_fp8_cache_rounds_keys_and_values_and_holds_more_tokens(tiny_llama, monkeypatch):
    update = DynamicCache.update

    def rounded(cache, keys, values, *rest, **options):
        return update(cache, keys.to(FP8).float(), values.to(FP8).float(), *rest, **options)

    monkeypatch.setattr(DynamicCache, "update", rounded)
    reference = load_reference(tiny_llama)
    assert_close(reference, tiny_llama, kv_cache_dtype="fp8")
    assert errors(reference, tiny_llama).median() > 0.01
    size = {"kv_cache_memory_bytes": 2**20, "dtype": "bfloat16"}
    with start(tiny_llama, **size) as plain, start(tiny_llama, kv_cache_dtype="fp8", **size) as fp8:
        assert fp8.config.num_blocks == 2 * plain.config.num_blocks
