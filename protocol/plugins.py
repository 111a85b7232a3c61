"""Finds a user's classes, by name or by entry point, and describes the errors that they raise."""

import importlib.metadata
import pkgutil
import traceback

from hotloop.protocol.errors import ConfigError, ErrorInfo, InvalidRequestError


def installed(group: str) -> dict[str, str]:
    """The MODULE:NAME of each entry point of a group, in the order of their names."""
    points = importlib.metadata.entry_points(group=group)
    return dict(sorted((point.name, f"{point.module}:{point.attr or ''}") for point in points))


def import_class(what: str, name: str, base: type = object) -> type:
    """name: MODULE:NAME or MODULE.NAME. what: who asked for it, for the error."""
    try:
        found = pkgutil.resolve_name(name)
    except (Exception, SystemExit) as error:
        raise ConfigError(f"{what}: cannot import {name!r}: {import_problem(error)}") from error
    if not isinstance(found, type) or not issubclass(found, base):
        kind = "a class" if base is object else f"a subclass of {base.__module__}.{base.__name__}"
        raise ConfigError(f"{what}: {name!r} is not {kind}")
    return found


def import_problem(error: BaseException) -> str:
    """An installed command, unlike `python -m`, does not import from the current folder."""
    if isinstance(error, ModuleNotFoundError):
        return f"{summary(error)}; install it, or add its folder to PYTHONPATH"
    return summary(error)


def summary(error: BaseException) -> str:
    return f"{type(error).__name__}: {_message(error)}"


def describe(error: BaseException) -> ErrorInfo:
    """Like `ErrorInfo.of`, but sure to encode, whatever the exception's text is or does."""
    trace = _encodable("".join(traceback.format_exception(error)))
    if type(error) is InvalidRequestError:
        field, problem = _encodable(str(error.field)), _encodable(str(error.problem))
        return ErrorInfo(type(error).__name__, problem, field)
    return ErrorInfo(type(error).__name__, _message(error), trace=trace)


def _message(error: BaseException) -> str:
    try:
        return _encodable(str(error))
    except Exception:
        return "(its message cannot be shown)"


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
