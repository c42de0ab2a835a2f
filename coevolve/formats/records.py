"""A finished trajectory with its subagents: what importers produce, and each line of a run's JSONL export."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Annotated, Literal

import msgspec

from coevolve.formats.values import MAX_TIME, as_number, as_text
from coevolve.schema.trajectories import MAX_NUMBER, Count, Status, Step, TrajectoryUpdate

FULL_REWARD = 1 - 1e-6
"""Rewards that are sums or products of parts miss 1 by rounding."""
Key = Annotated[str, msgspec.Meta(max_length=500)]
Total = Annotated[int, msgspec.Meta(ge=0, le=2**53)]
Number = Annotated[float, msgspec.Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)]
Time = Annotated[float, msgspec.Meta(ge=0, le=MAX_TIME)]
Label = Annotated[str, msgspec.Meta(max_length=100)]


class Remark(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """An annotation."""

    author: Label
    created_at: Annotated[datetime, msgspec.Meta(tz=True)]
    seq: Count | None = None
    label: Label = ""
    comment: str = ""


class Record(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    coevolve: Literal[0, 1] = 0
    """The format's version, on each line of an export."""
    version: str = ""
    """Set where a file holds several versions or runs."""
    id: Key = ""
    """If the root has none, it is named after its content, and its subagents' ids are taken as local to it."""
    parent: Key = ""
    task_id: Key = ""
    name: str = ""
    tags: dict[str, str | list[str]] = {}
    status: Status = "done"
    reward: Number | None = None
    passed: bool | None = None
    """By default, whether the reward is at least 1."""
    error: str = ""
    excluded: Annotated[str, msgspec.Meta(max_length=12)] = ""
    incomplete: bool = False
    pruned_steps: Count | None = None
    """How many steps it had, if they have been removed."""
    tokens_in: Total | None = None
    """This, `tokens_out` and `cost` are by default the sums over the steps."""
    tokens_out: Total | None = None
    cost: Number | None = None
    started_at: Time | None = None
    updated_at: Time | None = None
    annotations: list[Remark] = []
    steps: list[Step] = []
    subagents: list[Record] = []
    """All descendants, flat, each with its `parent`."""


def as_record(update: TrajectoryUpdate) -> Record:
    """For an update that holds a whole trajectory."""
    times = [step.time for step in update.steps if step.time and 0 < step.time < MAX_TIME]
    return Record(
        id=update.id,
        parent=update.parent or "",
        task_id=as_text(update.task_id),
        name=update.name,
        tags={key: as_text(value) for key, value in update.tags.items()},
        reward=as_number(update.reward),
        error=update.error,
        incomplete=bool(update.incomplete),
        started_at=min(times, default=None),
        updated_at=max(times, default=None),
        steps=update.steps,
    )


def families(links: Sequence[tuple[str, str]]) -> Iterator[list[int]]:
    """Given (id, parent) pairs, the positions of each root and its descendants, parents first.

    A trajectory whose parent is absent, or that lies on a cycle, starts a family of its own.
    """
    children = defaultdict(list)
    for position, (_, parent) in enumerate(links):
        if parent:
            children[parent].append(position)
    ids = {id for id, _ in links if id in children}
    placed = bytearray(len(links))
    for on_cycles in (False, True):
        for start, (_, parent) in enumerate(links):
            if not placed[start] and (on_cycles or parent not in ids):
                family = [start]
                for position in family:
                    placed[position] = True
                    family += [child for child in children.pop(links[position][0], ()) if not placed[child]]
                yield family
