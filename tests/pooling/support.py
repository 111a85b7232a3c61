"""Tiny random pooling checkpoints, and what transformers makes of the same tokens."""

import json

import numpy as np
import torch
import transformers

from tests.engine.support import random_ids
from tests.support.checkpoints import VOCAB, randomize, tiny_config

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
PROMPTS = [random_ids(length, seed=length) for length in (1, 37, 5, 64, 18, 50)]

_ENCODER = {
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
POOLS = {
    "CLS": lambda x: x[0],
    "LAST": lambda x: x[-1],
    "MEAN": lambda x: x.mean(0),
    "MAX": lambda x: x.max(0),
    "MEAN_SQRT_LEN": lambda x: x.sum(0) / len(x) ** 0.5,
    "WEIGHTED_MEAN": lambda x: np.average(x, 0, np.arange(1, len(x) + 1)),
}


def save(folder, family, head="", **overrides):
    """Returns the folder's path and the model. head: as in AutoModelFor<head>."""
    if family in ("bert", "roberta", "xlm-roberta"):
        positions = {"max_position_embeddings": 64 if family == "bert" else 66}
        config = transformers.AutoConfig.for_model(family, **_ENCODER | positions | overrides)
    else:
        config = tiny_config(family, pad_token_id=0, **overrides)
    kind = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    model = randomize(kind.from_config(config), config.hidden_size)
    model.save_pretrained(folder)
    return str(folder), model


def write_modules(folder, pooling, *later, **files):
    """sentence-transformers' files. later: (kind, config) for each module after the Pooling."""
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (kind, config) in enumerate([("Pooling", pooling), *later], 1):
        modules.append({"path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"})
        (folder / f"{index}_{kind}").mkdir(exist_ok=True)
        files[f"{index}_{kind}/config"] = config
    for name, content in (files | {"modules": modules}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))


@torch.no_grad()
def run(model, ids, **inputs):
    """The logits of a classifier, or the last hidden states of a base model."""
    inputs = {"input_ids": ids} | inputs
    tensors = {name: torch.tensor([x], device=model.device) for name, x in inputs.items()}
    return model(**tensors)[0][0].float().cpu().numpy()


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def encoded(llm, prompts=PROMPTS, params=None, **options):
    return [each.outputs.data for each in llm.encode(prompts, params, use_tqdm=False, **options)]


def assert_close(actual, expected, tolerance=1e-4):
    for ours, theirs in zip(actual, expected, strict=True):
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(ours, theirs, atol=tolerance, rtol=0)
