"""One trajectory, its large values and images, and what an operator can do to it."""

import base64
from collections import Counter
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import path
from django.utils.csp import CSP
from django.views.decorators.csp import csp_override

from coevolve.schema.errors import Invalid
from coevolve.server.access import Actor
from coevolve.server.actions import annotations
from coevolve.server.actions.commands import send_command
from coevolve.server.queries import steps
from coevolve.server.queries.trajectories import find_trajectory
from coevolve.server.rendering.steps import UNFOLD_CHARACTERS, Fold, image_type, render_steps, value_of
from coevolve.server.web.access import done, form, page
from coevolve.server.web.parameters import whole_number

# An SVG opened in its own tab is a document, and could otherwise run scripts as the user.
IMAGE_CSP: dict[str, Any] = {
    "sandbox": True,
    "default-src": [CSP.NONE],
    "style-src": [CSP.UNSAFE_INLINE],
    "img-src": ["data:"],
}


@page()
def by_key(request: HttpRequest, actor: Actor, run: str, key: str) -> HttpResponse:
    return _show(request, find_trajectory(run, key).pk)


@page()
def by_number(request: HttpRequest, actor: Actor, pk: int) -> HttpResponse:
    return _show(request, pk)


def _show(request: HttpRequest, pk: int) -> HttpResponse:
    trajectory = steps.get_trajectory(pk)
    # Read before the steps: one stored in between is then sent again, which the page ignores, rather than missed.
    cursor = steps.step_cursor(pk)
    latest = request.GET.get("from") == "last"
    first = (steps.window_before(pk, steps.LAST_SEQ + 1) if latest else whole_number(request.GET, "from")) or 0
    window = steps.read_steps(pk, first - 1, steps.WINDOW_STEPS, steps.WINDOW_CHARACTERS)
    context = {
        "trajectory": trajectory,
        "steps": render_steps(pk, window.results),
        "cursor": cursor,
        "first": first,
        "last": steps.LAST_SEQ if window.cursor is None else window.cursor,
        "previous": steps.window_before(pk, first),
        "next": None if window.cursor is None else window.cursor + 1,
        "milestones": [step for step in window.results if step.milestone],
        "processors": Counter(name for step in window.results for name in step.processors).most_common(20),
        "others": steps.other_attempts(trajectory, 10),
    }
    return render(request, "trajectories/trajectory.html", context)


@page()
def value(request: HttpRequest, actor: Actor, pk: int, seq: int, field: str) -> HttpResponse:
    """Whole, as plain text, or with `from` the next stretch for the page."""
    text = value_of(steps.get_step(pk, seq), field)
    start = whole_number(request.GET, "from")
    if start is None:
        response = HttpResponse(text, content_type="text/plain; charset=utf-8")
        response["Content-Disposition"] = f'inline; filename="step-{seq}.txt"'
        return response
    end = min(start + UNFOLD_CHARACTERS, len(text))
    fold = Fold(text[start:end], request.path, end, len(text))
    return render(request, "trajectories/_step.html#fold", {"fold": fold})


@page()
@csp_override(IMAGE_CSP)
def image(request: HttpRequest, actor: Actor, pk: int, seq: int, position: int) -> HttpResponse:
    url = value_of(steps.get_step(pk, seq), f"image-{position}")
    kind = image_type(url)
    if kind is None:
        raise Invalid("Only base64 `data:` images are shown.")
    try:
        response = HttpResponse(base64.b64decode(url.partition(",")[2] + "=="), content_type=kind)
    except ValueError as error:
        raise Invalid("This image is not valid base64.") from error
    response["Cache-Control"] = "max-age=3600"
    return response


@form()
def annotate(request: HttpRequest, actor: Actor, pk: int) -> HttpResponse:
    given = request.POST
    annotations.annotate(actor, pk, given.get("label", ""), given.get("comment", ""), whole_number(given, "step"))
    return done(request, "Saved.")


@form()
def command(request: HttpRequest, actor: Actor, pk: int) -> HttpResponse:
    send_command(actor, pk, request.POST.get("kind", ""), request.POST.get("text", ""))
    return done(request, "Queued. The receipt changes when the agent takes it.")


urlpatterns = [
    path("runs/<str:run>/trajectories/<path:key>", by_key, name="trajectory"),
    path("trajectories/<int:pk>", by_number),
    path("trajectories/<int:pk>/steps/<int:seq>/images/<int:position>", image),
    path("trajectories/<int:pk>/steps/<int:seq>/<slug:field>", value),
    path("trajectories/<int:pk>/annotations", annotate, name="annotate"),
    path("trajectories/<int:pk>/commands", command, name="command"),
]
