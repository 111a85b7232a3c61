"""Runs a fuzzer's inputs, counts their outcomes, and reports one input for each distinct fault."""

import collections
import contextlib
import re
import reprlib
import traceback

import pytest

_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxdict, _SHORT.maxlist, _SHORT.maxstring = 9, 20, 10, 100
_SHORT.maxtuple, _SHORT.maxother = 10, 200


class Campaign:
    def __init__(self, seed, is_long):
        self.seed, self._is_long = seed, is_long
        self.outcomes, self._faults = collections.Counter(), {}

    def size(self, quick, long):
        return long if self._is_long else quick

    @contextlib.contextmanager
    def trying(self, given, *clear):
        """One input. An error of a type in `clear` refuses it, and any other is a fault."""
        self._outcome = "answered"
        try:
            yield
        except clear:
            self.outcomes["refused"] += 1
        except (KeyboardInterrupt, pytest.fail.Exception) as stop:
            stop.add_note(f"It hung, or was stopped, at {_SHORT.repr(given)}")
            raise
        except BaseException as error:  # a panic in Rust is no Exception
            trace = "".join(traceback.format_exception(error, limit=-2))
            kind = type(error), re.findall(r'File "(.*)", line (\d+)', trace)[-1]
            words = re.sub(r"[\d.]+|'.*'", "", str(error))
            kind += words[:40], words[-40:]
            if kind not in self._faults:
                self._faults[kind] = f"{_SHORT.repr(given)}\n{trace[-900:]}"
                print(f"\nFAULT {self._faults[kind]}END", flush=True)  # the next may be fatal
            self.outcomes["faults"] += 1
        else:
            self.outcomes[self._outcome] += 1

    def note_refusal(self, is_refused):
        """For an input that is refused by a reply, and not by an exception."""
        if is_refused:
            self._outcome = "refused"

    def check(self):
        print(f"\n{self.outcomes.total()} inputs: {dict(self.outcomes)}")
        assert not self._faults, f"with seed {self.seed}:\n\n" + "\n".join(self._faults.values())
