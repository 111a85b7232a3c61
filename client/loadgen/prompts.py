"""Random prompts of given lengths."""

import re
from typing import Any

import numpy as np

from hotloop.protocol.errors import ConfigError

_COMMON_WORDS = re.findall(
    r" \w+",
    " the of and to in is that for it as was with be by on not he this are or his from at which"
    " but have an had they you were their one all we can her has there been if more when will"
    " would who so no out up into do any your what some my me time than about other only new them"
    " could these two may first then over like our even most made after also did many before must"
    " back way well down should because each just people how too good very make world still own",
)
"""After a space, each is one token in the usual English vocabularies."""


def random_lengths(rng: np.random.Generator, count: int, mean: int, ratio: float) -> list[int]:
    """Uniform from mean * (1 - ratio) to mean * (1 + ratio)."""
    spread = min(int(mean * ratio), mean - 1)
    return rng.integers(mean - spread, mean + spread, count, endpoint=True).tolist()


def random_prompts(
    rng: np.random.Generator, lengths: list[int], prefix_length: int, tokenizer: Any = None
) -> list[str]:
    """Each is one shared prefix and then its own length, in words of one token each.

    With a transformers tokenizer the words are its own, and its special tokens count too.
    """
    words, extra = _COMMON_WORDS, 0
    if tokenizer is not None:
        words = _words_of(tokenizer)
        extra = len(tokenizer.encode(words[0].lstrip())) - 1
    choices = np.array(words, object)
    # Some tokenizers add a space to a text's start, and the others split a word that lacks one.
    first = words[0].lstrip()
    prefix = "".join(rng.choice(choices, prefix_length))
    return [first + prefix + "".join(rng.choice(choices, max(n - 1 - extra, 0))) for n in lengths]


def _words_of(tokenizer: Any) -> list[str]:
    spelled = (re.fullmatch("[Ġ▁]?([a-z]+)", token) for token in tokenizer.get_vocab())
    candidates = sorted({f" {found[1]}" for found in spelled if found}, key=lambda w: (len(w), w))
    texts = ["a", *(f"a{word}" for word in candidates)]
    base, *encoded = tokenizer(texts, add_special_tokens=False)["input_ids"]
    words = [w for w, ids in zip(candidates, encoded, strict=True) if ids[:-1] == base]
    if len(words) < 2:
        raise ConfigError(
            "the tokenizer has too few words to make random prompts; omit --tokenizer"
        )
    return words
