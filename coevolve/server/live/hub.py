"""Reads each watched source once for all its viewers, off the event loop.

A viewer asks for what follows its cursor and is answered once, so a tab that stops asking costs nothing and
nothing queues up behind it.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import msgspec
from django.core.exceptions import ObjectDoesNotExist
from django.db import DatabaseError, connections

from coevolve.schema.errors import CoevolveError
from coevolve.server import signals
from coevolve.server.access import Actor
from coevolve.server.rendering.regions import Cursor, Source, Update, redeem, show_nul

Deliver = Callable[[str], None]
logger = logging.getLogger(__name__)
# A source rests this many times as long as it computed, and a little for each viewer it answered. That leaves the
# interpreter to ingest, however heavy or popular a page is.
REST, REST_PER_VIEWER = 4, 0.0003


class Lane:
    """One thread with one database connection."""

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=name)

    async def run[Result](self, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, function, *arguments)
        except DatabaseError:
            self.disconnect()
            raise

    def disconnect(self) -> None:
        self._thread.submit(connections.close_all)


# Apart, so that a heavy chart never holds up a step.
QUICK, SLOW = Lane("live-quick"), Lane("live-slow")


class Topic:
    def __init__(self, ticket: str, source: Source, arguments: dict[str, Any], actor: Actor) -> None:
        self.ticket, self.source, self.arguments, self.actor = ticket, source, arguments, actor
        self.viewers: set[Deliver] = set()
        self._waiting: dict[Deliver, Cursor] = {}
        self._anyone_waiting = asyncio.Event()
        self._stale = asyncio.Event()
        self._head: Cursor | None = None
        """A cursor after which there was nothing at the last read."""
        self.task = asyncio.create_task(self._follow())

    def ask(self, deliver: Deliver, cursor: Cursor) -> None:
        self.viewers.add(deliver)
        self._waiting[deliver] = cursor
        self._anyone_waiting.set()
        if cursor != self._head:
            self._stale.set()

    def leave(self, deliver: Deliver) -> None:
        self.viewers.discard(deliver)
        self._waiting.pop(deliver, None)

    async def _follow(self) -> None:
        loop, stale = asyncio.get_running_loop(), self._stale
        lane = QUICK if self.source.every < 0.1 else SLOW
        with signals.stored.calling(lambda: stale.is_set() or loop.call_soon_threadsafe(stale.set)):
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(self.source.poll):
                        await stale.wait()
                await self._anyone_waiting.wait()
                stale.clear()
                try:
                    updates, seconds = await lane.run(self._read, set(self._waiting.values()))
                except CoevolveError, ObjectDoesNotExist:
                    await asyncio.sleep(self.source.poll)
                except Exception:
                    logger.exception("Could not render %s", self.source.function.__name__)
                    await asyncio.sleep(self.source.poll)
                else:
                    answered = self._answer(updates)
                    await asyncio.sleep(max(self.source.every, REST * seconds, REST_PER_VIEWER * answered))

    def _read(self, cursors: set[Cursor]) -> tuple[dict[Cursor, Update], float]:
        started = time.thread_time()
        return self.source.read(self.actor, self.arguments, cursors), time.thread_time() - started

    def _answer(self, updates: dict[Cursor, Update]) -> int:
        messages, self._head, waiting = {}, None, len(self._waiting)
        for after, update in updates.items():
            # A feed may have stopped short of its end, so only an empty read shows where that is.
            if update.cursor == after or self.source.template_name:
                self._head = update.cursor
            if update.cursor != after:
                message = {"ticket": self.ticket, "after": after, "cursor": update.cursor}
                messages[after] = msgspec.json.encode({**message, "html": show_nul(update.html)}).decode()
        for deliver, cursor in list(self._waiting.items()):
            if cursor in messages:
                del self._waiting[deliver]
                deliver(messages[cursor])
            elif cursor != self._head:
                self._stale.set()
        if not self._waiting:
            self._anyone_waiting.clear()
        return waiting - len(self._waiting)


class Hub:
    def __init__(self) -> None:
        self._topics: dict[tuple[str, object], Topic] = {}

    def topic(self, ticket: str, actor: Actor) -> Topic:
        source, arguments = redeem(ticket)
        key = ticket, actor if source.personal else actor.role
        if key not in self._topics:
            self._topics[key] = Topic(ticket, source, arguments, actor)
        return self._topics[key]

    def leave(self, deliver: Deliver) -> None:
        for key, topic in list(self._topics.items()):
            topic.leave(deliver)
            if not topic.viewers:
                self._topics.pop(key).task.cancel()
        if not self._topics:
            QUICK.disconnect()
            SLOW.disconnect()


hub = Hub()
