"""Ends this process as soon as the process that started it lets go or dies."""

import contextlib
import os
import select
import threading

_PARENT_CHECK_SECONDS = 1.0


def exit_with_parent(lifeline: int, socket_path: str) -> None:
    """Watch from a thread, so that it works while the main thread loads or computes."""
    os.set_inheritable(lifeline, False)  # a compiler that we start must not keep it open
    watch = (lifeline, os.getppid(), socket_path)
    threading.Thread(target=_watch, args=watch, name="lifeline", daemon=True).start()


def _watch(lifeline: int, parent: int, socket_path: str) -> None:
    poll = select.poll()
    poll.register(lifeline, select.POLLIN)
    # A fork of the parent inherits its end of the lifeline, so end-of-file alone is not enough.
    while not poll.poll(_PARENT_CHECK_SECONDS * 1000) and os.getppid() == parent:
        pass
    with contextlib.suppress(OSError):
        os.unlink(socket_path)
    with contextlib.suppress(OSError):
        os.rmdir(os.path.dirname(socket_path))
    os._exit(0)
