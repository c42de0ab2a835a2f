"""Pages that continue from a row's id, so that rows added meanwhile cause no gap or repeat."""

from collections.abc import Callable

import msgspec


class Page[Item](msgspec.Struct):
    results: list[Item]
    cursor: int | None
    """Pass it back for the next page; None on the last."""


def page_of[Item](rows: list[Item], limit: int, cursor_of: Callable[[Item], int]) -> Page[Item]:
    """From a query that asked for one row more than `limit`."""
    return Page(rows[:limit], cursor_of(rows[limit - 1]) if len(rows) > limit else None)
