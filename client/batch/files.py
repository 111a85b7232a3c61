"""A batch's input and output. The output is the only record of what is done."""

import contextlib
import fcntl
import io
import os
import re
import shutil
import sqlite3
import stat
import tempfile
import threading
from collections.abc import Collection, Iterator
from typing import IO

import msgspec

from hotloop.client.batch.outcomes import Outcome
from hotloop.client.batch.rows import Row, read_rows
from hotloop.protocol.errors import ConfigError

_URL = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]*://")
_LINE_START = b'{"id":"batch_req_'
_START_OVER = "choose another output file, or pass --overwrite to start over"


class BatchFiles:
    """Opening it finds every problem with the two files, and changes nothing that they hold."""

    def __init__(
        self,
        stack: contextlib.ExitStack,
        input_path: str,
        output_path: str,
        model_names: Collection[str],
        overwrite: bool = False,
        retry_failed: bool = False,
    ) -> None:
        """stack: closes the files."""
        self.total: int | None = None
        """The number of rows, unless they come through a pipe."""
        self.done = self.failed = 0
        """The outcomes in the output, and how many of them are errors."""
        self._stack = stack
        self._path = output_path
        # Not closed with the rest: closing would wait for a thread that is reading from a pipe.
        raw = stack.enter_context(_open("input", input_path, "rb"))
        self._source: io.BufferedReader = io.BufferedReader(raw)
        self._output = stack.enter_context(_open("output", output_path, "ab"))
        status = os.fstat(self._output.fileno())
        if stat.S_ISREG(status.st_mode) and os.path.samestat(status, os.fstat(raw.fileno())):
            raise ConfigError(f"the output {output_path} is the input file; choose another")
        self._on_disk = stat.S_ISREG(status.st_mode) and output_path != "-"
        self._earlier = sqlite3.connect("", check_same_thread=False)
        self._earlier_in_use = threading.Lock()
        stack.callback(self._close_earlier)
        self._earlier.execute(
            "CREATE TABLE outcomes (key TEXT PRIMARY KEY, start INT, failed INT, label TEXT, "
            "keep INT DEFAULT 0)"
        )
        self._sound = not (self._on_disk and status.st_size)
        """Whether new outcomes can be appended to the output as it is."""
        if self._on_disk:
            self._lock(self._output)
        if not self._sound and not overwrite:
            self._read_outcomes(model_names, retry_failed)
        if self._source.seekable():
            self._match_rows()

    def begin(self) -> None:
        """Leave in the output only the outcomes that stand. A kill meanwhile loses none."""
        if self._sound:
            return
        target = os.path.realpath(self._path)
        folder, name = os.path.split(target)
        descriptor, temporary = tempfile.mkstemp(prefix=f".{name}.", dir=folder)
        mended = self._stack.enter_context(io.FileIO(descriptor, "wb"))
        try:
            self._lock(mended)
            self._output = mended
            with open(target, "rb") as old:
                kept = "SELECT start FROM outcomes WHERE keep ORDER BY start"
                for (start,) in self._earlier.execute(kept):
                    old.seek(start)
                    self._append(old.readline().rstrip())
            self.sync()
            shutil.copymode(target, temporary)
            os.replace(temporary, target)
        except BaseException:
            os.unlink(temporary)
            raise

    def pending(self) -> Iterator[Row]:
        """The rows that have no outcome yet. One other thread may read them."""
        for row in read_rows(self._source):
            with self._earlier_in_use:
                query = self._earlier.execute("SELECT 1 FROM outcomes WHERE key = ?", (row.key,))
                found = query.fetchall()
            if not found:
                yield row

    def write(self, outcome: Outcome) -> None:
        self._append(msgspec.json.encode(outcome))
        self.done += 1
        self.failed += outcome.error is not None

    def sync(self) -> None:
        if self._on_disk:
            os.fsync(self._output.fileno())

    def _close_earlier(self) -> None:
        with self._earlier_in_use:
            self._earlier.close()

    def _append(self, line: bytes) -> None:
        rest = memoryview(line + b"\n")
        while rest:
            rest = rest[os.write(self._output.fileno(), rest) :]

    def _lock(self, file: IO[bytes]) -> None:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"another run is writing to {self._path}") from None
        except OSError:
            pass  # some network file systems have no locks

    def _read_outcomes(self, model_names: Collection[str], retry_failed: bool) -> None:
        start, self._sound, is_ours = 0, True, False
        with open(self._path, "rb") as lines:
            for number, line in enumerate(lines, 1):
                outcome = self._decode(number, line, is_ours)
                added = 0
                if outcome is not None:
                    self._check_model(outcome, model_names)
                    is_ours = True
                if outcome is not None and not (retry_failed and outcome.error):
                    record = (outcome.id, start, outcome.error is not None, outcome.custom_id)
                    insert = "INSERT OR IGNORE INTO outcomes VALUES (?, ?, ?, ?, 0)"
                    added = self._earlier.execute(insert, record).rowcount
                self._sound &= bool(added) and line.endswith(b"\n")
                start += len(line)
        if not self._source.seekable():  # the rows are about to be read twice
            copy = self._stack.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            with open(copy.fileno(), "wb", closefd=False) as writer:
                shutil.copyfileobj(self._source, writer)
            copy.seek(0)
            self._source = io.BufferedReader(copy)

    def _decode(self, number: int, line: bytes, is_ours: bool) -> Outcome | None:
        """None for a line that is blank, or that a kill has torn. is_ours: the file is."""
        try:
            outcome = msgspec.json.decode(line.decode(), type=Outcome)  # even what it skips
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            is_ours |= _LINE_START.startswith(line.rstrip(b"\0")[: len(_LINE_START)])
            if line.isspace() or (is_ours and not line.endswith(b"\n")):
                return None
            raise ConfigError(
                f"line {number} of {self._path} is not the outcome of a batch row; {_START_OVER}"
            ) from None
        return outcome

    def _check_model(self, outcome: Outcome, names: Collection[str]) -> None:
        body = outcome.response and outcome.response.body
        if not isinstance(body, dict) or "model" not in body or (model := body["model"]) in names:
            return
        if not any(_is_same_folder(str(model), name) for name in names):
            raise ConfigError(
                f"{self._path} holds replies of another model, {model!r}; if it is the same one, "
                f"pass that name with --served-model-name, or else {_START_OVER}"
            )

    def _match_rows(self) -> None:
        """Count the rows. An error whose row has changed is dropped, but a reply never is."""
        start, self.total = self._source.tell(), 0
        query = self._earlier.execute
        for row in read_rows(self._source):
            self.total += 1
            query("UPDATE outcomes SET keep = 1 WHERE key = ?", (row.key,))
        self._source.seek(start)
        if stray := query("SELECT label FROM outcomes WHERE NOT keep AND NOT failed").fetchone():
            raise ConfigError(
                f"{self._path} holds a reply to {stray[0]!r}, whose row has changed or is not in "
                f"the input; {_START_OVER}"
            )
        self._sound &= not query("DELETE FROM outcomes WHERE NOT keep").rowcount
        self.done, failed = query("SELECT count(*), total(failed) FROM outcomes").fetchone()
        self.failed = int(failed)


def _is_same_folder(first: str, second: str) -> bool:
    paths = [os.path.expanduser(path) for path in (first, second)]
    return all(map(os.path.isdir, paths)) and os.path.samefile(*paths)


def _open(role: str, path: str, mode: str) -> io.FileIO:
    if _URL.match(path):
        raise ConfigError(f"the {role} must be a local file, got {path}; URLs are not contacted")
    try:
        return io.FileIO(os.dup(int(role == "output")) if path == "-" else path, mode)
    except OSError as error:
        raise ConfigError(f"cannot open the {role} {path}: {error.strerror}") from None
