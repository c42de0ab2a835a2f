"""The import page. Its script sends the files in pieces, and then the form."""

import msgspec
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import render
from django.urls import path

from coevolve.formats.importers.files import Choices
from coevolve.schema.errors import CoevolveError, Invalid
from coevolve.server.access import Actor
from coevolve.server.actions import uploads
from coevolve.server.models import Run
from coevolve.server.queries.runs import run_summary
from coevolve.server.web.access import form, page
from coevolve.server.web.parameters import whole_number


@page("operate")
def import_page(request: HttpRequest, actor: Actor) -> HttpResponse:
    runs = Run.objects.filter(experiment=None).order_by("-pk").values_list("name", flat=True)[:200]
    return render(request, "imports/import.html", {"runs": runs, "run": request.GET.get("run", "")})


@form()
def upload_piece(request: HttpRequest, actor: Actor, upload: str) -> HttpResponse:
    offset = whole_number(request.GET, "offset") or 0
    try:
        return JsonResponse({"size": uploads.receive(actor, upload, request.GET.get("name", ""), offset, request.body)})
    except CoevolveError as error:
        return JsonResponse({"error": str(error)})


@page("operate")
def import_progress(request: HttpRequest, actor: Actor, upload: str) -> HttpResponse:
    return JsonResponse(msgspec.structs.asdict(uploads.progress_of(actor, upload)))


@form()
def import_upload(request: HttpRequest, actor: Actor, upload: str) -> HttpResponse:
    try:
        imported = uploads.import_upload(actor, upload, request.POST.get("run", "").strip(), _choices(request))
    except CoevolveError as error:
        return render(request, "imports/import.html#result", {"error": str(error)})
    summaries = [run_summary(name) for name in imported.runs]
    return render(request, "imports/import.html#result", {"imported": imported, "summaries": summaries})


def _choices(request: HttpRequest) -> Choices:
    given = {name: request.POST.get(name, "").strip() for name in (*Choices.__struct_fields__, "low", "high")}
    try:
        bounds = [float(given["low"] or 0), float(given["high"])] if given["low"] or given["high"] else []
    except ValueError as error:
        raise Invalid("The lowest and the highest score must be numbers.") from error
    return Choices(
        id_column=given["id_column"],
        score_column=[name for part in given["score_column"].split(",") if (name := part.strip())],
        version_column=given["version_column"],
        score_range=bounds,
        repeat=bool(given["repeat"]),
    )


urlpatterns = [
    path("import", import_page, name="import"),
    path("import/<str:upload>", import_upload),
    path("import/<str:upload>/piece", upload_piece),
    path("import/<str:upload>/progress", import_progress),
]
