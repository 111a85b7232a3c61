"""Random checkpoints of any shape on disk: a tokenizer, and weights that are quick to write."""

import json
import math
import os
import random
import string
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from bench.shape import WEIGHT_RANGE, Shape

SHARD_BYTES = 5 * 10**9
CHUNK_BYTES = 2**24
END_OF_TEXT = "<|end|>"

Sizes = dict[str, tuple[int, ...]]


def write_tokenizer(shape: Shape, folder: Path) -> None:
    """Write a byte-level BPE with a token for every row of the embedding."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    if shape.vocab <= len(alphabet):
        raise ValueError(f"a byte-level tokenizer needs over 256 tokens, not {shape.vocab}")
    merges: dict[str, tuple[str, str]] = {}
    for left, right in _random_merges():
        if len(alphabet) + len(merges) + 1 == shape.vocab:
            break
        merges[left + right] = (left, right)
    tokens, eos = [*alphabet, *merges], shape.config.get("eos_token_id")
    tokens.insert(eos if isinstance(eos, int) else len(tokens), END_OF_TEXT)
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocab, list(merges.values())))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END_OF_TEXT])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _random_merges() -> Iterator[tuple[str, str]]:
    """Merges that spell random words byte by byte, so that some tokens end inside a character."""
    rng = random.Random(0)
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    chinese = [chr(code) for code in range(0x4E00, 0x5600)]
    while True:
        if rng.random() < 0.05:
            word = "".join(rng.choices(chinese, k=rng.randint(1, 2)))
        else:
            word = rng.choice(["", " "]) + "".join(
                rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))
            )
        spelling = to_bytes.pre_tokenize_str(word)[0][0]
        for end in range(1, len(spelling)):
            yield spelling[:end], spelling[end]


def write_weights(shape: Shape, folder: Path, shard_bytes: int = SHARD_BYTES) -> list[Path]:
    """Write bfloat16 safetensors shards and their index; return the shards."""
    shards: list[Sizes] = [{}]
    for name, size in shape.tensors().items():
        if shards[-1] and sum(map(_bytes, shards[-1].values())) + _bytes(size) > shard_bytes:
            shards.append({})
        shards[-1][name] = size
    chunk = _random_chunk(0)
    paths = []
    index: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        paths.append(folder / f"model-{number:05}-of-{len(shards):05}.safetensors")
        index |= dict.fromkeys(shard, paths[-1].name)
        _write_shard(paths[-1], shard, chunk)
    metadata = {"total_size": sum(map(_bytes, shape.tensors().values()))}
    (folder / "model.safetensors.index.json").write_text(
        json.dumps({"metadata": metadata, "weight_map": index})
    )
    return paths


def write_adapter(shape: Shape, folder: Path, rank: int, seed: int) -> None:
    """Write a LoRA adapter for every matrix of every layer, or for attention beside experts."""
    sizes: Sizes = {}
    targets = set()
    for name, size in shape.tensors().items():
        adaptable = ".self_attn." in name or not shape.experts
        if ".layers." in name and len(size) == 2 and adaptable:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            sizes[f"{module}.lora_A.weight"] = (rank, size[1])
            sizes[f"{module}.lora_B.weight"] = (size[0], rank)
            targets.add(module.rpartition(".")[2])
    folder.mkdir()
    _write_shard(folder / "adapter_model.safetensors", sizes, _random_chunk(seed))
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": sorted(targets)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def _random_chunk(seed: int) -> bytes:
    values = np.random.default_rng(seed).uniform(-WEIGHT_RANGE, WEIGHT_RANGE, CHUNK_BYTES // 2)
    # A bfloat16 is the upper half of a float32.
    return (values.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()


def _bytes(size: tuple[int, ...]) -> int:
    return 2 * math.prod(size)


def _write_shard(path: Path, sizes: Sizes, chunk: bytes) -> None:
    """The data is one random chunk over and over: drawing every weight would take minutes."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, size in sizes.items():
        start, end = end, end + _bytes(size)
        header[name] = {"dtype": "BF16", "shape": size, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for offset in range(0, end, len(chunk)):
            file.write(chunk[: end - offset])


def evict(paths: list[Path]) -> None:
    """Drop the files from the page cache. On a file system in memory, that does nothing."""
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())  # The kernel keeps pages that it has yet to write.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_seconds(paths: list[Path]) -> float:
    """The time that one thread takes to read the files from start to end."""
    buffer, start = bytearray(CHUNK_BYTES), time.perf_counter()
    for path in paths:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return time.perf_counter() - start
