"""The home page, the inbox and the audit log."""

from typing import Any

from django.core.paginator import Paginator
from django.utils.http import urlencode

from coevolve.server.models import Experiment, Proposal
from coevolve.server.queries import overview
from coevolve.server.queries.audit_log import find_events
from coevolve.server.queries.job_progress import progress_of
from coevolve.server.queries.lineage import listed
from coevolve.server.queries.proposals import waiting
from coevolve.server.rendering.regions import region

FEW = 8
PAGE = 30
State = Proposal.State
INBOX_VIEWS = {
    "waiting": ("Waiting for a person", ()),
    "gating": ("In the gate", (State.QUEUED, State.GATING)),
    "stopped": ("Did not pass", (State.STOPPED,)),
    "decided": ("Decided", Proposal.DECIDED),
    "all": ("All", tuple(State)),
}


@region("home", "home/home.html#overview", every=1)
def home(page: int) -> dict[str, Any]:
    experiments = Paginator(overview.experiments_by_urgency(), PAGE).get_page(page)
    standings = overview.standings(list(experiments))
    by_status = {
        status: [each for each in standings if each.experiment.status == status] for status in Experiment.Status.values
    }
    return {
        **by_status,
        "page": experiments,
        "standings": standings,
        "waiting": Paginator(listed(waiting()).order_by("id"), FEW).page(1),
        "active_jobs": progress_of(list(overview.active_jobs()[:FEW])),
        "failed_jobs": Paginator(overview.failed_jobs(), FEW).page(1),
    }


@region("inbox", "review/inbox.html#inbox")
def inbox(view: str, experiment: str, page: int) -> dict[str, Any]:
    lists = {}
    for name, (_, states) in INBOX_VIEWS.items():
        own = Proposal.objects.filter(state__in=states).order_by("-id") if states else waiting().order_by("id")
        lists[name] = own.filter(experiment__name=experiment) if experiment else own
    return {
        "view": view,
        "experiment": experiment,
        "tabs": [(name, label, lists[name].count()) for name, (label, _) in INBOX_VIEWS.items()],
        "page": Paginator(listed(lists[view]), PAGE).get_page(page),
        "query": urlencode({"view": view, "experiment": experiment}),
    }


@region("audit", "review/audit.html#audit", every=1)
def audit(filters: dict[str, str], before: int | None) -> dict[str, Any]:
    events = find_events(
        experiment=filters["experiment"],
        actor=filters["actor"],
        action=filters["action"],
        text=filters["q"],
        before=before,
        limit=50,
    )
    return {"events": events, "before": before, "query": urlencode({k: v for k, v in filters.items() if v})}
