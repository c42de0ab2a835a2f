"""Parts of a page that follow the database. A page and its socket render them with the same code.

A region is rendered again whole, and its cursor is a digest of its HTML. A feed only grows, and its cursor is a
position. The browser holds the cursor, so a reconnect shows what a reload shows.
"""

import hashlib
import importlib
import pkgutil
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

from django import template
from django.core import signing
from django.template.loader import render_to_string
from django.utils.html import format_html
from django.utils.safestring import SafeString

from coevolve.server import rendering
from coevolve.server.access import Actor, Permission

register = template.Library()
Cursor = str
_SALT = "live"


@dataclass(frozen=True)
class Update:
    html: str
    cursor: Cursor


@dataclass(frozen=True)
class Source:
    function: Callable[..., Any]
    template_name: str | None
    """None for a feed."""
    every: float
    """The least seconds between two reads."""
    poll: float
    """The most seconds between two reads, for what changes without a commit: clocks and log files."""
    personal: bool = False

    def render(self, actor: Actor, arguments: dict[str, Any]) -> Update:
        assert self.template_name
        context = self.function(**arguments, **({"actor": actor} if self.personal else {}))
        html = show_nul(render_to_string(self.template_name, {"can": abilities(actor), **context}))
        return Update(html, hashlib.blake2b(html.encode(), digest_size=8).hexdigest())

    def read(self, actor: Actor, arguments: dict[str, Any], cursors: Collection[Cursor]) -> dict[Cursor, Update]:
        """What a viewer at each cursor should be shown next. An unchanged cursor means nothing."""
        if self.template_name:
            return dict.fromkeys(cursors, self.render(actor, arguments))
        return {cursor: self.function(int(cursor), **arguments) for cursor in cursors}


_SOURCES: dict[str, Source] = {}


def region[Context: Callable[..., dict[str, Any]]](
    name: str, template_name: str, *, every: float = 0.5, poll: float = 5, personal: bool = False
) -> Callable[[Context], Context]:
    """The function returns the template's context. Viewers of one role share a rendering, unless it is `personal`."""

    def declare(function: Context) -> Context:
        _SOURCES[name] = Source(function, template_name, every, poll, personal)
        return function

    return declare


def feed[Reader: Callable[..., Update]](
    name: str, *, every: float = 0.01, poll: float = 5
) -> Callable[[Reader], Reader]:
    """The function takes a cursor, and returns what follows it."""

    def declare(function: Reader) -> Reader:
        _SOURCES[name] = Source(function, None, every, poll)
        return function

    return declare


@cache
def sources() -> dict[str, Source]:
    for module in pkgutil.iter_modules(rendering.__path__):
        importlib.import_module(f"{rendering.__name__}.{module.name}")
    return _SOURCES


def abilities(actor: Actor) -> dict[str, bool]:
    return {permission: actor.can(permission) for permission in get_args(Permission)}


def show_nul(html: str) -> str:
    """Browsers drop a NUL silently."""
    return html.replace("\0", "␀")


@register.simple_tag
def watch(name: str, cursor: Cursor | int, /, **arguments: Any) -> SafeString:
    """The attributes that subscribe an element. They are signed, so a source can trust its arguments."""
    ticket = signing.Signer(salt=_SALT).sign_object([name, arguments])
    kind = "region" if sources()[name].template_name else "feed"
    return format_html('data-live="{}" data-ticket="{}" data-cursor="{}"', kind, ticket, cursor)


def redeem(ticket: str) -> tuple[Source, dict[str, Any]]:
    name, arguments = signing.Signer(salt=_SALT).unsign_object(ticket)
    return sources()[name], arguments


@register.simple_tag(takes_context=True)
def live(context: template.Context, name: str, /, **arguments: Any) -> SafeString:
    update = sources()[name].render(context["request"].user.actor, arguments)
    attributes = watch(name, update.cursor, **arguments)
    return format_html('<div class="live" {}>{}</div>', attributes, SafeString(update.html))
