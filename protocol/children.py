"""The processes of an engine: the environment that they start with, and how one has ended."""

import os
import signal
import sys
from pathlib import Path

from hotloop.protocol.args import EngineArgs

_IMPORT_ROOT = str(Path(__file__).parents[2])  # not resolved: hotloop/protocol may be a symlink


def environment(args: EngineArgs) -> dict[str, str]:
    """For the children of the caller's own process. Theirs inherit it."""
    found = os.environ | {"PYTHONPATH": os.pathsep.join(import_path())}
    busy = args.data_parallel_size * args.ranks
    if busy > 1 and args.backend != "ray":  # more busy threads than cores slow all of them down
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        found.setdefault("OMP_NUM_THREADS", str(max(1, cores // busy)))
    return found


def import_path() -> list[str]:
    """This process's import path, so that a child finds the same hotloop and the same libraries.

    The script's folder and the working directory are left out unless hotloop is there: a user's
    `profile.py` would otherwise be run when torch imports the standard module of that name.
    """
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    own = {os.path.realpath(os.curdir), os.path.dirname(os.path.realpath(script)) if script else ""}
    entries = [os.path.abspath(entry) for entry in sys.path]
    kept = [e for e in entries if e == _IMPORT_ROOT or os.path.realpath(e) not in own]
    return kept if _IMPORT_ROOT in kept else [_IMPORT_ROOT, *kept]


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}; its output is on stderr"
    hint = ", which often means that memory ran out" if code == -signal.SIGKILL else ""
    return f"was ended by signal {-code} ({signal.strsignal(-code)}){hint}"
