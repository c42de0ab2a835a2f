"""What each stage of an evolve job stored. Any program can be an evolver, so any shape can turn up."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from coevolve.schema.digest import Digest, Plan
from coevolve.schema.proposals import Citation, Finding
from coevolve.server.models import Job, Trajectory

OTHER_CHARACTERS = 20_000


class Drafted(msgspec.Struct):
    summary: str
    kind: str = ""
    rationale: str = ""
    paths: list[str] = []


class EvolverStage(msgspec.Struct):
    source: str
    candidates: list[Drafted]
    note: str = ""


class Criticised(msgspec.Struct):
    summary: str
    submitted: bool
    findings: list[Finding] = []
    revised_for: list[Finding] = []


@dataclass
class Stages:
    job: Job
    other: dict[str, str]
    """Stages of another name or shape, as indented JSON."""
    digest: Digest | None = None
    plan: Plan | None = None
    evolver: EvolverStage | None = None
    critic: list[Criticised] | None = None


_SHAPES: dict[str, Any] = {"digest": Digest, "plan": Plan, "evolver": EvolverStage, "critic": list[Criticised]}


def read_stages(job: Job) -> Stages:
    stages = Stages(job, {})
    for name, stored in (job.result or {}).get("stages", {}).items():
        try:
            known = msgspec.convert(stored, _SHAPES[name])
        except KeyError, msgspec.ValidationError:
            known = None
        # Every field of a plan is optional, so someone else's plan would read as an empty one of ours.
        if known is None or (name == "plan" and not set(stored) <= set(Plan.__struct_fields__)):
            text = msgspec.json.format(msgspec.json.encode(stored)).decode()
            stages.other[name] = text[:OTHER_CHARACTERS] + ("\n…" if len(text) > OTHER_CHARACTERS else "")
        else:
            setattr(stages, name, known)
    return stages


def cited_trajectories(experiment_id: int, citations: Iterable[Citation]) -> dict[str, tuple[str, str]]:
    """The run and task of each cited id that exists. A model can cite one that does not."""
    found = Trajectory.objects.filter(
        run__experiment=experiment_id,
        run__purpose__in=["collect", "imported"],
        key__in={each.trajectory for each in citations},
    )
    return {key: (run, task) for key, run, task in found.values_list("key", "run__name", "task_key")}
