"""The django-q2 cluster, as a process group that runs while there is work for it and never outlives the server."""

import logging
import os
import signal
import subprocess
import sys
import time
import uuid
lazy import multiprocessing.connection

from django.db import OperationalError, connection
from django.utils import timezone
from django_q.brokers.orm import ORM
from django_q.models import OrmQ
lazy from django_q.cluster import Sentinel
lazy from django_q.conf import Conf

from coevolve.server.launchers.supervisor import send
from coevolve.server.models import Experiment

logger = logging.getLogger(__name__)
_START = "import django; django.setup(); from coevolve.server.tasks.cluster import serve; serve()"
IDLE_SECONDS = 60
# Longer than a task may take.
WEDGED_SECONDS = 45


class PatientBroker(ORM):
    def dequeue(self) -> object:
        """django-q2 would answer a restart of the database with a traceback and ten seconds of silence."""
        try:
            return super().dequeue()
        except OperationalError as error:
            logger.warning("The queue waits for the database: %s", error)
            time.sleep(1)
            return None


def serve() -> None:
    # Loaded before the fork, so that the first launch does not wait for imports.
    import coevolve.server.tasks.launching  # noqa: F401

    Conf.RECYCLE = sys.maxsize
    # django-q2 would otherwise reconnect at every poll.
    connection.settings_dict["CONN_MAX_AGE"] = None
    try:
        events = multiprocessing.Event(), multiprocessing.Event()
        sentinel = Sentinel(*events, uuid.uuid4(), PatientBroker(), start=False)
        sentinel.spawn_cluster()
        # A process that dies may take a shared lock with it, and django-q2's replacement would wait for that for ever.
        # So any death ends them all, as does the server's, which closes standard input.
        processes = [*sentinel.pool, sentinel.monitor, sentinel.pusher]
        multiprocessing.connection.wait([0, *(process.sentinel for process in processes)])
    except Exception:
        logger.exception("The queue could not start")
    os.killpg(0, signal.SIGKILL)


class Queue:
    """Tasks are short and idempotent, so the cluster is simply killed: asked politely, it can hang."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._oldest: int | None = None
        self._needed_at = self._moved_at = 0.0

    def tend(self) -> None:
        now, oldest = time.monotonic(), OrmQ.objects.order_by("pk").values_list("pk", flat=True).first()
        if oldest is None or oldest != self._oldest:
            self._oldest, self._moved_at = oldest, now
        if self._process and (self._process.poll() is not None or now - self._moved_at > WEDGED_SECONDS):
            logger.warning("The queue is not answering; restarting it")
            self.stop()
        if oldest is not None or Experiment.objects.filter(status=Experiment.Status.RUNNING).exists():
            self._needed_at = now
            if self._process is None:
                self._start()
        elif now - self._needed_at > IDLE_SECONDS:
            self.stop()

    def _start(self) -> None:
        # The tasks that an earlier cluster died with would otherwise stay leased to it for a minute.
        OrmQ.objects.filter(lock__gt=timezone.now()).update(lock=timezone.now())
        command = [sys.executable, "-P", "-c", _START]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=sys.stderr, start_new_session=True)
        self._moved_at = time.monotonic()

    def stop(self) -> None:
        if self._process:
            send(signal.SIGKILL, -self._process.pid)
            self._process.communicate()
            self._process = None
