"""The middleware that makes NUL characters visible, and the error pages."""

from collections.abc import Callable

from django.core.exceptions import DisallowedHost
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.template.loader import render_to_string

from coevolve.server.rendering.regions import show_nul
from coevolve.server.web.access import problem

Handler = Callable[[HttpRequest], HttpResponseBase]


def replace_nul_in_html(get_response: Handler) -> Handler:
    """Middleware that applies `show_nul` to every HTML response."""

    def respond(request: HttpRequest) -> HttpResponseBase:
        response = get_response(request)
        is_page = response.get("Content-Type", "").startswith("text/html")
        if is_page and isinstance(response, HttpResponse) and b"\0" in response.content:
            response.content = show_nul(response.content.decode())
            response["Content-Length"] = len(response.content)
        return response

    return respond


def bad_request(request: HttpRequest, exception: Exception) -> HttpResponse:
    if not isinstance(exception, DisallowedHost):
        return _bare(400, "Bad request", "The request is malformed, or has too many fields or files.")
    return _bare(400, "Bad request", "To reach this server under another name, set COEVOLVE_PUBLIC_URL.")


def stale_form(request: HttpRequest, reason: str = "") -> HttpResponse:
    return problem(request, 403, "Not allowed", "This form has expired. Copy what you typed, reload and try again.")


def not_found(request: HttpRequest, exception: Exception) -> HttpResponse:
    return problem(request, 404, "Not found", "There is nothing at this address.")


def server_error(request: HttpRequest) -> HttpResponse:
    return _bare(500, "Something went wrong", "The server's log has the details.")


def _bare(status: int, title: str, message: str) -> HttpResponse:
    """Without the session or the database, either of which may be the fault."""
    context = {"status": status, "title": title, "message": message}
    return HttpResponse(render_to_string("error.html", context), status=status)
