"""Stat loggers: the operator's own objects, which are handed the engine's metrics at intervals."""

import contextlib
import logging
import pkgutil
import threading
from collections.abc import Callable, Sequence
from typing import Protocol

from hotloop.client.fleet.calls import Replies, results_of
from hotloop.client.host import Background
from hotloop.client.session import Session
from hotloop.client.telemetry.metrics import Metric, name_measures
from hotloop.client.transport.base import Transport
from hotloop.protocol.args import EngineArgs
from hotloop.protocol.errors import ConfigError, EngineDeadError
from hotloop.protocol.messages import GetMetrics
from hotloop.protocol.plugins import import_problem

_log = logging.getLogger(__name__)
_EXIT_SECONDS = 5
_LAST_CALL_SECONDS = 2


class StatLogger(Protocol):
    def log(self, metrics: list[Metric]) -> None:
        """Called on a thread of its own, with what `get_metrics` would return."""


StatLoggerFactory = Callable[[EngineArgs], StatLogger]


def make_loggers(args: EngineArgs, factories: Sequence[StatLoggerFactory]) -> list[StatLogger]:
    loggers = []
    for source in [*(args.stat_loggers or ()), *factories]:
        try:
            logger = (pkgutil.resolve_name(source) if isinstance(source, str) else source)(args)
        except Exception as error:
            problem = import_problem(error)
            raise ConfigError(f"stat_loggers: {source!r} cannot be made: {problem}") from error
        if not callable(getattr(logger, "log", None)):
            raise ConfigError(f"stat_loggers: {source!r} made {logger!r}, which has no log method")
        loggers.append(logger)
    return loggers


class Monitor:
    """A client of its own, so that it keeps time whether or not any other client is listening."""

    def __init__(self, transport: Transport, args: EngineArgs, loggers: list[StatLogger]) -> None:
        self._session, self._args, self._loggers = Session(transport), args, loggers
        self._closing = threading.Event()
        self._thread = Background("hotloop-stats", self._run)

    def finish(self) -> None:
        """Have the last interval logged, if the cores answer soon."""
        self._closing.set()
        self._thread.join(_LAST_CALL_SECONDS)

    def close(self) -> None:
        self._closing.set()
        self._session.transport.hang_up()
        self._thread.join(_EXIT_SECONDS)

    def _run(self) -> None:
        with contextlib.closing(self._session) as session:
            try:
                config = session.handshake()
            except Exception:
                return  # whoever started the engine is told why it failed
            name, is_last = self._args.model_names[0], False
            with contextlib.suppress(EngineDeadError):
                while not is_last:
                    is_last = self._closing.wait(self._args.stats_interval)
                    measures = results_of(self._ask())
                    self._log(name_measures(measures, session.restarts, config, name))

    def _ask(self) -> Replies:
        answers: list[Replies] = []
        self._session.poll()
        self._session.call(GetMetrics(), answers.append, waits=False)
        while not answers:
            self._session.wait()
        return answers[0]

    def _log(self, metrics: list[Metric]) -> None:
        for logger in self._loggers:
            try:
                logger.log(metrics)
            except Exception:
                _log.exception("the stat logger %r failed", logger)
