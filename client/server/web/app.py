"""The ASGI application: it connects each route to the service."""

import asyncio

from msgspec import Struct
from starlette import routing
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

import hotloop
from hotloop.client.server import limits, parsing
from hotloop.client.server.admin.messages import Options
from hotloop.client.server.admin.service import Admin
from hotloop.client.server.errors import ApiError
from hotloop.client.server.pooling_messages import PoolingRequest
from hotloop.client.server.replies import Status, Version
from hotloop.client.server.requests import GenerationRequest, ModelRequest
from hotloop.client.server.service import Service
from hotloop.client.server.settings import Settings
from hotloop.client.server.speech_messages import TranscriptionRequest
from hotloop.client.server.web import openapi, wire
from hotloop.client.server.web.auth import RequireKey
from hotloop.client.server.web.routes import ADMIN_ROUTES, ROUTES, Route
from hotloop.client.telemetry.metrics import PROMETHEUS_TYPE, prometheus_text

_TRACE_HEADERS = ("traceparent", "tracestate")


def build_app(service: Service, settings: Settings) -> ASGIApp:
    queries = _Queries(service, settings)
    admin = Admin(service.engine, service.catalog, settings.admin_folder)
    admin_keys = settings.admin_key or []
    routes = []
    for route in ROUTES + ADMIN_ROUTES if admin_keys else ROUTES:
        endpoint: ASGIApp = _Endpoint(route, service, queries, admin)
        if route.options is not None:  # here, so that no spelling of its path can get around it
            endpoint = RequireKey(endpoint, admin_keys, (), "admin")
        path = route.path.replace("}", ":path}")  # a model's name may hold slashes
        routes += [routing.Route(path + end, endpoint) for end in ("/", "")]
    # A bare router, since each of Starlette's usual layers would handle every chunk of a stream.
    app: ASGIApp = routing.Router(routes, redirect_slashes=False, default=_no_such_route)
    if settings.api_key:
        open_paths = {route.path for route in ROUTES if not route.needs_key}
        app = RequireKey(app, settings.api_key + admin_keys, open_paths)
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
        self._health_timeout = settings.health_timeout
        self._prefix = settings.metrics_prefix
        self._document = openapi.document(
            hotloop.__version__, bool(settings.api_key), bool(settings.admin_key)
        )

    async def models(self) -> object:
        return await self._service.catalog.cards()

    async def model(self, model: str) -> object:
        return await self._service.catalog.card(model)

    async def health(self) -> object:
        await self._service.engine.check_health(self._health_timeout)
        return Status()

    async def ready(self) -> object:
        self._service.admission.check_open()
        await self._service.engine.check_ready(self._health_timeout)
        return Status()

    async def metrics(self) -> object:
        asking = asyncio.create_task(self._service.engine.get_metrics(self._prefix))
        try:
            # A core answers between steps, and so may be late without being unhealthy.
            while not (await asyncio.wait([asking], timeout=self._health_timeout))[0]:
                await self.health()
        finally:
            asking.cancel()
        metrics = asking.result()
        for metric in metrics:
            metric.labels["model_name"] = self._service.catalog.names[0]
        return Response(prometheus_text(metrics, self._prefix), media_type=PROMETHEUS_TYPE)

    async def version(self) -> object:
        return Version(hotloop.__version__)

    async def openapi(self) -> object:
        return self._document


class _Endpoint:
    """Plain ASGI, so that nothing stands between a token and the socket."""

    def __init__(self, route: Route, service: Service, queries: _Queries, admin: Admin) -> None:
        self._route = route
        self._service = service
        self._queries = queries
        self._admin = admin
        self._methods = ["POST"] if route.method == "POST" else ["GET", "HEAD"]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            if request.method not in self._methods:
                error = ApiError(405, f"this route takes {self._methods[0]}, not {request.method}")
                allowed = {"Allow": ", ".join(self._methods)}
                await wire.error_response(error, allowed)(scope, receive, send)
            elif (kind := self._route.options) is not None:
                # Not cancelled if the caller leaves: a change that has begun is seen through.
                content = await self._admin.answer(self._route.name, await _options(request, kind))
                await wire.json_response(content)(scope, receive, send)
            elif self._route.request is None:
                content = await getattr(self._queries, self._route.name)(**request.path_params)
                response = content if isinstance(content, Response) else wire.json_response(content)
                await response(scope, receive, send)
            else:
                answer = self._transcribe if self._route.is_form else self._reply
                reply = answer(request, await wire.read_body(request), send)
                await wire.until_disconnect(reply, receive)
        except ClientDisconnect:
            pass
        except Exception as error:
            await wire.error_response(error)(scope, receive, send)

    async def _reply(self, request: Request, body: bytes, send: Send) -> None:
        assert self._route.request is not None
        parsed = await self._service.parse(body, self._route.request)
        del body  # a stream may last for minutes
        headers = request.headers
        if isinstance(parsed, GenerationRequest | PoolingRequest) and parsed.request_id is None:
            parsed.request_id = headers.get("x-request-id", "")[: limits.MAX_REQUEST_ID]
        trace = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        async with self._service.answer(parsed, trace or None) as reply:
            if isinstance(reply, Struct):
                await wire.json_response(reply)(request.scope, request.receive, send)
            else:
                await wire.send_events(reply, send, self._route.named_events, _has_logprobs(parsed))

    async def _transcribe(self, request: Request, body: bytes, send: Send) -> None:
        headers, kind = request.headers, self._route.request
        assert kind and issubclass(kind, TranscriptionRequest)
        form = await self._service.parse_form(body, headers.get("content-type", ""), kind)
        del body
        trace = {name: headers[name] for name in _TRACE_HEADERS if name in headers}
        async with self._service.transcribe(form, trace or None) as reply:
            if isinstance(reply, Struct):
                await wire.json_response(reply)(request.scope, request.receive, send)
            elif isinstance(reply, str):
                await PlainTextResponse(reply)(request.scope, request.receive, send)
            else:
                await wire.send_events(reply, send, named=False, ahead=False)


async def _options(request: Request, kind: type[Options]) -> Options:
    """From the query and the body alike, so that none is ignored for being in the wrong place."""
    body, query = await wire.read_body(request), request.query_params
    fields = {name: query.getlist(name) if name == "tags" else query[name] for name in query}
    return parsing.convert(fields | (parsing.decode(body) if body else {}), kind)


def _has_logprobs(request: ModelRequest) -> bool:
    asked = getattr(request, "logprobs", None)
    return asked is not None and asked is not False


async def _no_such_route(scope: Scope, receive: Receive, send: Send) -> None:
    problem = f"this server has no route {scope['method']} {scope['path'][:200]}"
    await wire.error_response(ApiError(404, problem))(scope, receive, send)
