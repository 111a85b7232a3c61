"""Opens saved weights as named tensors, once every file is known to be what was saved."""

import re
from pathlib import Path
from typing import Any

from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import CheckpointError
from hotloop.protocol.extend import manifest_path
from hotloop.protocol.live import some
from hotloop.worker.export import manifest, tensorized
from hotloop.worker.export.manifest import Manifest, Shared
from hotloop.worker.models.base import CausalLM
from hotloop.worker.tensor_files import Stored, open_file

_MANIFEST = re.compile(r"hotloop-rank-(0|[1-9][0-9]*)\.json")
_SAVED_BY = {"sharded_state": "save_sharded_state", "tensorizer": "save_tensorized_model"}


def open_saved(model: CausalLM, config: EngineConfig) -> dict[str, Stored] | None:
    """None if `load_format="auto"` finds an ordinary checkpoint."""
    load_format, folder, options = config.load_format, config.model.folder, config.loader_options
    found = {
        int(named[1]): path
        for path in manifest_path(folder, options).parent.glob("*.json")
        if (named := _MANIFEST.fullmatch(path.name))
    }
    if not found and load_format == "auto":
        return None
    if not found:
        raise CheckpointError(
            f"{manifest_path(folder, options, model.rank)} is missing: load_format={load_format!r} "
            f"reads only what Hotloop's {_SAVED_BY[load_format]} has finished writing"
        )
    # Its own first, so that under the layout that saved them no rank opens another's files.
    order = sorted(found, key=lambda each: (each != model.rank, each))
    manifests = {found[each]: manifest.read(found[each], each) for each in order}
    path, first = next(iter(manifests.items()))
    if load_format not in ("auto", first.format):
        raise CheckpointError(
            f"{path} is of the format {first.format!r}, not of load_format={load_format!r}"
        )
    _check_names(path, first, options)
    for other, saved in manifests.items():
        if (saved.shared, saved.format) != (first.shared, first.format):
            raise CheckpointError(f"{other} and {path} are from different saves")
    if first.shared is None:
        return _open(path, first, None)
    _check_layout(path, first.shared, config)
    return _open_pieces(model, manifests, config.parallel.tensor)


def _check_layout(path: Path, saved: Shared, config: EngineConfig) -> None:
    """The stages may differ, as they only say which rank has a piece."""
    size, whole_experts = saved.tensor_parallel_size, saved.whole_experts
    if size != config.parallel.tensor:
        raise CheckpointError(
            f"{path} was saved with tensor_parallel_size={size}, but this engine has "
            f"{config.parallel.tensor}; use the same size"
        )
    if size > 1 and whole_experts != config.parallel.expert:
        raise CheckpointError(
            f"{path} was saved with enable_expert_parallel={whole_experts}; use the same setting"
        )


def _open_pieces(
    model: CausalLM, manifests: dict[Path, Manifest], tensor: int
) -> dict[str, Stored]:
    """A piece comes from a rank with this one's place in a stage, and a whole tensor from any."""
    wanted = {slot.name: slot for slot in model.slots()}
    tensors: dict[str, Stored] = {}
    for path, saved in manifests.items():
        has = {name for file in saved.files.values() for name in file.tensors} & wanted.keys()
        names = {n for n in has if not wanted[n].cut or saved.rank % tensor == model.rank % tensor}
        tensors |= _open(path, saved, names | {f"{name}_scale" for name in names})
        wanted = {name: slot for name, slot in wanted.items() if name not in names}
    path, first = next(iter(manifests.items()))
    absent = set(range(min(first.world_size, 2**16))) - {each.rank for each in manifests.values()}
    if wanted and absent:
        raise CheckpointError(
            f"{manifest_path(path.parent, {}, min(absent))} is missing, "
            f"and the other ranks did not save {some(list(wanted))}"
        )
    return tensors


def _open(path: Path, saved: Manifest, pieces: set[str] | None) -> dict[str, Stored]:
    """Only the files that hold any of `pieces`, or by default all, whose tensors are then whole."""
    tensors = {}
    for name, file in saved.files.items():
        entries = {k: v for k, v in file.tensors.items() if pieces is None or k in pieces}
        if entries:
            manifest.verify(where := path.with_name(name), file)
            handle = tensorized.Reader(where) if saved.format == "tensorizer" else open_file(where)
        for key, entry in entries.items():
            tensors[key] = Stored(key, name, entry.dtype, entry.shape, handle, pieces is not None)
    return tensors


def _check_names(path: Path, saved: Manifest, options: dict[str, Any]) -> None:
    """The manifest names the files, so an option that names them too has to agree."""
    if pattern := options.get("pattern"):
        ranked = pattern.replace("{rank}", str(saved.rank))
        named = [ranked.replace("{part}", str(part)) for part in range(len(saved.files))]
    elif uri := options.get("tensorizer_uri"):
        named = [tensorized.name_for(Path(uri).name, saved.rank, saved.world_size)]
    else:
        return
    if set(named) != saved.files.keys():
        raise CheckpointError(
            f"model_loader_extra_config names {pattern or uri!r}, but {path} lists "
            f"{', '.join(list(saved.files)[:2])}"
        )
