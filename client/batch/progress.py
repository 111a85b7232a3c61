"""Shows how far a batch is: a bar on a terminal, and otherwise a line now and then."""

import sys
import time

from tqdm import tqdm

from hotloop.client.batch.files import BatchFiles

_LINE_SECONDS = 10


class Progress:
    def __init__(self, files: BatchFiles) -> None:
        self._files = files
        self._bar = tqdm(total=files.total, initial=files.done, unit="row", disable=None)
        self._shown = time.monotonic()

    def advance(self) -> None:
        if not self._bar.disable:
            self._bar.set_postfix_str(f"{self._files.failed:,} failed", refresh=False)
            self._bar.update()
        elif time.monotonic() - self._shown >= _LINE_SECONDS:
            self._shown = time.monotonic()
            report(self._files)

    def close(self) -> None:
        self._bar.close()


def report(files: BatchFiles, opening: str = "") -> None:
    total = "" if files.total is None else f" of {files.total:,}"
    counts = f"{files.done:,}{total} rows done, {files.failed:,} of them failed"
    print(f"hotloop: {opening}{counts}", file=sys.stderr, flush=True)
