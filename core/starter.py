"""What a core knows of the process that started it, the only one that may send it code."""

import os
import sys

import msgspec

from hotloop.protocol.extend import Starter
from hotloop.protocol.supervision import LENGTH_BYTES


def meet_starter(lifeline: int) -> bytes:
    """Read the lifeline's first message, before anything else reads there. Returns the key."""
    length = int.from_bytes(_read(lifeline, LENGTH_BYTES))
    starter = msgspec.msgpack.decode(_read(lifeline, length), type=Starter)
    # Last, so that extensions are found there but a user's `profile.py` hides no other module.
    sys.path += [folder for folder in starter.folders if folder not in sys.path]
    return starter.key


def _read(descriptor: int, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := os.read(descriptor, size - len(data))):
            raise SystemExit("the process that started this core has gone")
        data += more
    return data
