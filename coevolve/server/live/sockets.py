"""One WebSocket for each open page."""

import asyncio
import contextlib
from typing import Annotated, Any

import msgspec
from channels.generic.websocket import AsyncWebsocketConsumer
from django.conf import settings
from django.core.signing import BadSignature
from django.http.request import split_domain_port, validate_host

from coevolve.server.access import Actor
from coevolve.server.live.hub import QUICK, Topic, hub
from coevolve.server.live.sessions import watcher
from coevolve.server.queries.accounts import session_user

MAX_TOPICS = 64
BAD_MESSAGE, SIGNED_OUT, ROLE_CHANGED = 4400, 4401, 4403


class Ask(msgspec.Struct):
    """Send me, once, what follows this cursor."""

    ticket: str
    cursor: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{1,18}\Z")]


def same_origin(scope: dict[str, Any]) -> bool:
    """Cookies ignore ports and schemes, so a page that differs only in those must be refused too."""
    headers = dict(scope["headers"])
    host, origin = (headers.get(name, b"").decode("latin-1") for name in (b"host", b"origin"))
    if settings.PUBLIC_URL:
        return bool(origin == settings.PUBLIC_URL)
    scheme = "https" if scope["scheme"] == "wss" else "http"
    return validate_host(split_domain_port(host)[0], settings.ALLOWED_HOSTS) and origin == f"{scheme}://{host}"


class PageSocket(AsyncWebsocketConsumer):
    actor: Actor | None = None
    sender: asyncio.Task[None] | None = None

    async def dispatch(self, message: dict[str, Any]) -> None:
        # The inherited method visits a thread to tidy database connections on every message; the lanes own ours.
        await getattr(self, message["type"].replace(".", "_"))(message)

    async def connect(self) -> None:
        self.outbox: asyncio.Queue[str] = asyncio.Queue(MAX_TOPICS * 2)
        self.topics: dict[str, Topic] = {}
        session_key = self.scope["cookies"].get(settings.SESSION_COOKIE_NAME)
        signed_in = await QUICK.run(session_user, session_key) if same_origin(self.scope) else None
        if signed_in is None or not signed_in.actor.can("view"):
            await self.close()
            return
        self.actor = signed_in.actor
        await self.accept()
        watcher.add(self._revoke, signed_in)
        self.sender = asyncio.create_task(self._send_updates())

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None) -> None:
        if self.actor is None:
            return
        try:
            ask = msgspec.json.decode(text_data or "", type=Ask)
            if ask.ticket not in self.topics and len(self.topics) < MAX_TOPICS:
                self.topics[ask.ticket] = hub.topic(ask.ticket, self.actor)
            topic = self.topics[ask.ticket]
        except msgspec.DecodeError, BadSignature, KeyError:
            await self._end(BAD_MESSAGE)
            return
        if topic.source.template_name or ask.cursor.isdigit():
            topic.ask(self._deliver, ask.cursor)

    async def disconnect(self, code: int) -> None:
        self.actor = None
        hub.leave(self._deliver)
        watcher.sockets.pop(self._revoke, None)
        if self.sender:
            self.sender.cancel()

    def _deliver(self, message: str) -> None:
        # Only a client that keeps asking without reading can fill it.
        if not self.outbox.full():
            self.outbox.put_nowait(message)

    async def _send_updates(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                await self.send(await self.outbox.get())

    async def _revoke(self, role_changed: bool) -> None:
        await self._end(ROLE_CHANGED if role_changed else SIGNED_OUT)

    async def _end(self, code: int) -> None:
        await self.disconnect(code)
        # Closing waits for a client that has stopped reading, which must not hold up the closing of others.
        self.sender = asyncio.create_task(self._close_quietly(code))

    async def _close_quietly(self, code: int) -> None:
        with contextlib.suppress(OSError):
            await self.close(code)
