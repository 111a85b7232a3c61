"""The errors that Hotloop raises, and the form in which they travel between processes."""

import builtins
import contextlib
import traceback

import msgspec


class HotloopError(Exception):
    """Base of every error that Hotloop raises on purpose."""


class InvalidRequestError(HotloopError, ValueError):
    """A request was refused before it ran. `field` names the offending argument."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(field, problem)
        self.field = field
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.field}: {self.problem}"


class RequestFailedError(HotloopError, RuntimeError):
    """A running request could not go on. Other requests are unaffected."""


class EngineUnavailableError(HotloopError, RuntimeError):
    """The engine is asleep, paused or lacks weights. The message says which call would help."""


class WeightUpdateError(HotloopError, RuntimeError):
    """New weights were accepted, but did not all arrive."""


class NoTrainerError(WeightUpdateError, ValueError):
    """There is no trainer's group to take weights from. The weights are as they were."""


class ConfigError(HotloopError, ValueError):
    """An engine argument is invalid, or cannot be honoured with this model on this device."""


class UnknownArgumentError(ConfigError, TypeError):
    """An engine argument does not exist."""


class CheckpointError(ConfigError):
    """A checkpoint is missing, damaged or of a kind that Hotloop cannot run."""


class InsufficientMemoryError(ConfigError):
    """The device lacks memory for what was asked. The message says how much."""


class ProtocolError(HotloopError, ValueError):
    """A message could not be decoded, or its sender speaks another protocol version."""


class EngineDeadError(HotloopError, RuntimeError):
    """The engine has stopped, so no call can succeed any more."""


class EngineUnhealthyError(EngineDeadError):
    """A health check found a core frozen, stuck or restarting. Unlike death, this may pass."""


class ErrorInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    """An exception as data."""

    kind: str
    message: str
    field: str | None = None
    trace: str | None = None

    @classmethod
    def of(cls, error: BaseException) -> "ErrorInfo":
        """Describe `error`. An unexpected one keeps its traceback."""
        kind = type(error).__name__
        if isinstance(error, InvalidRequestError):
            return cls(kind, error.problem, field=error.field)
        if isinstance(error, HotloopError):
            return cls(kind, str(error))
        return cls(kind, str(error), trace="".join(traceback.format_exception(error)))

    def to_exception(self) -> Exception:
        """Rebuild the error with its own type if that is Hotloop's or a built-in one."""
        if self.field is not None:
            return InvalidRequestError(self.field, self.message)
        error: Exception = RuntimeError(f"{self.kind}: {self.message}")
        kind = globals().get(self.kind) or getattr(builtins, self.kind, None)
        if isinstance(kind, type) and issubclass(kind, Exception):
            with contextlib.suppress(TypeError):  # UnicodeDecodeError wants five arguments
                error = kind(self.message)
        if self.trace:
            error.add_note(f"In the engine process:\n{self.trace}")
        return error


def in_units(size: int) -> str:
    """A number of bytes as messages show it. Less than nothing is shown as nothing."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if size >= scale:
            return f"{size / scale:.2f} {unit}"
    return f"{max(size, 0)} bytes"
