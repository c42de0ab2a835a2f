"""The live part of the navigation bar."""

from typing import Any

from coevolve.server.queries.proposals import waiting
from coevolve.server.rendering.regions import region


@region("inbox_count", "base.html#inbox_count", every=1, poll=60)
def inbox_count() -> dict[str, Any]:
    return {"waiting": waiting().count()}
