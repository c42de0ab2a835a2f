"""Carries wake-ups between servers through Redis. A lost one costs only the time until the next poll."""

import logging
import secrets
import threading

from django.conf import settings
lazy import redis

from coevolve.schema.errors import Invalid
from coevolve.server import signals

logger = logging.getLogger(__name__)
_SIGNALS = {b"stored": signals.stored, b"work": signals.work}
RETRY_SECONDS = 2


class Relay:
    """`publish` and `listen` are duties for two threads, so that no request ever waits for Redis."""

    def __init__(self, url: str) -> None:
        try:
            self._redis = redis.Redis.from_url(url, socket_timeout=2, socket_connect_timeout=2)
        except ValueError:
            raise Invalid("COEVOLVE_REDIS_URL must look like redis://HOST:6379/0.") from None
        self._failure = redis.RedisError
        self._subscription = self._redis.pubsub(ignore_subscribe_messages=True)
        self._channel = f"coevolve:{settings.DATABASES['default']['NAME']}"
        self._sender = secrets.token_hex(8).encode()
        self._away = threading.Event()

    def publish(self) -> float:
        if not signals.announced.wait(0.5):
            return 0
        signals.announced.clear()
        names = [name for name, signal in _SIGNALS.items() if signal.take_announcement()]
        try:
            self._redis.publish(self._channel, b" ".join([self._sender, *names]))
        except self._failure as error:
            return self._report(error)
        self._away.clear()
        return 0.005

    def listen(self) -> float:
        try:
            if not self._subscription.subscribed:
                self._subscription.subscribe(self._channel)
            message = self._subscription.get_message(timeout=0.5)
        except self._failure as error:
            self._subscription.reset()
            return self._report(error)
        if message and self._sender not in (words := message["data"].split()):
            for name in _SIGNALS.keys() & words:
                _SIGNALS[name].send()
        return 0

    def _report(self, error: Exception) -> float:
        if not self._away.is_set():
            self._away.set()
            logger.warning("Redis cannot be used, so changes made through other servers show later: %s", error)
        return RETRY_SECONDS
