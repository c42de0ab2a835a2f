"""Keeping what is worked out from rows until they change. Callers share these values, and must not change them."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping

from django.db import connection

from coevolve.server.queries.sql import IDS, fetch

MOST_KEPT = 400


class Kept[T]:
    """Wraps a function from ids to a value for each. Call it with each id's version, read before its rows are."""

    def __init__(self, compute: Callable[[list[int]], Mapping[int, T]]) -> None:
        self._compute = compute
        self._kept: OrderedDict[int, tuple[object, T]] = OrderedDict()
        self._lock = threading.Lock()

    def __call__(self, versions: Mapping[int, object]) -> dict[int, T]:
        with self._lock:
            kept = {pk: self._kept[pk] for pk in versions if pk in self._kept}
        found = {pk: value for pk, (version, value) in kept.items() if version == versions[pk]}
        if missing := [pk for pk in versions if pk not in found]:
            found.update(self._compute(missing))
        # A transaction may be rolled back, and its versions given to other changes.
        if not connection.in_atomic_block:
            with self._lock:
                for pk, value in found.items():
                    self._kept[pk] = versions[pk], value
                    self._kept.move_to_end(pk)
                while len(self._kept) > MOST_KEPT:
                    self._kept.popitem(last=False)
        return found


def revisions(run_ids: Iterable[int]) -> dict[int, int]:
    """Triggers raise a run's revision at any change to its trajectories or trials, whichever process makes it."""
    ids = list(run_ids)
    raised = fetch(f"SELECT run_id, number FROM server_revision WHERE run_id IN {IDS}", [str(ids)])
    return dict.fromkeys(ids, 0) | dict(raised)


def per_run[T](compute: Callable[[list[int]], Mapping[int, T]]) -> Callable[[Iterable[int]], dict[int, T]]:
    kept = Kept(compute)
    return lambda run_ids: kept(revisions(run_ids))
