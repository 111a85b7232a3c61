"""Turns any exception into a status and an error in OpenAI's shape."""

import logging
from typing import Self

from hotloop.client.server.replies import ErrorDetail, ErrorResponse
from hotloop.protocol.errors import (
    EngineDeadError,
    EngineUnavailableError,
    EngineUnhealthyError,
    HotloopError,
    InvalidRequestError,
    RequestFailedError,
)

_log = logging.getLogger(__name__)
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


class TooLongError(InvalidRequestError):
    """A prompt does not fit in the context. Clients look for its code, and shorten the prompt."""


class ApiError(HotloopError):
    """An error whose message is meant for the caller."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        # JSON inside a JSON string can hold a lone surrogate, which could not be sent back.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status = status
        self.param = param
        self.code = code

    @classmethod
    def of(cls, error: Exception) -> Self:
        """What the caller may know of `error`. The details of our own faults go to the log."""
        if isinstance(error, cls):
            return error
        if isinstance(error, InvalidRequestError):
            code = "context_length_exceeded" if isinstance(error, TooLongError) else None
            return cls(400, str(error), param=error.field, code=code)
        if isinstance(error, RequestFailedError):
            return cls(400, str(error), code="request_failed")
        if isinstance(error, EngineUnavailableError):  # its message may name files
            _log.warning("a request was refused: %s", error)
            problem = "the engine is asleep or paused, or lacks weights"
            return cls(503, problem, code="engine_unavailable")
        if isinstance(error, EngineUnhealthyError):
            _log.warning("a health check failed: %s", error)
            return cls(503, "a replica is frozen, restarting or lost", code="engine_unhealthy")
        if isinstance(error, EngineDeadError):
            _log.error("a request failed: %s", error)
            return cls(503, "the engine has stopped", code="engine_stopped")
        _log.error("a request failed with an internal error", exc_info=error)
        return cls(500, "internal error; the server's log has the details", code="internal_error")

    def response(self) -> ErrorResponse:
        general = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = _TYPES.get(self.status, general)
        return ErrorResponse(ErrorDetail(str(self), kind, self.param, self.code))
