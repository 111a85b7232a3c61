"""Starts an engine core in a process of its own, and sees to it that the process ends."""

import contextlib
import dataclasses
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec

from hotloop.protocol.args import EngineArgs

_EXIT_SECONDS = 10
_LONGEST_TEMP_PATH = 70  # a socket's whole path must fit in 104 bytes
_STDERR = 2
_IMPORT_ROOT = str(Path(__file__).parents[3])  # not resolved: hotloop/client may be a symlink


class CoreProcess:
    """Each side holds one end of a socket pair, the lifeline, and sees EOF when the other goes."""

    def __init__(self, args: EngineArgs) -> None:
        short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH
        self._folder = tempfile.mkdtemp(prefix="hotloop-", dir=None if short else "/tmp")
        self.address = f"ipc://{self._folder}/engine"
        self.lifeline, theirs = socket.socketpair()
        self.lifeline.setblocking(False)
        try:
            with theirs:
                self._process = _spawn(args, self.address, theirs.fileno())
        except BaseException:
            self._release()
            raise

    def has_gone(self) -> bool:
        try:
            return not self.lifeline.recv(1)
        except BlockingIOError:
            return False
        except OSError:
            return True

    def describe_exit(self) -> str:
        try:
            code = self._process.wait(timeout=1)
        except subprocess.TimeoutExpired:
            return "the engine process closed its connection"
        if code >= 0:
            return f"the engine process exited with status {code}; its output is on stderr"
        hint = ", which often means that memory ran out" if code == -signal.SIGKILL else ""
        return f"the engine process was ended by signal {-code} ({signal.strsignal(-code)}){hint}"

    def hang_up(self) -> None:
        # Closing would not give the core EOF while a forked child holds a copy of the descriptor.
        with contextlib.suppress(OSError):
            self.lifeline.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.hang_up()
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        finally:
            self._process.kill()
            self._process.wait()
            self._release()

    def _release(self) -> None:
        self.lifeline.close()
        shutil.rmtree(self._folder, ignore_errors=True)


def _spawn(args: EngineArgs, address: str, lifeline: int) -> subprocess.Popen[bytes]:
    # The core has no use for the template, which can outgrow the limit on one argument.
    encoded = msgspec.json.encode(dataclasses.replace(args, chat_template=None)).decode()
    command = [sys.executable, "-P", "-m", "hotloop.core.process"]
    command += ["--address", address, "--lifeline", str(lifeline), "--args", encoded]
    return subprocess.Popen(
        command,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(_import_path())},
        stdin=subprocess.DEVNULL,
        stdout=_STDERR,
        pass_fds=[lifeline],
        start_new_session=True,  # out of reach of the terminal's Ctrl-C
    )


def _import_path() -> list[str]:
    """This process's import path, so that the core finds the same hotloop and the same libraries.

    The script's folder and the working directory are left out unless hotloop is there: a user's
    `profile.py` would otherwise be run when torch imports the standard module of that name.
    """
    script = getattr(sys.modules.get("__main__"), "__file__", None) or ""
    own = {os.path.realpath(os.curdir), os.path.dirname(os.path.realpath(script)) if script else ""}
    entries = [os.path.abspath(entry) for entry in sys.path]
    kept = [e for e in entries if e == _IMPORT_ROOT or os.path.realpath(e) not in own]
    return kept if _IMPORT_ROOT in kept else [_IMPORT_ROOT, *kept]
