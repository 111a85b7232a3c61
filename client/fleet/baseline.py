"""What every core of an engine must agree with, so that no restart swaps the model unnoticed."""

import contextlib
import dataclasses
import json
import os
from pathlib import Path

import msgspec

from hotloop.protocol.args import EngineArgs
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.endpoint import check_version
from hotloop.protocol.errors import CheckpointError
from hotloop.protocol.messages import PROTOCOL_VERSION
from hotloop.protocol.supervision import Loaded

_INDEX = "model.safetensors.index.json"
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
_MAY_DIFFER = ("num_blocks", "memory", "max_model_len", "device", "model")

_Stamp = tuple[int, int, int] | None


class Baseline:
    """The one home of state that outlives a core.

    `args_for_core` puts it into a new core, and `check` confirms it before that core gets any
    request. State that is set while the engine runs (adapters, sleep, pushed weights) belongs here.
    """

    def __init__(self, args: EngineArgs) -> None:
        self.args = args
        self.config: EngineConfig | None = None
        """The first core's, with the shortest context of any."""
        self.is_final = False
        """Whether clients have been told `config`."""
        self._torch_version = ""
        self._from_hub = not os.path.exists(os.path.expanduser(args.model))
        # Taken before any core reads them. The Hub's files need none: a commit names their content.
        self._stamps = {path: _stamp(path) for path in _local_files(args)}

    def args_for_core(self) -> EngineArgs:
        """The arguments, with whatever the first core chose for itself now fixed."""
        if (config := self.config) is None:
            return self.args
        commit = Path(config.model.folder).name if self._from_hub else None
        return dataclasses.replace(
            self.args,
            revision=commit,  # a branch may have moved
            device=config.device.kind if self.args.device == "auto" else self.args.device,
            max_model_len=config.max_model_len,
        )

    def check_files(self) -> None:
        for path, stamp in self._stamps.items():
            if _stamp(path) != stamp:
                raise CheckpointError(f"{path} has changed since the engine started")

    def check(self, loaded: Loaded) -> None:
        """Raise unless this core runs the same model as the first, in the same way."""
        check_version(client=PROTOCOL_VERSION, engine=loaded.version)
        self.check_files()
        if self.config is None:
            self.config, self._torch_version = loaded.config, loaded.torch_version
        first = self._describe(self.config, self._torch_version)
        now = self._describe(loaded.config, loaded.torch_version)
        for name in sorted(first.keys() | now.keys()):
            if first.get(name) != now.get(name):
                raise CheckpointError(
                    f"{name} is {now.get(name)!r}, but the engine started with {first.get(name)!r}"
                )
        if not self.is_final and loaded.config.max_model_len < self.config.max_model_len:
            self.config = loaded.config

    def _describe(self, config: EngineConfig, torch_version: str) -> dict[str, object]:
        facts = {k: v for k, v in msgspec.structs.asdict(config).items() if k not in _MAY_DIFFER}
        facts |= {f"the model's {k}": v for k, v in msgspec.structs.asdict(config.model).items()}
        del facts["the model's hf_config"]
        facts |= {f"config.json's {k}": v for k, v in config.model.hf_config.items()}
        facts["the device"] = config.device.kind
        if config.load_format == "dummy":  # the same seed draws other numbers elsewhere
            facts["the source of dummy weights"] = f"torch {torch_version} on {config.device.name}"
        return facts


def _local_files(args: EngineArgs) -> list[Path]:
    """The files that a core would read, whether they exist or not, but for its configuration."""
    model = Path(args.model).expanduser().absolute()
    files = []
    if args.load_format != "dummy" and model.is_dir():
        shards = [path.name for path in model.glob("*.safetensors")]
        with contextlib.suppress(Exception):  # the core will say what is wrong with an index
            shards = list(
                map(str, json.loads((model / _INDEX).read_bytes())["weight_map"].values())
            )
        files += [model / name for name in {"model.safetensors", _INDEX, *shards}]
    tokenizer = Path(args.tokenizer).expanduser().absolute() if args.tokenizer else model
    if not args.skip_tokenizer_init and tokenizer.is_dir():
        files += [tokenizer / name for name in _TOKENIZER]
    return files


def _stamp(path: Path) -> _Stamp:
    """Tools can preserve a file's size and modification time, but not its change time."""
    try:
        found = path.stat()
    except (OSError, ValueError):
        return None
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns
