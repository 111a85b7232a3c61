"""Loads the tokenizer that `AutoTokenizer` would choose, without importing torch as it does."""

import contextlib
import importlib
import json
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from hotloop.protocol.errors import CheckpointError

_AS_SAVED = "TokenizersBackend"
"""The class that uses tokenizer.json as it is. The others rebuild parts of it."""

_ALWAYS_AS_SAVED = """
    beam bigbird_pegasus ernie4_5 ernie4_5_moe flex_olmo fuyu glm glm4 glm4_moe glm4_moe_lite
    got_ocr2 gpt_bigcode granite granitemoe granitemoehybrid granitemoeshared hyperclovax internlm3
    iquestcoder jamba kimi_linear mimo_v2_flash minicpm3 minimax_m2 ministral ministral3 mistral
    mixtral modernbert-decoder nemotron olmo2 olmo3 olmo_hybrid persimmon phi3 phimoe stablelm
    xlm-roberta-xl
"""
# The class that transformers takes for a model type, whichever one the checkpoint names.
_FORCED_CLASS = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(
        ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), "Qwen3_5Tokenizer"
    ),
    **dict.fromkeys(_ALWAYS_AS_SAVED.split(), _AS_SAVED),
}
# The class that it takes when the checkpoint names none.
_DEFAULT_CLASS = {
    "bert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
    "gpt2": "GPT2Tokenizer",
    "qwen3": "Qwen2Tokenizer",
}

_ADVICE = "pass tokenizer=NAME_OR_FOLDER, or skip_tokenizer_init=True to work with token ids"


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[msgspec.Raw] | None = None
    merges: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    continuing_subword_prefix: str | None = None


class _Saved(msgspec.Struct):
    model: _Model


def load_pretrained(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    """A transformers tokenizer from a folder or the Hub. Only tokenizer files are fetched."""
    with blaming_files(name):
        _import_tokenizers_without_torch()
        kind = _choose_class(name, revision, trust_remote_code)
        remote = {"trust_remote_code": True} if kind.__name__ == "AutoTokenizer" else {}
        if path := _find(name, revision, "tokenizer.json"):
            _check_model(path)
        tokenizer = kind.from_pretrained(name, revision=revision, **remote)
    # Given no vocabulary file, some classes build a tokenizer of special tokens and say nothing.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise CheckpointError(f"{name!r} has no tokenizer vocabulary; {_ADVICE}")
    return tokenizer


@contextlib.contextmanager
def blaming_files(name: str) -> Iterator[None]:
    """For a bad file the tokenizers library raises plain `Exception`, or panics, which is none."""
    try:
        yield
    except BaseException as error:
        is_theirs = isinstance(error, Exception) or type(error).__name__ == "PanicException"
        if isinstance(error, CheckpointError) or not is_theirs:
            raise
        cause = " ".join(str(error).split())
        raise CheckpointError(f"cannot load the tokenizer of {name!r}: {cause}") from error


def _check_model(path: Path) -> None:
    """For what the library would abort the process on."""
    model = msgspec.json.decode(path.read_bytes(), type=_Saved).model
    # It lists every unused id below the highest.
    ids = model.vocab.values() if isinstance(model.vocab, dict) else ()
    if max(ids, default=0) > len(ids) + 2**20:
        raise CheckpointError(f"{path} has the id {max(ids)} among only {len(ids)} tokens")
    # It cuts off the prefix's length unseen, even in the middle of a character.
    if (prefix := model.continuing_subword_prefix) and len(model.merges):
        for merge in msgspec.json.decode(model.merges, type=list[str | tuple[str, str]]):
            if not (merge.split(" ") if isinstance(merge, str) else merge)[-1].startswith(prefix):
                raise CheckpointError(f"{path}: the merge {merge!r} lacks the prefix {prefix!r}")


def _choose_class(name: str, revision: str | None, trust_remote_code: bool) -> Any:
    import transformers

    settings = _read_json(name, revision, "tokenizer_config.json")
    model = _read_json(name, revision, "config.json")
    model_type = model.get("model_type", "")
    named = settings.get("tokenizer_class") or model.get("tokenizer_class") or ""
    if not settings and not any(_find(name, revision, f) for f in ("tokenizer.json", "vocab.json")):
        raise CheckpointError(f"{name!r} has no tokenizer files; {_ADVICE}")

    ships_code = "auto_map" in settings
    if ships_code and trust_remote_code:
        return transformers.AutoTokenizer
    chosen = _FORCED_CLASS.get(model_type) or named or _DEFAULT_CLASS.get(model_type, _AS_SAVED)
    chosen = chosen.removesuffix("Fast")
    if chosen == "PreTrainedTokenizer" or (
        chosen == "LlamaTokenizer" and _is_byte_level(name, revision)
    ):
        chosen = _AS_SAVED
    if ships_code and not hasattr(transformers, chosen):
        raise CheckpointError(
            f"the tokenizer of {name!r} is Python code of its own ({named}); "
            "pass trust_remote_code=True to run it"
        )
    return getattr(transformers, chosen, None) or getattr(transformers, _AS_SAVED)


def _is_byte_level(name: str, revision: str | None) -> bool:
    """Some byte-level checkpoints name LlamaTokenizer, which would drop all their spaces."""
    decoder = _read_json(name, revision, "tokenizer.json").get("decoder")
    return '"ByteLevel"' in json.dumps(decoder)


def _read_json(name: str, revision: str | None, filename: str) -> dict[str, Any]:
    path = _find(name, revision, filename)
    try:
        return json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from None


def _find(name: str, revision: str | None, filename: str) -> Path | None:
    if Path(name).is_dir():
        path = Path(name, filename)
        return path if path.is_file() else None

    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, filename, revision=revision))
    except (errors.EntryNotFoundError, errors.HfHubHTTPError, errors.HFValidationError) as error:
        unreachable = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not unreachable:
            return None
        if unreachable and filename != "tokenizer_config.json":
            return None  # offline, and the cache holds the tokenizer without this optional file
        cause = " ".join(str(error).split())
        raise CheckpointError(
            f"{name!r} is not a folder, and could not be fetched from the Hub: {cause}"
        ) from error


def _import_tokenizers_without_torch() -> None:
    """Keep older transformers (5.17) from importing torch along with its tokenizer classes.

    They import one GGUF function from a module that needs torch. While they load, that module is
    replaced by one whose function imports the real one when it is called.
    """
    name = "transformers.modeling_gguf_pytorch_utils"
    if "torch" in sys.modules or name in sys.modules:
        return

    def load_gguf_checkpoint(*args: Any, **kwargs: Any) -> Any:
        return importlib.import_module(name).load_gguf_checkpoint(*args, **kwargs)

    stand_in = sys.modules[name] = types.ModuleType(name)
    vars(stand_in)["load_gguf_checkpoint"] = load_gguf_checkpoint
    try:
        importlib.import_module("transformers.tokenization_utils_tokenizers")
    finally:
        del sys.modules[name]
