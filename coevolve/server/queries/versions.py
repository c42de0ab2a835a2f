"""Finding harness versions and checkpoints, and walking their lineage."""

from coevolve.schema.errors import Invalid, NotFound
from coevolve.server.models import Checkpoint, Experiment, HarnessVersion


def find_harness(experiment: Experiment, name: str) -> HarnessVersion:
    """By `current`, label (`h3`) or the start of its hash."""
    if name == "current":
        return experiment.harness
    if name[:1] == "h" and name[1:].isdecimal() and len(name) < 10:
        found = list(experiment.harnesses.filter(number=int(name[1:])))
    else:
        found = list(experiment.harnesses.filter(hash__startswith=name)[:2])
    if not found:
        raise NotFound(f"{experiment.name} has no harness {name!r}. Name one by label, such as h0, or by hash.")
    if len(found) > 1:
        raise Invalid(f"Several harness hashes start with {name!r}.")
    return found[0]


def find_checkpoint(experiment: Experiment, label: str) -> Checkpoint:
    found = next((checkpoint for checkpoint in experiment.checkpoints.all() if checkpoint.label == label), None)
    if found is None:
        raise NotFound(f"{experiment.name} has no checkpoint {label!r}. Name one by label, such as c0.")
    return found


def lineage[V: (HarnessVersion, Checkpoint)](version: V) -> dict[int, float]:
    """The gate level of this version and of each ancestor, by id, newest first."""
    rows = type(version).objects.filter(experiment_id=version.experiment_id, shipped=True)
    known = {pk: (parent, level) for pk, parent, level in rows.values_list("pk", "parent_id", "gate_level")}
    levels: dict[int, float] = {}
    pk: int | None = version.pk
    while pk is not None:
        parent, levels[pk] = known[pk]
        pk = parent
    return levels


def best_in_lineage[V: (HarnessVersion, Checkpoint)](version: V) -> int:
    """The id of the version that measured best on the gate split; the newest on a tie."""
    levels = lineage(version)
    return max(levels, key=levels.__getitem__)


def pair_label(harness: HarnessVersion, checkpoint: Checkpoint) -> str:
    return f"{harness.label} + {checkpoint.label}"
