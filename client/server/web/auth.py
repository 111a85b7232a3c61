"""Requires a key: the API key around all routes, and the admin key around each admin route."""

import hashlib
import hmac
import os
from collections.abc import Collection

from starlette.types import ASGIApp, Receive, Scope, Send

from hotloop.client.server.errors import ApiError
from hotloop.client.server.web.wire import error_response


class RequireKey:
    def __init__(
        self, app: ASGIApp, keys: Collection[str], open_paths: Collection[str], kind: str = "API"
    ) -> None:
        self._app, self._kind = app, kind
        self._digests = [_digest(os.fsencode(key)) for key in keys]
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] in self._open_paths or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        problem = (
            f"the {self._kind} key is missing or wrong; send it as 'Authorization: Bearer KEY'"
        )
        await error_response(ApiError(401, problem, code="invalid_api_key"))(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        given = _digest(key)
        # Digests of one length, each compared in full, so that timing says nothing about a key.
        matches = sum(hmac.compare_digest(given, digest) for digest in self._digests)
        return scheme.lower() == b"bearer" and matches > 0


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key.strip()).digest()
