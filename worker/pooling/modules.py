"""Reads a checkpoint's sentence-transformers files, and refuses what they ask for in vain."""

from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec

from hotloop.protocol.errors import CheckpointError
from hotloop.protocol.pooling import Dense, Mode
from hotloop.worker.models.base import Size

T = TypeVar("T")

MODULES = "modules.json"
_PROMPTS = "config_sentence_transformers.json"
FILES = (MODULES, _PROMPTS, "[0-9]_*/config.json")

# Each mode by its name, and by the flag that older checkpoints set.
_MODES: dict[Mode, tuple[str, str]] = {
    "CLS": ("cls", "cls_token"),
    "MAX": ("max", "max_tokens"),
    "MEAN": ("mean", "mean_tokens"),
    "MEAN_SQRT_LEN": ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    "WEIGHTED_MEAN": ("weightedmean", "weightedmean_tokens"),
    "LAST": ("lasttoken", "lasttoken"),
}
_ORDER = "a Transformer, then a Pooling, any number of Dense, and a Normalize"


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _OfSentence(msgspec.Struct, kw_only=True):
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class _Dense(_OfSentence):
    out_features: Size
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: bool = False


class Prompts(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: Size | None = None


def read(path: Path, kind: type[T], otherwise: T | None = None) -> T:
    try:
        if otherwise is not None and not path.exists():
            return otherwise
        return msgspec.json.decode(path.read_bytes().removeprefix(b"\xef\xbb\xbf"), type=kind)
    except (OSError, ValueError, msgspec.DecodeError, RecursionError) as error:
        raise CheckpointError(f"cannot use {path}: {error}") from None


def read_prompts(folder: Path) -> Prompts:
    found = read(folder / _PROMPTS, Prompts, Prompts())
    if (name := found.default_prompt_name) is not None and name not in found.prompts:
        raise CheckpointError(f"{_PROMPTS}: default_prompt_name {name!r} is not among its prompts")
    return found


def read_modules(folder: Path, has_mode: bool) -> dict[str, Any]:
    """The fields of `PoolingInfo` that modules.json sets. has_mode: the caller has chosen one."""
    found: dict[str, Any] = {}
    for index, module in enumerate(read(folder / MODULES, list[_Module], [])):
        library, kind = module.type.partition(".")[0], module.type.rpartition(".")[2]
        expected = (
            ["Transformer"] if not index else ["Dense", "Normalize"] if found else ["Pooling"]
        )
        is_known = library == "sentence_transformers" and kind in expected
        if not is_known or found.get("use_activation") or (not index and module.path):
            raise CheckpointError(
                f"{MODULES}: {module.type} at {module.path!r} is not supported as module {index}; "
                f"supported are {_ORDER}, with the Transformer in the checkpoint's own folder"
            )
        if Path(module.path).is_absolute() or ".." in Path(module.path).parts:
            raise CheckpointError(f"{MODULES} names {module.path!r}, outside the checkpoint")
        path = folder / module.path / "config.json"
        if kind == "Pooling":
            found = _pooling(path, has_mode) | {"use_activation": False, "head": ()}
        elif kind == "Dense":
            found["head"] += (_dense(path, module.path),)
        elif kind == "Normalize":
            read(path, _OfSentence, _OfSentence())
            found["use_activation"] = True
    return found


def _pooling(path: Path, has_mode: bool) -> dict[str, Any]:
    settings = read(path, dict[str, Any])
    found: dict[str, Any] = {"include_prompt": bool(settings.get("include_prompt", True))}
    flagged = [name for name, flag in _MODES.values() if settings.get(f"pooling_mode_{flag}")]
    names = settings.get("pooling_mode", flagged or "mean")
    for mode, (name, _) in _MODES.items():
        if names in (name, [name]):
            return found | {"mode": mode}
    if has_mode:
        return found
    raise CheckpointError(
        f"{path}: the pooling mode {names!r} is not supported; it must be just one of "
        f"{', '.join(name for name, _ in _MODES.values())}, or be set by pooler_config"
    )


def _dense(path: Path, folder: str) -> Dense:
    dense = read(path, _Dense)
    function = dense.activation_function.rpartition(".")[2]
    if function not in ("Identity", "Tanh") or dense.use_residual:
        what = "use_residual" if dense.use_residual else dense.activation_function
        raise CheckpointError(f"{path}: {what} is not supported; Identity and Tanh are")
    return Dense(f"{folder}.linear", dense.out_features, dense.bias, function == "Tanh", folder)
