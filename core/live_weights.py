"""Where the weights came from, which version they are, and which of their tensors are valid."""

import time
from typing import Any

from hotloop.core.executor.base import Executor, Report
from hotloop.protocol import live
from hotloop.protocol.config import EngineConfig
from hotloop.protocol.errors import (
    CheckpointError,
    EngineUnavailableError,
    InvalidRequestError,
    WeightUpdateError,
)

SILENCE_SECONDS = 60.0
"""How long an update that has begun may keep every request waiting for its next message."""
_MOST_UPDATES = 1024
_LAST_VERSION = 2**53
_PLACES = ("tensorizer_uri", "tensorizer_dir")


class Weights:
    """Its caller sees to it that no step is in flight, and that the weights' memory is there."""

    def __init__(
        self, state: live.LiveState, config: EngineConfig, executor: Executor, report: Report
    ) -> None:
        self._state, self._executor, self._report = state, executor, report
        self._first = live.Source(config.model.folder, config.load_format, config.loader_options)
        self.updates: dict[int, int] = {}
        """Those that have begun, each with the version that it asked for."""
        self.deadline = 0.0
        self.losses = 0
        """How often tensors have gone missing."""

    def lack(self) -> EngineUnavailableError | None:
        if not (missing := self._state.missing):
            return None
        return EngineUnavailableError(
            f"the model lacks {live.some(missing)}, because {self._state.why_missing}; "
            "supply what is missing with update_weights(), or call reload_weights()"
        )

    def lose(self, why: str, names: list[str] | None = None) -> None:
        """By default, every tensor."""
        names = self._ask(live.ListWeights()).names if names is None else names
        self._state.missing = list(dict.fromkeys([*self._state.missing, *names]))
        self._state.why_missing = why
        self.losses += 1

    def discard(self) -> None:
        names = self._ask(live.ListWeights(buffers=False)).names
        self.lose("sleep(level=2) discarded the weights", names)

    def note_push(self, written: list[str], version: int = 0) -> None:
        state, valid = self._state, set(written)
        state.missing = [name for name in state.missing if name not in valid]
        state.why_missing = state.why_missing if state.missing else ""
        state.weights_version, state.pushed = max(version, state.weights_version + 1), True

    def configure(self, change: live.UpdateConfig) -> None:
        source = self._source(change)
        self._executor.call(live.CheckOptions(source))
        self._state.next_source = source

    def call(self, operation: live.ReloadWeights | live.Update) -> None:
        try:
            match operation:
                case live.ReloadWeights():
                    self._reload(operation)
                case live.BeginUpdate():
                    if operation.id in self.updates or len(self.updates) >= _MOST_UPDATES:
                        raise InvalidRequestError("id", "is in use, or too many updates are open")
                    self.check_version(operation.version)
                    self._executor.call(operation)
                    self.updates[operation.id] = operation.version
                case _ if operation.id not in self.updates:
                    raise WeightUpdateError(
                        "this update is no longer open: the engine restarted or reloaded, or "
                        f"heard nothing of it for {SILENCE_SECONDS:g} s; send it again"
                    )
                case live.EndUpdate():
                    if unwritten := self._end(operation.id, "an update broke off"):
                        raise WeightUpdateError(f"the update ended without {live.some(unwritten)}")
                case _:
                    self._executor.call(operation)
        finally:
            self.deadline = time.monotonic() + SILENCE_SECONDS

    def check_version(self, asked: int) -> None:
        """Later versions count up from it, and each has to fit in a message."""
        if asked > max(_LAST_VERSION, self._state.weights_version + 1):
            raise InvalidRequestError("version", f"must be at most {_LAST_VERSION}, got {asked}")

    def overdue(self) -> list[int]:
        return list(self.updates) if time.monotonic() >= self.deadline else []

    def abandon(self, update: int) -> None:
        self._report(f"Gave up on a weight update after {SILENCE_SECONDS:g} s of silence")
        self._end(update, "the sender of an update fell silent")

    def must_read(self, restore: live.Restore) -> bool:
        """Whether the weights to restore are a checkpoint's, and not the ones in memory."""
        now, wanted = self._state, restore.state
        if restore.lost or wanted.pushed or wanted.missing:
            return False
        return bool(now.pushed or now.missing) or now.stamp != wanted.stamp

    def restore(self, restore: live.Restore) -> None:
        state, wanted = self._state, restore.state
        for update in list(self.updates):
            self._end(update, "an update broke off")
        if self.must_read(restore):
            try:
                source = wanted.loaded or self._first
                stamp = self._ask(live.OpenSource(source))
                if wanted.loaded and stamp != wanted.stamp:
                    raise CheckpointError(f"the files in {source.folder} have changed")
                self._read()
            except Exception as error:
                self.lose(f"the engine restarted and could not read its weights again: {error}")
        elif restore.lost or wanted.missing:
            self.lose(restore.lost or wanted.why_missing)
        elif wanted.pushed:
            self.lose("the engine restarted, and the weights that were pushed to it are gone")
        state.weights_version, state.next_source = wanted.weights_version, wanted.next_source
        state.loaded, state.stamp, state.pushed = wanted.loaded, wanted.stamp, wanted.pushed

    def _end(self, update: int, why: str) -> list[str]:
        """Returns the tensors that never came. Beside newer ones, they would be no one's model."""
        version = self.updates.pop(update)
        outcome: live.Outcome = self._ask(live.EndUpdate(update))
        if outcome.touched:
            self.note_push(outcome.written, version)
            if outcome.unwritten:
                self.lose(why, outcome.unwritten)
        return outcome.unwritten

    def _reload(self, reload: live.ReloadWeights) -> None:
        self.check_version(reload.version)
        state, source = self._state, self._source(live.UpdateConfig(folder=reload.path))
        stamp = self._ask(live.OpenSource(source))
        for update in list(self.updates):
            self._end(update, "an update broke off")
        replaced = " in place of the weights that were pushed" if state.pushed else ""
        self._read()
        state.weights_version = max(reload.version, state.weights_version + 1)
        state.loaded, state.stamp, state.pushed, state.next_source = source, stamp, False, None
        what = "dummy weights" if source.load_format == "dummy" else source.folder
        self._report(f"Reloaded {what}{replaced}: weights_version is {state.weights_version}")

    def _read(self) -> None:
        try:
            self._executor.call(live.ReadSource())
        except Exception as error:
            self.lose(f"a reload failed midway ({error})")
            raise
        self._state.missing, self._state.why_missing = [], ""

    def _source(self, change: live.UpdateConfig) -> live.Source:
        old = self._state.next_source or self._state.loaded or self._first
        # Naming a folder asks for its weights, so it ends the use of dummy ones.
        has_real = change.folder is not None and old.load_format == "dummy"
        load_format = change.load_format or ("auto" if has_real else old.load_format)
        kept_options = old.loader_options if load_format == old.load_format else {}
        if change.folder is not None:  # these name the place too
            kept_options = {k: v for k, v in kept_options.items() if k not in _PLACES}
        options = kept_options if change.loader_options is None else change.loader_options
        folder = old.folder if change.folder is None else change.folder
        return live.Source(folder, load_format, options)

    def _ask(self, operation: live.WorkerOperation) -> Any:
        return self._executor.call(operation)
