"""Finds a drafter's checkpoint, checks it against the target, and builds it."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import torch

from hotloop.protocol.args import DraftMethod, EngineArgs, SpeculativeConfig
from hotloop.protocol.config import DrafterInfo, EngineConfig, ModelInfo
from hotloop.protocol.errors import CheckpointError, ConfigError
from hotloop.protocol.extend import manifest_path
from hotloop.worker import arena, checkpoint, fp8, loading, models, weights
from hotloop.worker.device import model_dtype
from hotloop.worker.models import aliases
from hotloop.worker.models.base import CausalLM
from hotloop.worker.speculation.models import files
from hotloop.worker.speculation.models.base import DraftModel, Source, Tensors
from hotloop.worker.speculation.models.draft_model import SmallModel
from hotloop.worker.speculation.models.eagle import EMBEDDING, Eagle
from hotloop.worker.speculation.models.eagle3 import Eagle3
from hotloop.worker.speculation.models.medusa import Medusa
from hotloop.worker.speculation.models.mlp_speculator import MLPSpeculator
from hotloop.worker.speculation.models.mtp import MultiTokenPredictor
from hotloop.worker.speculation.models.vocabulary import Vocabulary
from hotloop.worker.tensor_files import Stored

METHODS: dict[DraftMethod, Callable[[Source], DraftModel]] = {
    "draft_model": SmallModel,
    "eagle": Eagle,
    "eagle3": Eagle3,
    "mtp": MultiTokenPredictor,
    "medusa": Medusa,
    "mlp_speculator": MLPSpeculator,
}
_COMPARED_ROWS = 4096


def describe_drafter(
    args: EngineArgs, target: ModelInfo, report: Callable[[str], None]
) -> DrafterInfo:
    """Refuses a drafter that does not fit its target, before either takes any memory."""
    options = args.speculative_config
    assert options
    method = _stated_method(options, target)
    if method == "ngram":
        return DrafterInfo(method)
    name, dummy = options.model or target.name, args.load_format == "dummy"
    saved = manifest_path(target.folder, args.model_loader_extra_config or {})
    if not options.model and not dummy and saved.exists():
        raise ConfigError(
            "speculative_config: a model that an engine saved has no prediction layer; "
            "give the published checkpoint as model"
        )
    with _naming(name):
        folder, hf_config = Path(target.folder), target.hf_config
        if options.model:
            own = dataclasses.replace(args, model=name, revision=options.revision)
            folder, remote = checkpoint.locate(own)
            hf_config = checkpoint.read_json(folder / "config.json")
            if remote and not dummy:
                folder = files.fetch(own, folder, report)
        tensors = {} if dummy else files.read_tensors(folder, args.load_format)
        found = _recognize(hf_config, tensors)
        if method and found and method != found:
            raise ConfigError(f"it is a checkpoint for method={found!r}, not {method!r}")
        method = method or found or "draft_model"
        why_eager = ""
        if method == "draft_model":
            code = "auto" if args.model_impl == "transformers" else args.model_impl
            hf_config = models.choose_code(hf_config, code)
            why_eager = models.family_of(hf_config).why_eager(hf_config)
        outline = models.family_of(target.hf_config)(target.hf_config, range(0), 1)
        METHODS[method](Source(hf_config, tensors, outline, options.num_speculative_tokens, 1))
    return DrafterInfo(method, str(folder.absolute()), hf_config, why_eager)


def load_drafter(
    config: EngineConfig, target: CausalLM, arenas: arena.Arenas
) -> tuple[DraftModel, int]:
    """Returns the model and the bytes that it adds to the target's."""
    info, options = config.model.drafter, config.speculation
    assert info and options
    dummy, drafts = config.load_format == "dummy", options.num_speculative_tokens
    with _naming(options.model or config.model.name):
        tensors = {} if dummy else files.read_tensors(Path(info.folder), config.load_format)
        if info.method in ("eagle", "eagle3") and _copies(tensors.get(EMBEDDING), target):
            del tensors[EMBEDDING]
        source = Source(info.hf_config, tensors, target, drafts, config.max_model_len)
        model = METHODS[info.method](source)
        tensors = aliases.resolve(model, tensors)
        described = msgspec.structs.replace(config.model, hf_config=info.hf_config)
        own = msgspec.structs.replace(config, model=described)
        fp8.convert_layers(model.layers, own, None if dummy else tensors)
        size = arena.materialize(model, model_dtype(config), arenas, "kept")
        loading.prepare(model, config)
        for module in model.modules():
            if isinstance(module, Vocabulary):
                module.fill()
        if dummy:
            weights.draw_slots(model.slots())
        else:
            model.load(tensors)
    return model, size


def _stated_method(options: SpeculativeConfig, target: ModelInfo) -> DraftMethod | None:
    """The method, unless only the checkpoint can tell. Refuses options that it would not use."""
    method, model = options.method, options.model
    lookup = {"min": options.prompt_lookup_min, "max": options.prompt_lookup_max}
    if model and not options.checkpoint and method in (None, "ngram"):
        method, model = "ngram", None
    elif not method and not model and target.hf_config.get("num_nextn_predict_layers"):
        method = "mtp"

    problem = None
    if not model and method not in ("ngram", "mtp"):
        problem = f"method={method!r} needs a model" if method else "give a method or a model"
    elif model and method == "ngram":
        problem = f"method='ngram' uses no model, got {model!r}"
    elif options.revision and not model:
        problem = f"revision={options.revision!r} needs a model"
    elif method != "ngram" and (given := [end for end, size in lookup.items() if size]):
        problem = f"prompt_lookup_{given[0]}={lookup[given[0]]} needs method='ngram'"
    elif lookup["min"] and lookup["max"] and lookup["min"] > lookup["max"]:
        problem = "prompt_lookup_min={min} is more than prompt_lookup_max={max}".format(**lookup)
    if problem:
        raise ConfigError(f"speculative_config: {problem}")
    return method


def _recognize(hf_config: dict[str, Any], tensors: Tensors) -> DraftMethod | None:
    """None for a language model. The config.json of an EAGLE may look like one's."""
    keys = ("model_type", "speculators_model_type", "architectures")
    kind = str([hf_config.get(key) for key in keys]).lower()
    if "mlp_speculator" in kind:
        return "mlp_speculator"
    if "medusa" in kind or "medusa_num_heads" in hf_config:
        return "medusa"
    if "eagle3" in kind or any(name.endswith(".hidden_norm.weight") for name in tensors):
        return "eagle3"
    if "eagle" in kind or "fc.weight" in tensors:
        return "eagle"
    return "eagle3" if "draft_vocab_size" in hf_config else None


def _copies(stored: Stored | None, target: CausalLM) -> bool:
    """Whether an embedding is the target's, but for rounding to another 16-bit type."""
    if stored is None or stored.shape != target.whole.embedding.weight.shape:
        return False
    # Looking up gives every rank all of the rows, so they reach the same verdict.
    ids = torch.arange(stored.shape[0], device=target.embedding.weight.device).int()
    ours = map(target.embedding, ids.split(_COMPARED_ROWS))
    parts = zip(stored.read().split(_COMPARED_ROWS), ours, strict=True)
    return all(torch.allclose(a.to(b), b, rtol=2**-6, atol=1e-6) for a, b in parts)


@contextlib.contextmanager
def _naming(drafter: str) -> Iterator[None]:
    """Errors speak of config.json and the checkpoint, and there are two of each."""
    try:
        yield
    except (CheckpointError, ConfigError) as error:
        raise type(error)(f"speculative_config: the drafter {drafter!r}: {error}") from None
