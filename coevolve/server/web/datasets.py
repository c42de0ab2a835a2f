"""The preview of an export, whose choices live in the URL, and a frozen dataset."""

from typing import Any
from urllib.parse import urlencode

from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.urls import path

from coevolve.rewards.options import DESCRIPTIONS, METHODS, PARAMETERS, read_options
from coevolve.server.access import Actor
from coevolve.server.queries.dataset_attempts import trainable_runs
from coevolve.server.queries.dataset_plans import dataset_numbered, summary_of
from coevolve.server.queries.dataset_summary import DatasetSummary, explained
from coevolve.server.queries.datasets import Dataset
from coevolve.server.queries.runs import find_run
from coevolve.server.web.access import page

OTHER_RUNS = 50
REGIMES = {
    "progress": "Mostly failing: milestones are rewarded",
    "outcome": "Mixed: only success counts",
    "efficiency": "Mostly passing: tokens are penalised",
}


@page()
def dataset(request: HttpRequest, actor: Actor, name: str) -> HttpResponse:
    run = find_run(name)
    method = read_options({"method": request.GET.get("method") or None}).chosen_method
    # After a change of method, the form still sends the last method's parameters.
    given = {"method": method, **{key: request.GET[key] for key in PARAMETERS[method] if request.GET.get(key)}}
    options = read_options(given)
    summary = Dataset([name, *request.GET.getlist("run")], options).preview()
    others = trainable_runs().filter(experiment=run.experiment).order_by("-pk").values_list("name", flat=True)
    values = [(key, DESCRIPTIONS[key], getattr(options, key)) for key in PARAMETERS[method]]
    context = {
        "run": run,
        "methods": METHODS,
        "numbers": [value for value in values if not isinstance(value[2], bool)],
        "flags": [value for value in values if isinstance(value[2], bool)],
        "others": [other for other in dict.fromkeys([*summary.runs, *others[:OTHER_RUNS]]) if other != name],
        "query": urlencode({"run": summary.runs, **given}, doseq=True),
    }
    return render(request, "datasets/dataset.html", context | _explained(summary))


@page()
def frozen(request: HttpRequest, actor: Actor, number: int) -> HttpResponse:
    dataset = dataset_numbered(number)
    summary = summary_of(dataset)
    used = ((name, dataset.options.get(name, False)) for name in PARAMETERS[summary.method])
    parameters = [(name, value) for name, value in used if value is not False]
    return render(
        request, "datasets/frozen.html", {"dataset": dataset, "parameters": parameters, **_explained(summary)}
    )


def _explained(summary: DatasetSummary) -> dict[str, Any]:
    return {
        "summary": summary,
        "excluded": explained(summary.excluded),
        "unusable": explained(summary.unusable_groups),
        "regimes": [(regime, text, summary.regimes.get(regime, 0)) for regime, text in REGIMES.items()],
        "figure": _distribution(summary.advantages),
    }


def _distribution(counts: dict[float, int]) -> dict[str, Any]:
    reach = max([1.0, *map(abs, counts)]) + 0.2
    bars = {
        "type": "bar",
        "x": list(counts),
        "y": list(counts.values()),
        "width": 0.09,
        "marker": {"color": "var(--model)"},
        "hovertemplate": "Advantage near %{x}: %{y:,}<extra></extra>",
    }
    layout = {
        "xaxis": {"title": {"text": "Advantage"}, "range": [-reach, reach]},
        "yaxis": {"title": {"text": "Rows"}, "dtick": 1 if max([0, *counts.values()]) < 8 else None},
        "showlegend": False,
    }
    return {"data": [bars], "layout": layout}


urlpatterns = [
    path("runs/<str:name>/dataset", dataset, name="dataset"),
    path("datasets/<int:number>", frozen, name="frozen_dataset"),
]
