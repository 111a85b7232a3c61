"""Opens a checkpoint for a model that is already running, and sees that it is the same model."""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from hotloop.protocol import extend
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import CheckpointError
from hotloop.protocol.live import Source
from hotloop.worker import checkpoint, loading, weights
from hotloop.worker.live.sameness import check_same
from hotloop.worker.models.base import CausalLM

_WEIGHT_FILES = (".safetensors", ".safetensors.index.json", ".tensors")


def arguments_for(source: Source, args: EngineArgs) -> EngineArgs:
    """Raises for a format or options that start-up would refuse."""
    checkpoint.check_loader_options(source.load_format, source.loader_options)
    options = source.loader_options or None
    return dataclasses.replace(
        args, load_format=source.load_format, model_loader_extra_config=options
    )


def open_source(
    source: Source, model: CausalLM, config: EngineConfig, args: EngineArgs
) -> tuple[Callable[[], None], str]:
    """Returns the function that fills the model, and the files' stamp. Writes nothing."""
    args, folder = arguments_for(source, args), Path(source.folder)
    if source.load_format == "dummy":
        return partial(weights.draw_weights, model), "dummy"
    if not os.path.isdir(folder):  # `Path.is_dir` raises for a name that is too long
        raise CheckpointError(f"{source.folder} is not a folder")
    if source.folder == config.model.folder and config.model.is_from_hub:
        # An engine that began with dummy weights has not fetched the real ones.
        checkpoint.describe(dataclasses.replace(args, revision=folder.name), lambda text: None)
    elif (folder / "config.json").exists():
        args = dataclasses.replace(args, model=source.folder, revision=None)
        check_same(checkpoint.describe(args, lambda text: None).hf_config, config, source.folder)
    stamp = _stamp(source)
    config = msgspec.structs.replace(
        config,
        model=msgspec.structs.replace(config.model, folder=source.folder),
        load_format=source.load_format,
        loader_options=source.loader_options,
    )
    return weights.plan_weights(model, loading.open_source(model, config) or {}), stamp


def _stamp(source: Source) -> str:
    """Tools can preserve a file's size and modification time, but not its change time."""
    files = [path for path in Path(source.folder).iterdir() if path.name.endswith(_WEIGHT_FILES)]
    files.append(extend.manifest_path(source.folder, source.loader_options))
    found = {str(path): path.stat() for path in sorted(files) if path.exists()}
    facts = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in found.items()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()
