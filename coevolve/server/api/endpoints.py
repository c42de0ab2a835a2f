"""One declaration per route, from which its view, its permission check and its OpenAPI entry all follow."""

import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import msgspec
from asgiref.sync import sync_to_async
from django.http import HttpResponse, QueryDict, StreamingHttpResponse

from coevolve.schema.errors import CoevolveError, Conflict, Forbidden, Invalid, NotFound
from coevolve.server.access import Actor, Permission
from coevolve.server.api.reported import decode_json
from coevolve.server.limits import TooFast, TooLarge

PREFIX = "api/v1/"


class Unauthenticated(CoevolveError):
    def __init__(self) -> None:
        super().__init__("Send a valid token as `Authorization: Bearer …`. `coevolve token create` makes one.")


STATUSES = {
    Invalid: 400,
    Unauthenticated: 401,
    Forbidden: 403,
    NotFound: 404,
    Conflict: 409,
    TooLarge: 413,
    TooFast: 429,
}
UNAVAILABLE = "The server cannot use its database just now. Try again."


@dataclass(frozen=True)
class Endpoint:
    method: str
    route: str
    """A Django route below /api/v1/, or from the root if it starts with a slash."""
    permission: Permission
    handler: Callable[..., Any]
    """Takes `actor`, the route's parameters, and `body` or `query` if declared. It documents the route."""
    body: type | None
    query: type | None
    direct: bool
    """Served by `api.direct`, outside Django's request cycle."""

    @property
    def path(self) -> str:
        return self.route if self.route.startswith("/") else f"/{PREFIX}{self.route}"

    def authorize(self, actor: Actor | None) -> Actor:
        if actor is None:
            raise Unauthenticated
        actor.require(self.permission)
        return actor


@dataclass(frozen=True)
class RawBody:
    """As an endpoint's `body`: the handler decodes it."""

    content: bytes
    content_type: str
    """In lower case, without parameters."""


@dataclass(frozen=True)
class NotYet:
    """From a direct endpoint: hold the request and ask again, and after `seconds` answer `otherwise`."""

    seconds: float
    otherwise: object


@dataclass(frozen=True)
class Together:
    """From a direct write: call `action` with the items of all the requests that wait, for a result each."""

    action: Callable[[list[Any]], list[Any]]
    item: object


ENDPOINTS: list[Endpoint] = []


def endpoint[Handler: Callable[..., Any]](
    method: str,
    route: str,
    permission: Permission,
    *,
    body: type | None = None,
    query: type | None = None,
    direct: bool = False,
) -> Callable[[Handler], Handler]:
    """The handler returns something that msgspec can encode, or a Django response."""

    def register(handler: Handler) -> Handler:
        ENDPOINTS.append(Endpoint(method, route, permission, handler, body, query, direct))
        return handler

    return register


def decode_body(raw: bytes, shape: type, content_type: str = "") -> Any:
    if shape is RawBody:
        return RawBody(raw, content_type.partition(";")[0].strip().lower())
    try:
        return decode_json(raw or b"{}", shape)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Invalid(f"The request body is not valid: {error}") from error
    except RecursionError as error:
        raise Invalid("The request body is nested too deeply.") from error


@cache
def _list_fields(shape: type) -> set[str]:
    return {field.name for field in msgspec.structs.fields(shape) if getattr(field.type, "__origin__", None) is list}


def decode_query(query: QueryDict, shape: type) -> Any:
    values = {name: given if name in _list_fields(shape) else given[-1] for name, given in query.lists()}
    try:
        return msgspec.convert(values, shape, strict=False)
    except msgspec.ValidationError as error:
        raise Invalid(f"The query is not valid: {error}") from error


def json_response(value: object, status: int = 200) -> HttpResponse:
    return HttpResponse(msgspec.json.encode(value), content_type="application/json", status=status)


def jsonl_response(rows: Iterator[object]) -> StreamingHttpResponse:
    """Streams in constant memory. Under ASGI, Django would read a plain iterator to its end before sending."""

    def next_chunk() -> bytes:
        return msgspec.json.Encoder().encode_lines(itertools.islice(rows, 100))

    async def chunks() -> AsyncIterator[bytes]:
        while chunk := await sync_to_async(next_chunk)():
            yield chunk

    return StreamingHttpResponse(chunks(), content_type="application/jsonl")
