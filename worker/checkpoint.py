"""Finds or downloads a checkpoint, and reads what its JSON files say about the model."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from hotloop.protocol.args import EngineArgs, LoadFormat, is_on_hub
from hotloop.protocol.config import ModelInfo
from hotloop.protocol.errors import CheckpointError, ConfigError, InvalidRequestError
from hotloop.protocol.extend import manifest_path
from hotloop.protocol.media import MediaSpec
from hotloop.protocol.params import SamplingParams
from hotloop.worker import fp8_config, models
from hotloop.worker.models import bert
from hotloop.worker.overrides import overridden
from hotloop.worker.parallel.sharding import check_size
from hotloop.worker.pooling import settings as pooling

INDEX_FILE = "model.safetensors.index.json"
SINGLE_FILE = "model.safetensors"

_MANIFESTS = "hotloop-rank-*.json"
_LOADER_OPTIONS = {
    "sharded_state": ("pattern",),
    "tensorizer": ("tensorizer_uri", "tensorizer_dir"),
}
_SAMPLING_DEFAULTS = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
}


def locate(args: EngineArgs) -> tuple[Path, bool]:
    """The checkpoint's folder, with its JSON files in it, and whether it is from the Hub."""
    folder = Path(os.path.expanduser(args.model))
    if is_on_hub(args.model):
        files = ["config.json", "generation_config.json", INDEX_FILE, _MANIFESTS, *pooling.FILES]
        return download(args, files, quiet=True), True
    if not folder.is_dir():
        raise CheckpointError(f"model={args.model!r} is a file; give the checkpoint's folder")
    if args.revision:
        raise ConfigError(f"revision={args.revision!r} applies to a Hub model, not to a folder")
    return folder, False


def describe(args: EngineArgs, report: Callable[[str], None]) -> ModelInfo:
    check_loader_options(args.load_format, args.model_loader_extra_config or {})
    folder, remote = locate(args)
    hf_config = overridden(read_json(folder / "config.json"), args)
    if hf_config.get("is_causal") is False and hf_config["model_type"] not in bert.FAMILIES:
        problem = "a decoder that is not causal, but bidirectional, is not supported"
        raise CheckpointError(f"config.json: is_causal=false: {problem}")
    models.family_of(hf_config).check_arguments(args)
    shape = models.family_of(hf_config).describe(hf_config)
    fp8_config.check(hf_config.get("quantization_config"))
    check_size(hf_config, args.tensor_parallel_size, args.enable_expert_parallel)
    pools, tasks = pooling.describe(args, folder, hf_config, shape)
    if remote:  # only now that the model is known to run
        files = _weight_files(folder, args)
        files += pooling.weight_files(pools) if files else []
        if not all((folder / file).exists() for file in files):
            report(f"Fetching the weights of {args.model}")
            folder = download(args, files)

    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    eos, usual = _eos_ids(generation, path.name), _eos_ids(hf_config, "config.json")
    eos += usual if not eos or "eos_token_id" in (args.hf_overrides or {}) else []
    dtype = hf_config.get("dtype") or hf_config.get("torch_dtype")
    return ModelInfo(
        name=args.model,
        tasks=tasks if pools else models.family_of(hf_config).tasks,
        pooling=pools,
        folder=str(folder.absolute()),
        is_from_hub=remote,
        hf_config=hf_config,
        vocab_size=shape.vocab_size,
        num_layers=shape.num_layers,
        why_eager=models.family_of(hf_config).why_eager(hf_config),
        max_positions=shape.max_positions,
        usual_context=shape.usual_context,
        windows=shape.windows,
        kv_sources=shape.kv_sources,
        dtype=dtype if isinstance(dtype, str) else None,
        eos_token_ids=tuple(dict.fromkeys(t for t in eos if 0 <= t < shape.vocab_size)),
        sampling_defaults=_sampling_defaults(generation),
        media=_media(models.family_of(hf_config).describe_media(hf_config), folder, args, remote),
    )


def _media(
    spec: MediaSpec | None, folder: Path, args: EngineArgs, remote: bool
) -> MediaSpec | None:
    if spec is None:
        return None
    if remote and spec.files:
        folder = download(args, list(spec.files), quiet=True)
    files = {name: read_json(folder / name) for name in spec.files if (folder / name).exists()}
    longest = args.max_model_len if 0 in spec.shape and args.max_model_len != -1 else None
    return replace(spec, files=files, most_rows=min(spec.most_rows, longest or spec.most_rows))


