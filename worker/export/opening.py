"""Opens saved weights as named tensors, once every file is known to be what was saved."""

from pathlib import Path
from typing import Any

from hotloop.protocol.args import LoadFormat
from hotloop.protocol.errors import CheckpointError
from hotloop.worker.export import manifest, tensorized
from hotloop.worker.export.manifest import Layout, Manifest
from hotloop.worker.tensor_files import Stored, open_file

_SAVED_BY = {"sharded_state": "save_sharded_state", "tensorizer": "save_tensorized_model"}


def open_saved(
    path: Path, load_format: LoadFormat, options: dict[str, Any], layout: Layout
) -> dict[str, Stored]:
    """path: the manifest's."""
    if not path.exists():
        raise CheckpointError(
            f"{path} is missing: load_format={load_format!r} reads only what Hotloop's "
            f"{_SAVED_BY[load_format]} has finished writing"
        )
    saved = manifest.read(path, layout)
    if load_format not in ("auto", saved.format):
        raise CheckpointError(
            f"{path} is of the format {saved.format!r}, not of load_format={load_format!r}"
        )
    _check_names(path, saved, options)
    tensors = {}
    for name, file in saved.files.items():
        manifest.verify(where := path.with_name(name), file)
        handle = tensorized.Reader(where) if saved.format == "tensorizer" else open_file(where)
        for key, entry in file.tensors.items():
            tensors[key] = Stored(key, name, entry.dtype, entry.shape, handle)
    return tensors


def _check_names(path: Path, saved: Manifest, options: dict[str, Any]) -> None:
    """The manifest names the files, so an option that names them too has to agree."""
    if pattern := options.get("pattern"):
        ranked = pattern.replace("{rank}", str(saved.rank))
        named = [ranked.replace("{part}", str(part)) for part in range(len(saved.files))]
    elif uri := options.get("tensorizer_uri"):
        named = [Path(uri).name]
    else:
        return
    if set(named) != saved.files.keys():
        raise CheckpointError(
            f"model_loader_extra_config names {pattern or uri!r}, but {path} lists "
            f"{', '.join(list(saved.files)[:2])}"
        )
