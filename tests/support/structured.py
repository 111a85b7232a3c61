"""A small tokenizer for tiny models, and requests for structured output."""

import json
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hotloop import SamplingParams, StructuredOutputsParams

SPECIAL = ["<|call|>", "<|other_end|>", "<|end|>"]
CALL, OTHER_END, END = range(3)
_MERGES = ['{ "', '" :', '" ,', '" }', '": "', "Ġ Ġ", "Ċ Ċ", "a b", "ab c", "1 2", "} ,", "Ã ©"]


def save_tokenizer(folder):
    """A byte-level BPE with fewer tokens than a tiny model has rows."""
    merges = [tuple(merge.split()) for merge in _MERGES]
    tokens = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[END]}
    Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def held_to(structure, **params):
    """`SamplingParams` with the `StructuredOutputsParams` whose arguments are in `structure`."""
    structured = StructuredOutputsParams(**structure)
    return SamplingParams(structured_outputs=structured, **{"max_tokens": 200, "seed": 0} | params)
