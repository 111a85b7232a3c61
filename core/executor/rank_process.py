"""A rank's process. It is run with `python -m`, and reads its `Setup` from standard input."""

import ctypes
import gc
import os
import signal
import sys
from typing import NoReturn

import msgspec

from hotloop.core.executor.line import Line
from hotloop.protocol.ranks import Setup, Start

_SET_PARENT_DEATH_SIGNAL = 1


def main() -> NoReturn:
    if sys.platform == "linux":  # the line's watch cannot run in a frozen process
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
    gc.disable()  # until start-up has made its millions of lasting objects
    setup = msgspec.json.decode(sys.stdin.buffer.read(), type=Setup)
    sys.path += [folder for folder in setup.folders if folder not in sys.path]
    line = Line(setup, on_cut=lambda: os._exit(0))
    from hotloop.core.executor.rank import Rank  # imports torch, and by now we are watched

    rank = Rank(line)
    for order in line:
        rank.obey(order)
        if isinstance(order, Start):
            gc.freeze()
            gc.enable()
    os._exit(0)


if __name__ == "__main__":
    main()