def json_files(model: ModelInfo, dtype: str) -> dict[str, bytes]:
    """Files from which `describe` gives this model again, without its `hf_overrides`."""
    config = {k: v for k, v in model.hf_config.items() if k != "torch_dtype"} | {"dtype": dtype}
    config.pop(models.WRAPPED, None)
    theirs = {ours: name for name, ours in _SAMPLING_DEFAULTS.items()}
    generation = {theirs[name]: value for name, value in model.sampling_defaults.items()}
    generation["eos_token_id"] = list(model.eos_token_ids)
    files = {"config.json": config, "generation_config.json": generation}
    files |= model.media.files if model.media else {}
    return {name: json.dumps(each, indent=2).encode() + b"\n" for name, each in files.items()}


def check_loader_options(load_format: LoadFormat, options: dict[str, Any]) -> None:
    known = _LOADER_OPTIONS.get(load_format, ())
    for key, value in options.items():
        if key not in known:
            problem = f"is not an option of load_format={load_format!r}, which has "
            problem += " and ".join(known) or "none"
        elif not isinstance(value, str) or not value:
            problem = f"must be text, got {value!r}"
        elif "://" in value:
            problem = f"must be a local path, got {value!r}"
        elif len(options) > 1:
            problem = f"cannot be given with {min(options.keys() - {key})!r}"
        else:
            continue
        raise ConfigError(f"model_loader_extra_config: {key!r} {problem}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        # From bytes, json detects a BOM and UTF-16.
        content = json.loads(path.read_bytes(), parse_int=_integer)
        msgspec.msgpack.encode(content)  # it goes to the clients, which a lone surrogate cannot
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def _integer(digits: str) -> int | float:
    """Some files say "no limit" with 31 digits, and messages hold only 64 bits."""
    return int(digits) if abs(float(digits)) < 2**63 else float(digits)


def read_index(folder: Path) -> dict[str, str] | None:
    """Which file holds each tensor of a sharded checkpoint; None if there is no index."""
    path = folder / INDEX_FILE
    if not path.exists():
        return None
    index = read_json(path).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(file, str) for file in index.values()):
        raise CheckpointError(f"{path} needs a weight_map from tensor names to file names")
    for file in index.values():
        if os.path.isabs(file) or ".." in Path(file).parts:
            raise CheckpointError(f"{path} names {file!r}, which is outside the checkpoint")
    return index


def _weight_files(folder: Path, args: EngineArgs) -> list[str]:
    """Those of a Hub model's files that loading will read."""
    saved = manifest_path(folder, args.model_loader_extra_config or {})
    if args.load_format == "dummy" or saved.parent != folder:
        return []
    if args.load_format != "safetensors" and saved.exists():
        ranks = [read_json(path).get("files") for path in sorted(folder.glob(_MANIFESTS))]
        return [file for files in ranks if isinstance(files, dict) for file in files]
    if args.load_format not in ("auto", "safetensors"):
        return []
    index = read_index(folder)
    return sorted(set(index.values())) if index else [SINGLE_FILE]


def download(args: EngineArgs, files: list[str], quiet: bool = False) -> Path:
    """Fetch those of `files` that the repository has, or find them in the Hub's local cache."""
    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class Hidden(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            options["disable"] = True
            super().__init__(*args, **options)

    try:
        bars: Any = Hidden if quiet else None
        return Path(
            snapshot_download(
                args.model, revision=args.revision, allow_patterns=files, tqdm_class=bars
            )
        )
    except Exception as error:  # the Hub's client raises its HTTP library's errors as well
        raise CheckpointError(
            f"model={args.model!r} is not a folder, and fetching it from the Hugging Face Hub "
            f"failed: {error}"
        ) from None


def _eos_ids(config: dict[str, Any], file: str) -> list[int]:
    value = config.get("eos_token_id")
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(token, int) for token in ids):
        raise CheckpointError(f"{file}: eos_token_id must be an id or a list of ids, got {value!r}")
    return ids


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {
        ours: generation[theirs]
        for theirs, ours in _SAMPLING_DEFAULTS.items()
        if generation.get(theirs) is not None
    }
    try:
        SamplingParams(**defaults)
    except InvalidRequestError as error:
        raise CheckpointError(f"generation_config.json: {error}") from None
    return defaults
