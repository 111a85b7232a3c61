"""Generates the OpenAPI document from the routes and their msgspec types."""

import re
from http import HTTPStatus
from typing import Any

import msgspec

from hotloop.client.server.replies import ErrorResponse
from hotloop.client.server.web.routes import ADMIN_ROUTES, ROUTES, Route

_FORM = "multipart/form-data"


def document(version: str, has_key: bool, has_admin: bool) -> dict[str, Any]:
    routes = ROUTES + ADMIN_ROUTES if has_admin else ROUTES
    used = (kind for route in routes for kind in (_body(route), *_replies(route), *route.events))
    kinds = list(dict.fromkeys([ErrorResponse, *filter(None, used)]))
    found, components = msgspec.json.schema_components(
        kinds, ref_template="#/components/schemas/{name}"
    )
    schemas = dict(zip(kinds, found, strict=True))
    paths = {
        route.path: {route.method.lower(): _operation(route, schemas, has_key)} for route in routes
    }
    keys = [name for name, is_set in (("key", has_key), ("admin_key", has_admin)) if is_set]
    schemes = {name: {"type": "http", "scheme": "bearer"} for name in keys}
    security = {"securitySchemes": schemes} if schemes else {}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Hotloop", "version": version},
        "paths": paths,
        "components": {"schemas": components} | security,
    }


def _operation(route: Route, schemas: dict[Any, Any], has_key: bool) -> dict[str, Any]:
    def json(*kinds: Any) -> dict[str, Any]:
        each = [schemas[kind] for kind in kinds]
        return {"application/json": {"schema": {"anyOf": each} if each[1:] else each[0]}}

    guarded = route.options is not None or (has_key and route.needs_key)
    content = json(*_replies(route))
    if route.response is str:
        content = {"text/plain": {"schema": schemas[str]}}
    if route.is_form:
        content["text/plain"] = {"schema": {"type": "string"}}
    if route.events:
        content["text/event-stream"] = _stream(route, [schemas[kind] for kind in route.events])
    replies = {"200": {"description": "OK", "content": content}}
    for status in sorted([*route.errors, *([401] if guarded else []), 500]):
        phrase = HTTPStatus(status).phrase
        replies[str(status)] = {"description": phrase, "content": json(ErrorResponse)}
    operation: dict[str, Any] = {"operationId": route.name, "summary": route.summary}
    if names := re.findall(r"{(\w+)}", route.path):
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in names
        ]
    if route.in_query and (parameters := _query(route.options)):
        operation["parameters"] = parameters
    if body := _body(route):
        required = any(field.required for field in msgspec.structs.fields(body))
        operation["requestBody"] = {
            "required": bool(route.request) or required,
            "content": {_FORM: {"schema": schemas[body]}} if route.is_form else json(body),
        }
    if guarded:
        operation["security"] = [{"admin_key" if route.options else "key": []}]
    return operation | {"responses": replies}


def _body(route: Route) -> Any:
    return None if route.in_query else route.request or route.options


def _replies(route: Route) -> tuple[Any, ...]:
    return route.response if isinstance(route.response, tuple) else (route.response,)


def _query(options: Any) -> list[dict[str, Any]]:
    fields = msgspec.json.schema(options)["$defs"][options.__name__]["properties"]
    return [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]


def _stream(route: Route, kinds: list[Any]) -> dict[str, Any]:
    """Describes one event, whose `data` is JSON inside a string."""
    data: dict[str, Any] = {
        "type": "string",
        "contentMediaType": "application/json",
        "contentSchema": {"anyOf": kinds},
    }
    fields = {"event": {"type": "string"}, "data": data}
    if not route.named_events:
        fields = {"data": {"anyOf": [data, {"const": "[DONE]"}]}}
    event = {"type": "object", "properties": fields, "required": list(fields)}
    return {"schema": event | {"description": "With stream=true: each server-sent event."}}
