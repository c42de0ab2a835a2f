"""What makes a function an action: one transaction, an audit row, and a wake-up after the commit."""

import logging
from collections.abc import Callable
from functools import wraps

from django.db import transaction
from django.utils import timezone

from coevolve.server import signals
from coevolve.server.access import Actor
from coevolve.server.models import AuditEvent, Delivery, Experiment

logger = logging.getLogger("coevolve.audit")
WEBHOOK_ACTIONS = {"proposal.waiting", "proposal.held", "job.fail", "experiment.fail"}


def action[**P, T](function: Callable[P, T]) -> Callable[P, T]:
    """Actions do not nest; steps that they share are plain functions."""

    @wraps(function)
    def in_transaction(*args: P.args, **kwargs: P.kwargs) -> T:
        with transaction.atomic(durable=True):
            return function(*args, **kwargs)

    return in_transaction


def wake_viewers() -> None:
    transaction.on_commit(signals.stored.announce)


def wake_workers() -> None:
    wake_viewers()
    transaction.on_commit(signals.work.announce)


def audit(actor: Actor, action: str, message: str, experiment: Experiment | None = None, **data: object) -> None:
    event = AuditEvent.objects.create(
        experiment=experiment, actor=actor.name, action=action, message=message, data=data
    )
    if action in WEBHOOK_ACTIONS and experiment and experiment.settings.webhook:
        Delivery.objects.create(event=event, due_at=timezone.now())
    # Without the message, which may quote a job's output.
    fields = {"action": action, "actor": actor.name, "experiment": experiment and experiment.name, "event": event.pk}
    transaction.on_commit(lambda: logger.info("%s by %s", action, actor.name, extra={"fields": fields}))
    wake_workers()
