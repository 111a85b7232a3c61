"""Which local files a core reads, whether they exist or not, and whether they have changed."""

import contextlib
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import CheckpointError
from hotloop.protocol.extend import manifest_path

_INDEX = "model.safetensors.index.json"
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")


class Stamps:
    def __init__(self, paths: Iterable[Path], by_content: bool = False) -> None:
        self._stamp = _digest if by_content else _times
        self._stamps: dict[Path, object] = dict.fromkeys(sorted(paths))
        self.renew()

    def renew(self) -> None:
        self._stamps = {path: self._stamp(path) for path in self._stamps}

    def check(self) -> None:
        for path, stamp in self._stamps.items():
            if self._stamp(path) != stamp:
                raise CheckpointError(f"{path} has changed since the engine started")


def model_files(args: EngineArgs) -> set[Path]:
    if args.load_format in ("sharded_state", "tensorizer"):
        # It holds the checksums of the other files, which a core compares as it reads them.
        return {manifest_path(args.model, args.model_loader_extra_config or {}).absolute()}
    return set() if args.load_format == "dummy" else weight_files(_absolute(args.model))


def drafter_files(args: EngineArgs) -> set[Path]:
    drafts = args.speculative_config
    if drafts is None or drafts.checkpoint is None or args.load_format == "dummy":
        return set()
    folder = _absolute(drafts.checkpoint)
    return weight_files(folder) | set(folder.glob("*.bin")) | set(folder.glob("*.pt"))


def tokenizer_files(args: EngineArgs) -> set[Path]:
    folder = _absolute(args.tokenizer or args.model)
    is_local = not args.skip_tokenizer_init and folder.is_dir()
    return {folder / name for name in _TOKENIZER if is_local}


def weight_files(folder: Path) -> set[Path]:
    if not folder.is_dir():
        return set()
    shards = [path.name for path in folder.glob("*.safetensors")]
    with contextlib.suppress(Exception):  # the core will say what is wrong with an index
        shards = list(map(str, json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
    return {folder / name for name in ("model.safetensors", _INDEX, *shards)}


def _absolute(path: str) -> Path:
    return Path(path).expanduser().absolute()


def _times(path: Path) -> object:
    """Tools can preserve a file's size and modification time, but not its change time."""
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


def _digest(path: Path) -> object:
    try:
        return hashlib.sha256(path.read_bytes()).digest()
    except OSError:
        return None
