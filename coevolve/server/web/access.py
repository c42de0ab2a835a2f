"""What every page shares: sign-in, permission, and telling the user how an action went."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse, HttpResponseBase, HttpResponseNotAllowed, HttpResponseRedirect
from django.shortcuts import render
from django.utils.cache import patch_cache_control
from django.utils.http import url_has_allowed_host_and_scheme
from django_htmx.http import HttpResponseClientRedirect

from coevolve.schema.errors import CoevolveError, Conflict, Forbidden, NotFound
from coevolve.server.access import Actor, Permission
from coevolve.server.models import User
from coevolve.server.rendering.regions import abilities

View = Callable[..., HttpResponseBase]
_PROBLEMS = {Forbidden: (403, "Not allowed"), NotFound: (404, "Not found"), Conflict: (409, "That has changed")}


def page(permission: Permission = "view", *, methods: tuple[str, ...] = ("GET",)) -> Callable[[View], View]:
    """The view is called as `view(request, actor, **route)`, and may raise any CoevolveError."""

    def decorate(view: View) -> View:
        @wraps(view)
        def guarded(request: HttpRequest, **route: Any) -> HttpResponseBase:
            if ("GET" if request.method == "HEAD" else request.method) not in methods:
                return HttpResponseNotAllowed(methods)
            actor = _actor(request)
            if actor is None and _in_place(request):
                return problem(request, 401, "", "You are signed out. Sign in from another tab, then reload.")
            if actor is None:
                return HttpResponseRedirect("/login")
            try:
                actor.require(permission)
                response = view(request, actor, **route)
            except CoevolveError as error:
                status, title = _PROBLEMS.get(type(error), (400, "That did not work"))
                return problem(request, status, title, str(error))
            if isinstance(response, HttpResponseRedirect) and _in_place(request):
                return HttpResponseClientRedirect(response.url)
            patch_cache_control(response, private=True)
            return response

        # The test that walks every route reads these.
        guarded.__dict__.update(permission=permission, methods=methods)
        return guarded

    return decorate


def form(permission: Permission = "operate") -> Callable[[View], View]:
    return page(permission, methods=("POST",))


def done(request: HttpRequest, message: str, to: str = "") -> HttpResponse:
    """Report success and go `to` a page. Without one, the form is cleared and live regions show the change."""
    if _in_place(request) and not to:
        response = _flash(request, "success", message)
        response["HX-Trigger"] = "done"
        return response
    messages.success(request, message)
    referer = request.headers.get("Referer", "")
    return HttpResponseRedirect(
        to or (referer if url_has_allowed_host_and_scheme(referer, {request.get_host()}) else "/")
    )


def problem(request: HttpRequest, status: int, title: str, message: str) -> HttpResponse:
    if _in_place(request):
        # The page stays as it is, with whatever was typed. htmx shows only a successful response.
        return _flash(request, "error", message)
    return render(request, "error.html", {"status": status, "title": title, "message": message}, status=status)


def viewer(request: HttpRequest) -> dict[str, Any]:
    """A template context processor."""
    actor = _actor(request)
    return {"actor": actor, "can": abilities(actor) if actor else {}}


def _actor(request: HttpRequest) -> Actor | None:
    user = getattr(request, "user", None)
    return user.actor if isinstance(user, User) else None


def _in_place(request: HttpRequest) -> bool:
    return "HX-Request" in request.headers


def _flash(request: HttpRequest, level: str, message: str) -> HttpResponse:
    response = render(request, "base.html#flash", {"level": level, "message": message})
    response["HX-Retarget"], response["HX-Reswap"] = "#flash", "innerHTML"
    return response
