"""What every core of an engine must agree with, so that no restart swaps the model unnoticed."""

import dataclasses
from pathlib import Path

import msgspec

from hotloop.client.fleet import stamps
from hotloop.client.fleet.adapter_book import AdapterBook
from hotloop.client.fleet.stamps import Stamps
from hotloop.protocol.args import EngineArgs, is_on_hub
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.endpoint import check_version
from hotloop.protocol.errors import CheckpointError
from hotloop.protocol.live import LiveState
from hotloop.protocol.messages import PROTOCOL_VERSION
from hotloop.protocol.supervision import Loaded

_MAY_DIFFER = (
    "num_blocks",
    "memory",
    "max_model_len",
    "device",
    "model",
    "data_parallel_size",
    "kv_transfer",
)
_SAVING_NOTES = ("transformers_version", "_name_or_path", "use_cache", "dtype", "torch_dtype")
"""The keys of config.json that a trainer changes just by saving over it."""


class Baseline:
    """The one home of state that outlives a core.

    `args_for_core` puts it into a new core, and `check` confirms it before that core gets any
    request. What was set while the engine ran, `live` and `adapters`, is restored in between.
    """

    def __init__(self, args: EngineArgs) -> None:
        self.args = args
        self.config: EngineConfig | None = None
        """The first core's, with the shortest context of any."""
        self.is_final = False
        """Whether clients have been told `config`."""
        self.is_resizing = False
        """Whether the cores are starting with another share of the experts, which may not fit."""
        self.live = LiveState()
        self.adapters = AdapterBook()
        self._torch_version = ""
        self._from_hub = is_on_hub(args.model)
        drafts = args.speculative_config
        self._drafter_from_hub = bool(drafts and drafts.checkpoint and is_on_hub(drafts.checkpoint))
        # Taken before any core reads them. The Hub's files need none: a commit names their content.
        self._weights = Stamps(stamps.model_files(args))
        self._drafter = Stamps(stamps.drafter_files(args) - stamps.model_files(args))
        self._tokenizer = Stamps(stamps.tokenizer_files(args), by_content=True)

    def args_for_core(self) -> EngineArgs:
        """The arguments, with whatever the first core chose for itself now fixed."""
        if (config := self.config) is None:
            return self.args
        commit = Path(config.model.folder).name if self._from_hub else None
        args = (
            dataclasses.replace(self.args, dtype=config.dtype)
            if self._has_new_weights
            else self.args
        )
        drafts, drafter = args.speculative_config, config.model.drafter
        if drafts and drafter and self._drafter_from_hub:
            drafts = msgspec.structs.replace(drafts, revision=Path(drafter.folder).name)
        transfer = args.kv_transfer_config
        if transfer and transfer.is_pair and self.is_final:  # its peer may have been upgraded since
            settings = transfer.kv_connector_extra_config | {"require_match": False}
            transfer = msgspec.structs.replace(transfer, kv_connector_extra_config=settings)
        return dataclasses.replace(
            args,
            kv_transfer_config=transfer,
            speculative_config=drafts,
            revision=commit,  # a branch may have moved
            device=config.device.kind if self.args.device == "auto" else self.args.device,
            max_model_len=config.max_model_len,
        )

    def check_files(self) -> None:
        if not self._has_new_weights:  # or else what a core reads at its start is never used
            self._weights.check()
        self._drafter.check()
        self._tokenizer.check()

    def record(self, state: LiveState) -> None:
        if state.stamp != self.live.stamp:  # a trainer may have saved the tokenizer as well
            self._tokenizer.renew()
        self.live = state

    @property
    def _has_new_weights(self) -> bool:
        return bool(self.live.loaded or self.live.pushed or self.live.missing)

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
        if self._has_new_weights:
            for name in ("the model's dtype", *(f"config.json's {k}" for k in _SAVING_NOTES)):
                facts.pop(name, None)
        if config.speculation:  # `args_for_core` sets it, and the drafter's folder shows it
            facts["speculation"] = msgspec.structs.replace(config.speculation, revision=None)
        # A change of size may drop the redundant experts.
        facts["parallel"] = msgspec.structs.replace(config.parallel, eplb=None)
        facts["the device"] = config.device.kind
        if config.load_format == "dummy":  # the same seed draws other numbers elsewhere
            facts["the source of dummy weights"] = f"torch {torch_version} on {config.device.name}"
        return facts
