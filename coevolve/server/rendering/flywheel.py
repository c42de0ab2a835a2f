"""The live part of an experiment's training data page."""

from collections import Counter
from typing import Any

from coevolve.rewards.competence import WEIGHTS
from coevolve.server.models import Experiment, Hint
from coevolve.server.queries.competence import competences
from coevolve.server.queries.curation import curations
from coevolve.server.rendering.regions import region

LISTED = 20
MEANINGS = {
    "mastered": "Mean reward of 90% or more",
    "unstable": "In between, or passed only once",
    "failing": "Mean reward of 10% or less",
    "new": "Not rolled out yet",
    "unscored": "No rollout was scored",
}


@region("experiment_data", "datasets/data.html#data", every=1)
def data(pk: int) -> dict[str, Any]:
    experiment = Experiment.objects.get(pk=pk)
    levels: Counter[str] = Counter(known.level for known in competences(experiment).values())
    weights: dict[Any, float] = WEIGHTS
    added = experiment.tasks.exclude(round=None).select_related("round").order_by("-pk")
    hints = Hint.objects.filter(round__experiment=experiment).select_related("round", "task").order_by("-pk")
    return {
        "experiment": experiment,
        "datasets": experiment.datasets.select_related("job__round")
        .prefetch_related("checkpoints")
        .order_by("-pk")[:100],
        "levels": [(level, meaning, levels[level], weights[level]) for level, meaning in MEANINGS.items()],
        "waiting": curations(experiment, decided=False).count(),
        "added": added[:LISTED],
        "added_count": added.count(),
        "last_addition": experiment.events.filter(action="tasks.add").last(),
        "hints": hints[:LISTED],
        "hint_count": hints.count(),
    }
