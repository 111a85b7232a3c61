"""The ASGI application: it connects each route to the service."""

import contextlib
from collections.abc import Awaitable, Callable

from msgspec import Struct
from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

import hotloop
from hotloop.client.server.errors import ApiError
from hotloop.client.server.health import Health
from hotloop.client.server.replies import Status, Version
from hotloop.client.server.requests import ModelRequest
from hotloop.client.server.service import Service
from hotloop.client.server.web import openapi, wire
from hotloop.client.server.web.auth import RequireKey
from hotloop.client.server.web.routes import ROUTES, Route
from hotloop.client.server.web.settings import Settings


def build_app(service: Service, settings: Settings) -> ASGIApp:
    queries = _Queries(service, settings)
    routes = [_connect(route, service, queries) for route in ROUTES]
    app: ASGIApp = Starlette(routes=routes, exception_handlers={HTTPException: _no_such_route})
    if settings.api_key:
        app = RequireKey(app, settings.api_key, {r.path for r in ROUTES if not r.needs_key})
    if settings.allowed_origins:  # outermost, since a browser's preflight carries no key
        app = CORSMiddleware(
            app,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"] if settings.allowed_methods is None else settings.allowed_methods,
            allow_headers=["*"] if settings.allowed_headers is None else settings.allowed_headers,
            allow_credentials=settings.allow_credentials,
            expose_headers=["Retry-After"],
        )
    return app


class _Queries:
    """A method for each GET route, under the route's name."""

    def __init__(self, service: Service, settings: Settings) -> None:
        self._service = service
        self._health = Health(service.engine, settings.health_timeout)
        self._document = openapi.document(hotloop.__version__, bool(settings.api_key))

    async def models(self) -> object:
        return self._service.models()

    async def model(self, model: str) -> object:
        return self._service.model(model)

    async def health(self) -> object:
        await self._health.check()
        return Status()

    async def ready(self) -> object:
        self._service.admission.check_open()
        return await self.health()

    async def version(self) -> object:
        return Version(hotloop.__version__)

    async def openapi(self) -> object:
        return self._document


class _Post:
    """Plain ASGI, so that nothing stands between a token and the socket."""

    def __init__(self, service: Service, kind: type[ModelRequest]) -> None:
        self._service = service
        self._kind = kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            with contextlib.suppress(ClientDisconnect):
                body = await wire.read_body(Request(scope, receive))
                await wire.until_disconnect(self._reply(body, scope, receive, send), receive)
        except Exception as error:
            await wire.error_response(error)(scope, receive, send)

    async def _reply(self, body: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        request = await self._service.parse(body, self._kind)
        async with self._service.answer(request) as reply:
            if isinstance(reply, Struct):
                await wire.json_response(reply)(scope, receive, send)
            else:
                await wire.send_events(reply, send)


def _connect(route: Route, service: Service, queries: _Queries) -> routing.Route:
    if route.request is not None:
        return routing.Route(route.path, _Post(service, route.request), methods=["POST"])
    path = route.path.replace("}", ":path}")  # a model's name may hold slashes
    return routing.Route(path, _get(getattr(queries, route.name)), methods=["GET"])


def _get(query: Callable[..., Awaitable[object]]) -> Callable[[Request], Awaitable[Response]]:
    async def endpoint(request: Request) -> Response:
        try:
            return wire.json_response(await query(**request.path_params))
        except Exception as error:
            return wire.error_response(error)

    return endpoint


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    problem = f"this server has no route {request.method} {request.scope['path'][:200]}"
    return wire.error_response(ApiError(error.status_code, problem), error.headers)
