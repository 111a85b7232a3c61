"""Adapters, drafters and FP8 on a model that is split both ways."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from hotloop import ConfigError
from tests.drafters.layouts import METHODS, make
from tests.drafters.support import assert_drafts, run, watching
from tests.engine.support import assert_greedy, generate, logits_of, random_ids, start
from tests.lora.support import EVERYTHING, Shelf
from tests.parallel.support import split, triton_ranks
from tests.support.checkpoints import save_tiny
from tests.support.triton_device import ON_GPU
from tests.worker.support import Checkpoint
from tests.worker.test_fp8 import quantize

PROMPT = random_ids(60)


@pytest.mark.parametrize(
    ("family", "tensor", "stages"), [("mistral", 2, 2), ("qwen2", 4, 1), ("gpt2", 2, 2)]
)
def test_adapters_equal_peft(family, tensor, stages, tmp_path):
    shelf = Shelf(save_tiny(tmp_path / "model", family, vocab_size=323), tmp_path)
    if family == "gpt2":
        targets = ["c_attn", "c_proj", "c_fc", "wte", "wpe", "lm_head"]
        whole = shelf.save(target_modules=targets, fan_in_fan_out=True)
    else:
        whole = shelf.save(target_modules=EVERYTHING)
    part = shelf.save(target_modules=["c_attn", "v_proj"], layers_to_transform=[1], r=16)
    options = {"enable_lora": True, "max_loras": 2, "max_num_batched_tokens": 32}
    with split(shelf.model, tensor, stages, **options) as llm:
        assert llm.add_lora(whole) and llm.add_lora(part)
        shelf.check(llm, [whole, None, part, whole], prompt_logprobs=3)
        shelf.check(llm, [None, part, whole])


def test_an_adapter_that_only_one_rank_can_fault_is_refused(tiny_llama, tmp_path):
    shelf = Shelf(tiny_llama, tmp_path)
    good, bad = (shelf.save(target_modules=["lm_head"]) for _ in range(2))
    tensors = load_file(path := f"{bad.lora_path}/adapter_model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    tensors["base_model.model.lm_head.base_layer.weight"][-1] += 1
    save_file(tensors, path)
    with split(tiny_llama, enable_lora=True) as llm:
        with pytest.raises(ValueError, match="differs from the model's own"):
            llm.add_lora(bad)
        shelf.check(llm, [good, None])


@pytest.mark.parametrize("layout", [*METHODS, "eagle-qwen2"])
def test_drafts_equal_the_reference_and_change_nothing(layout, tmp_path):
    pair = make(layout)
    arguments, temperatures = pair.save(tmp_path), (50, 0, 4)
    prompts = [random_ids(length, seed=length) for length in (30, 5, 12)]
    with watching() as proposals, split(**arguments, max_num_batched_tokens=24) as llm:
        tokens = run(llm, prompts, temperatures, 7)
        outputs = generate(llm, prompts[:1], 4, logprobs=3)
    assert_drafts(pair, proposals)
    assert_greedy(pair.target, outputs)
    with start(arguments["model"]) as llm:
        assert tokens == run(llm, prompts, temperatures, 7)


def round_as_two_ranks_do(saved, tile, published):
    """Each rank scales its own half of a summed product's inputs. Returns the stored tensors."""
    tensors = {}
    for name, layer in saved.reference.named_modules():
        if not name.endswith("_proj"):
            continue
        weight = layer.weight.data
        inputs = weight.shape[1] // (2 if name.endswith(("o_proj", "down_proj")) else 1)
        values, scales, layer.weight.data = quantize(weight, *(tile if published else (1, inputs)))
        layer.register_forward_pre_hook(lambda _, x, n=inputs: quantize(x[0][0], 1, n)[2][None])
        tensors |= {f"{name}.weight": values, f"{name}.weight_scale": scales}
    return tensors


@pytest.mark.parametrize("tile", [None, (1, 999), (999, 999), (128, 128)], ids=str)
def test_fp8_equals_its_dequantized_weights_and_survives_a_save(tile, tmp_path):
    """A rank's 64 rows of k_proj are half a block, which does no harm."""
    saved = Checkpoint(tmp_path / "model", hidden_size=256, intermediate_size=512)
    tensors = round_as_two_ranks_do(saved, tile, published=bool(tile))
    if tile:
        saved.tensors |= tensors
        saved.config["quantization_config"] = {"quant_method": "fp8"}

    def logprobs(llm):
        positions = generate(llm, [PROMPT[:24]], 1, prompt_logprobs=0)[0].prompt_logprobs[1:]
        return torch.tensor([at[t].logprob for at, t in zip(positions, PROMPT[1:], strict=False)])

    with split(saved.save(), quantization=None if tile else "fp8") as llm:
        ours = logprobs(llm)
        llm.save_sharded_state(tmp_path / "saved")
    expected = logits_of(saved.reference, PROMPT[:23]).log_softmax(1)[range(23), PROMPT[1:24]]
    errors = (ours - expected).abs()
    # A value near a rounding boundary may fall on either side, and then moves later positions.
    assert (errors < 1e-4).sum() >= 3 and errors.max() < 0.15
    with split(tmp_path / "saved") as llm:
        assert logprobs(llm).equal(ours)


def test_a_split_that_cuts_a_block_of_scales_is_refused(tmp_path):
    saved = Checkpoint(tmp_path, hidden_size=256, intermediate_size=384, num_hidden_layers=1)
    saved.tensors |= round_as_two_ranks_do(saved, (128, 128), published=True)
    problem = r"tensor_parallel_size=2 would cut a block .*down_proj.* a size that divides 3"
    with pytest.raises(ConfigError, match=problem), split(saved.save(), 2, 1):
        pass


@pytest.mark.skipif(ON_GPU, reason="tests/gpu runs the real thing")
@pytest.mark.slow
def test_graphs_replay_the_collectives_on_the_triton_path(tmp_path):
    model = save_tiny(tmp_path / "model", "llama-biased", num_hidden_layers=1, vocab_size=323)
    shelf = Shelf(model, tmp_path)
    adapter = shelf.save(target_modules=EVERYTHING)
    options = {"enable_lora": True, "max_num_batched_tokens": 16, "max_num_seqs": 2}
    with triton_ranks(2, (1, 16)) as graphs, split(model, 2, 1, **options) as llm:
        shelf.check(llm, [adapter], [PROMPT[:7]], max_tokens=2)
        (scored,) = shelf.check(llm, [None], [PROMPT[:7]], max_tokens=2)
        (plain,) = generate(llm, [PROMPT[:7]], 2)
    assert plain.outputs[0].token_ids == scored.outputs[0].token_ids
    assert sum(graph.replays > 0 for graph in graphs.values()) >= 5
