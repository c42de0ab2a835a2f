"""The view that serves each endpoint. Separate from `endpoints`, so that commands call handlers without loading DRF."""

import logging
from typing import Any

import msgspec
from django.core.exceptions import TooManyFieldsSent
from django.db import OperationalError
from django.http import HttpResponse, HttpResponseBase
from django.urls import URLPattern, path
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import APIException
from rest_framework.request import Request
from rest_framework.views import APIView

from coevolve.schema.errors import Invalid
from coevolve.schema.nesting import check_nesting
from coevolve.server.access import Actor
from coevolve.server.api.endpoints import (
    ENDPOINTS,
    STATUSES,
    UNAVAILABLE,
    Endpoint,
    RawBody,
    decode_body,
    decode_query,
    json_response,
)
from coevolve.server.models import User
from coevolve.server.queries.actors import actor_for

logger = logging.getLogger(__name__)


class TokenOrReadingSession(BaseAuthentication):
    """A browser's session may read; only a token may write, so the API needs no CSRF check."""

    def authenticate(self, request: Request) -> tuple[None, Actor | None]:
        if authorization := request.headers.get("Authorization"):
            return None, actor_for(authorization)
        user = request._request.user
        return None, user.actor if request.method == "GET" and isinstance(user, User) else None


class EndpointView(APIView):
    authentication_classes = [TokenOrReadingSession]
    permission_classes: list[Any] = []
    endpoints: dict[str, Endpoint] = {}

    def perform_content_negotiation(self, request: Request, force: bool = False) -> tuple[None, None]:  # type: ignore[override]
        return None, None

    def get(self, request: Request, **arguments: Any) -> HttpResponseBase:
        declared = self.endpoints.get(request.method or "")
        if declared is None:
            return json_response({"error": f"This route takes {' or '.join(self.endpoints)}."}, 405)
        actor = declared.authorize(request.auth)  # type: ignore[arg-type]
        if declared.body:
            arguments["body"] = decode_body(request.body, declared.body, request.content_type)
            if declared.body is not RawBody:
                check_nesting(msgspec.to_builtins(arguments["body"]), "The request body")
        if declared.query:
            arguments["query"] = decode_query(request.query_params, declared.query)
        result = declared.handler(actor, **arguments)
        return result if isinstance(result, HttpResponseBase) else json_response(result)

    post = put = patch = delete = options = get  # type: ignore[assignment]

    def handle_exception(self, exc: Exception) -> HttpResponse:  # type: ignore[override]
        error = Invalid("The query has too many fields.") if isinstance(exc, TooManyFieldsSent) else exc
        if isinstance(error, APIException):
            return json_response({"error": str(error.detail)}, error.status_code)
        if isinstance(error, OperationalError):
            logger.error("%s %r failed: %s", self.request.method, self.request.path, error)
            return json_response({"error": UNAVAILABLE}, 503)
        if type(error) not in STATUSES:
            raise error
        return json_response({"error": str(error)}, STATUSES[type(error)])


def url_patterns() -> list[URLPattern]:
    by_route: dict[str, dict[str, Endpoint]] = {}
    for declared in ENDPOINTS:
        by_route.setdefault(declared.path, {})[declared.method] = declared
    return [path(route[1:], EndpointView.as_view(endpoints=methods)) for route, methods in by_route.items()]
