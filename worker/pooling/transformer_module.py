"""Reads how a sentence-transformers checkpoint turns a text into its model's input."""

import re
from pathlib import Path
from typing import Any, Literal

import msgspec

from hotloop.protocol.errors import CheckpointError
from hotloop.protocol.pooling import Chat
from hotloop.worker.models.base import Size
from hotloop.worker.pooling.modules import MODULES, read

FILES = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta"))

# Of the arguments that it passes on to transformers, those that change no result here.
_WITHOUT_EFFECT = re.compile(
    r"padding(_side)?|pad_to_multiple_of|return_tensors|truncation|use_fast|clean_up_.*"
    r"|trust_remote_code|token|revision|subfolder|cache_dir|local_files_only|low_cpu_mem_usage"
    r"|device_map|use_cache|attn_implementation|(torch_)?dtype|add_pooling_layer|.*dropout.*"
)
_LENGTHS = ("max_length", "model_max_length")
_USUAL = ("add_special_tokens", True)


class _Modality(msgspec.Struct):
    method: Literal["forward"] = "forward"
    method_output_name: Literal["last_hidden_state", "logits"] = "last_hidden_state"
    format: Literal["flat", "structured"] = "flat"


class _Modalities(msgspec.Struct):
    text: _Modality | None = None
    message: _Modality | None = None


class _Processing(msgspec.Struct):
    common: dict[str, Any] = {}
    text: dict[str, Any] = {}
    chat_template: dict[str, bool | int | str | None] = {}


class _Saved(msgspec.Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction", "sequence-classification"] | None = None
    modality_config: _Modalities = msgspec.field(default_factory=_Modalities)
    processing_kwargs: _Processing | None = None
    query_length: None = None
    document_length: None = None
    query_expansion: None = None


class _Tokenizer(msgspec.Struct):
    model_max_length: float | None = None


def read_text(folder: Path) -> dict[str, Any]:
    """The fields of `PoolingInfo` that concern a text."""
    path = next((folder / name for name in FILES if (folder / name).exists()), folder / FILES[0])
    saved = read(path, _Saved, _Saved())
    processing = saved.processing_kwargs or _Processing()
    passed = {
        name: given
        for name, given in read(path, dict[str, Any], {}).items()
        if name.endswith(("_args", "_kwargs")) and name != "processing_kwargs"
    }
    passed["processing_kwargs"] = processing.common | processing.text
    longest = _longest(path, passed) or saved.max_seq_length
    if longest is None and (folder / MODULES).exists():  # where newer versions keep it
        limit = read(folder / "tokenizer_config.json", _Tokenizer, _Tokenizer()).model_max_length
        longest = _as_limit(limit)
    message = saved.modality_config.message
    if message and saved.do_lower_case:
        raise CheckpointError(f"{path}: do_lower_case is not supported with a chat template")
    chat = message and Chat(message.format == "structured", processing.chat_template)
    return {"max_seq_length": longest, "lower_case": saved.do_lower_case, "chat": chat}


def _longest(path: Path, passed: dict[str, Any]) -> int | None:
    """The length limit among the arguments for transformers. Any other that matters is refused."""
    longest = None
    for group, arguments in passed.items():
        if not isinstance(arguments, dict | None):
            raise CheckpointError(f"{path}: {group} must be an object, got {arguments!r}")
        for name, value in (arguments or {}).items():
            if name in _LENGTHS and (value is None or (type(value) in (int, float) and value >= 2)):
                longest = _as_limit(value) or longest
            elif not _WITHOUT_EFFECT.fullmatch(name) and (name, value) != _USUAL:
                raise CheckpointError(f"{path}: {name}={value!r} in {group} is not supported")
    return longest


def _as_limit(length: float | None) -> int | None:
    """transformers writes a huge number for no limit."""
    return int(length) if length and 2 <= length < 2**30 else None
