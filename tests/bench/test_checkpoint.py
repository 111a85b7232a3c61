"""The generated checkpoints are ones that transformers reads."""

import shutil

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench import checkpoint
from bench.shape import Shape


def test_the_tokenizer_covers_the_vocabulary_and_any_text(tmp_path):
    checkpoint.write_tokenizer(Shape.load("smollm2-135m"), tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    assert sorted(tokenizer.get_vocab().values()) == list(range(49_152))
    assert tokenizer.eos_token_id == 2
    text = "plain words, café, 丁七, 🙂"
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert len(ids) < len(text.encode())
    assert any("\ufffd" in tokenizer.decode([token]) for token in range(300, 2000))


def test_the_shards_hold_every_weight_in_the_range_of_dummy_weights(tiny_llama, tmp_path):
    shape = Shape.load(tiny_llama)
    shutil.copy(shape.folder / "config.json", tmp_path)
    shards = checkpoint.write_weights(shape, tmp_path, shard_bytes=100_000)
    model, problems = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert len(shards) > 1
    assert not any(problems.values())
    weights = torch.cat([weight.detach().flatten() for weight in model.parameters()])
    assert -1e-3 <= weights.min() < -0.99e-3 and 0.99e-3 < weights.max() <= 1e-3
