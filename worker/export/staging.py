"""A folder of a rank's own inside the one to save to, whose files move up once all are written."""

import contextlib
import os
import shutil
from pathlib import Path

_UNFINISHED = ".unfinished"


class Staging:
    """The folder to save to is not renamed itself, as it may be a mount point."""

    def __init__(self, folder: Path, rank: int, ranks: int) -> None:
        names = [f"{_UNFINISHED}-{each}" for each in range(ranks)]
        self._folder, self._existed, self.path = folder, folder.exists(), folder / names.pop(rank)
        self._moved: list[Path] = []
        if self._existed and (found := sorted(set(os.listdir(folder)).difference(names))):
            what = "an unfinished save" if any(_UNFINISHED in name for name in found) else found[0]
            raise FileExistsError(
                f"it holds {what}, and nothing is overwritten; name an empty folder"
            )
        self.path.mkdir(parents=True)  # of two saves that race, one fails here

    def sync(self) -> None:
        for path in self.path.rglob("*"):
            _sync(path)

    def keep(self, *last: str) -> None:
        """Those named in `last` move last. Files that every rank writes replace their equals."""
        names = {str(p.relative_to(self.path)) for p in self.path.rglob("*") if p.is_file()}
        for name in (*sorted(names.difference(last)), *last):
            (self._folder / name).parent.mkdir(exist_ok=True)
            self._moved.append((self.path / name).replace(self._folder / name))
        shutil.rmtree(self.path)
        for folder in {path.parent for path in self._moved}:
            _sync(folder)

    def drop(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        for path in reversed(self._moved):
            with contextlib.suppress(OSError):
                path.unlink()
                if path.parent != self._folder:
                    path.parent.rmdir()
        if not self._existed:
            with contextlib.suppress(OSError):  # another rank's files may still be there
                self._folder.rmdir()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
