"""What every paged route shares."""

from typing import Annotated
from urllib.parse import urlencode

import msgspec

from coevolve.server.api.endpoints import PREFIX
from coevolve.server.queries.paging import Page

Position = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Limit = Annotated[int, msgspec.Meta(ge=1, le=1_000)]


class Paging(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    cursor: Position | None = None
    """Where the previous page ended. `next` fills it in."""
    limit: Limit = 50


class Listing[Item](msgspec.Struct):
    results: list[Item]
    next: str | None
    """The URL of the next page, relative to the server; null on the last."""


def next_url(route: str, query: Paging, cursor: int | None) -> str | None:
    """`route` is already quoted."""
    if cursor is None:
        return None
    return f"/{PREFIX}{route}?{urlencode({**msgspec.to_builtins(query), 'cursor': cursor}, doseq=True)}"


def listing[Item](route: str, query: Paging, page: Page[Item]) -> Listing[Item]:
    return Listing(page.results, next_url(route, query, page.cursor))
