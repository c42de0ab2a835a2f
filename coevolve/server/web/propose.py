"""Writing a proposal in the browser."""

from dataclasses import dataclass

from django.http import HttpRequest, HttpResponse, QueryDict
from django.shortcuts import render
from django.urls import path, reverse
from django.utils.http import urlencode

from coevolve.analysis.edits import rebase
from coevolve.schema.errors import Invalid, NotFound
from coevolve.schema.harness import Edits, Files, apply_edits, edits_between
from coevolve.schema.proposals import Candidate, Predictions
from coevolve.server.access import Actor
from coevolve.server.actions import proposals
from coevolve.server.models import Decision, Experiment, HarnessVersion, Proposal
from coevolve.server.queries.addresses import harness_numbered
from coevolve.server.queries.experiments import experiment_named
from coevolve.server.queries.proposals import proposal_numbered
from coevolve.server.web.access import done, page
from coevolve.server.web.parameters import choice, whole_number
from coevolve.server.web.textareas import edited, typed

OPEN_FILES = 6
OPEN_CHARACTERS = 8_000
FILE_FIELD = "file:"


@dataclass
class Draft:
    """Where the editor starts. The form names its base, so a harness that ships meanwhile changes nothing typed."""

    experiment: Experiment
    base: HarnessVersion
    revises: Proposal | None
    carried: Edits | None
    """The revised proposal's edits, restated against the base; None if they conflict with it."""

    @classmethod
    def of(cls, name: str, values: QueryDict) -> Draft:
        experiment = experiment_named(name)
        number, revises = whole_number(values, "base"), whole_number(values, "revises")
        base = experiment.harness if number is None else harness_numbered(experiment, number)
        if revises is None:
            return cls(experiment, base, None, {})
        earlier = proposal_numbered(revises)
        if earlier.experiment != experiment:
            raise Invalid(f"Proposal {revises} belongs to another experiment.")
        return cls(experiment, base, earlier, rebase(earlier.base.files, earlier.candidate.files, base.files))

    @property
    def files(self) -> Files:
        return apply_edits(self.base.files, self.carried or {})

    @property
    def query(self) -> str:
        return urlencode({"base": self.base.number, "revises": self.revises.pk if self.revises else ""})


@page("operate", methods=("GET", "POST"))
def propose(request: HttpRequest, actor: Actor, name: str) -> HttpResponse:
    draft = Draft.of(name, request.GET)
    if request.method == "POST":
        revises = draft.revises.pk if draft.revises else None
        made = proposals.propose(actor, draft.experiment.pk, _candidate(draft, request.POST), draft.base.hash, revises)
        return done(request, "Your proposal goes to the gate.", to=reverse("proposal", args=[made.pk]))
    files, carried = draft.files, draft.carried or {}
    wanted = {request.GET.get("file"), *list(carried)[:OPEN_FILES]}
    if len(files) <= OPEN_FILES:
        wanted |= {path for path, text in files.items() if len(text) <= OPEN_CHARACTERS}
    requests = draft.revises.decisions.filter(kind=Decision.Kind.REQUEST_CHANGES) if draft.revises else []
    context = {
        "draft": draft,
        "experiment": draft.experiment,
        "earlier": draft.revises.candidate if draft.revises else None,
        "requests": requests,
        "files": [(path, files[path] if path in wanted else None) for path in sorted(files, key=lambda p: "/" in p)],
        "deleted": [path for path, text in carried.items() if text is None],
    }
    return render(request, "review/propose.html", context)


@page("operate")
def editor(request: HttpRequest, actor: Actor, name: str) -> HttpResponse:
    """One file's text box, fetched when the file is opened; or an empty one for a new file."""
    if "file" not in request.GET:
        return render(request, "review/propose.html#new_file")
    files, wanted = Draft.of(name, request.GET).files, request.GET["file"]
    if wanted not in files:
        raise NotFound(f"The harness has no file {wanted!r}.")
    return render(request, "review/propose.html#editor", {"path": wanted, "text": files[wanted]})


def _candidate(draft: Draft, form: QueryDict) -> Candidate:
    start, deleted = draft.files, set(form.getlist("delete"))
    files = {
        path: edited(text, form[FILE_FIELD + path]) if FILE_FIELD + path in form else text  # type: ignore[arg-type]
        for path, text in start.items()
        if path not in deleted
    }
    for new_path, text in zip(map(str.strip, form.getlist("new_path")), form.getlist("new_text"), strict=False):
        if new_path in files:
            raise Invalid(f"There already is a file {new_path!r}. Edit it, or give the new one another path.")
        if new_path:
            files[new_path] = typed(text)
        elif text.strip():
            raise Invalid("Give the new file a path.")
    edits = edits_between(draft.base.files, files)
    if not edits:
        raise Invalid("Nothing has changed. Edit, add or delete a file.")
    fixes, risks = (
        [line.strip() for line in form.get(key, "").splitlines() if line.strip()] for key in ("fixes", "risks")
    )
    return Candidate(
        summary=form.get("summary", "").strip(),
        files=edits,
        rationale=typed(form.get("rationale", "")).strip(),
        goal="no_worse" if choice(form, "goal", ("better", "no_worse")) == "no_worse" else "better",
        predictions=Predictions(fixes, risks) if fixes or risks else None,
    )


urlpatterns = [
    path("experiments/<str:name>/propose", propose, name="propose"),
    path("experiments/<str:name>/propose/editor", editor, name="propose_editor"),
]
