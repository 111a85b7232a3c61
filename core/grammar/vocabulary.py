"""The tokenizer as llguidance needs it: the bytes of every token, in a trie."""

import json
import os
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer

from hotloop.protocol.args import EngineArgs

_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def load_vocabulary(args: EngineArgs, model_size: int) -> LLTokenizer:
    """Its end-of-sequence token is made up, since each request has its own ways to end.

    That token comes after the last word of mask that the model uses. Ids that only the model has
    become special tokens, which no text matches.
    """
    name = args.tokenizer or args.model
    revision = args.revision if name == args.model else None
    name = os.path.expanduser(name)
    if described := _read(name, revision, "tokenizer.json"):
        _add_tokens(described, _read(name, revision, "tokenizer_config.json"))
    else:
        described = _convert(name, revision, args.trust_remote_code)
    described["padding"] = described["truncation"] = None
    if "merges" in described["model"]:
        described["model"]["merges"] = []  # nothing is tokenized, and reading them holds the GIL
    vocab, added = described["model"]["vocab"], described["added_tokens"]
    size = 1 + max([len(vocab) - 1, *(token["id"] for token in added)])
    end = -(-max(size, model_size) // 32) * 32
    for token in range(size, end + 1):
        added.append(_FLAGS | {"id": token, "content": f"<[{token}]>", "special": True})
    return LLTokenizer(json.dumps(described), eos_token=end)


def _read(name: str, revision: str | None, filename: str) -> dict[str, Any]:
    path = Path(name, filename)
    if not path.parent.is_dir():
        from huggingface_hub import errors, hf_hub_download

        try:
            path = Path(hf_hub_download(name, filename, revision=revision))
        except errors.EntryNotFoundError:
            return {}
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _add_tokens(described: dict[str, Any], settings: dict[str, Any]) -> None:
    """Some checkpoints list added tokens only in tokenizer_config.json."""
    added = {token["id"]: token for token in described.get("added_tokens") or ()}
    for key, token in (settings.get("added_tokens_decoder") or {}).items():
        added[int(key)] = _FLAGS | token | {"id": int(key)}
    described["added_tokens"] = [added[key] for key in sorted(added)]


def _convert(name: str, revision: str | None, trust_remote_code: bool) -> dict[str, Any]:
    """Have transformers read an older format. Importing it takes seconds."""
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(
        name, revision=revision, trust_remote_code=trust_remote_code
    )
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{type(tokenizer).__name__} cannot be saved as a tokenizer.json")
    return json.loads(tokenizer.backend_tokenizer.to_str())
