from functools import cached_property

import msgspec
from django.db import models

from coevolve.schema import tasks
from coevolve.schema.experiment import Settings


class Experiment(models.Model):
    class Status(models.TextChoices):
        REGISTERED = "registered"
        RUNNING = "running"
        PAUSED = "paused"
        FINISHED = "finished"
        FAILED = "failed"
        CANCELLED = "cancelled"

    name = models.CharField(max_length=100, unique=True)
    path = models.TextField()
    config = models.JSONField()
    file_config = models.JSONField(help_text="The file as last read; `config` adds operators' budget changes.")
    tasks_hash = models.CharField(max_length=64)
    status = models.CharField(max_length=20, choices=Status, default=Status.REGISTERED)
    reason = models.TextField(default="", help_text="Why it failed, or stopped before its last round.")
    auto_approve = models.BooleanField(default=False)
    # The pair in force. They are null only inside the transaction that registers the experiment.
    harness: HarnessVersion = models.ForeignKey("HarnessVersion", models.PROTECT, null=True, related_name="+")  # type: ignore[assignment]
    checkpoint: Checkpoint = models.ForeignKey("Checkpoint", models.PROTECT, null=True, related_name="+")  # type: ignore[assignment]
    rollouts_used = models.BigIntegerField(default=0)
    tokens_used = models.BigIntegerField(default=0)
    gate_uses = models.IntegerField(default=0)
    created_at = models.DateTimeField(auto_now_add=True)

    @cached_property
    def settings(self) -> Settings:
        return msgspec.convert(self.config, Settings)


class Task(models.Model):
    experiment = models.ForeignKey(Experiment, models.CASCADE, related_name="tasks")
    key = models.CharField(max_length=500)
    split = models.CharField(max_length=10)
    input = models.JSONField()
    tags = models.JSONField(default=list)
    data = models.JSONField(default=dict)
    round = models.ForeignKey("Round", models.PROTECT, null=True, related_name="+", help_text="Null if from the file.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["experiment", "key"], name="task_key")]

    def to_schema(self) -> tasks.Task:
        return tasks.Task(self.key, self.input, self.tags, self.data)


class Version(models.Model):
    """A harness or checkpoint: the starting one (number 0), a candidate, or one that has been in force."""

    number = models.IntegerField()
    shipped = models.BooleanField(default=False)
    gate_level = models.FloatField(default=0, help_text="Its gate differences, summed along its lineage.")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        abstract = True


class HarnessVersion(Version):
    experiment = models.ForeignKey(Experiment, models.CASCADE, related_name="harnesses")
    parent = models.ForeignKey("self", models.PROTECT, null=True, related_name="children")
    hash = models.CharField(max_length=64)
    files = models.JSONField()
    summary = models.TextField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["experiment", "hash"], name="harness_hash")]

    @property
    def label(self) -> str:
        return f"h{self.number}"


class Checkpoint(Version):
    experiment = models.ForeignKey(Experiment, models.CASCADE, related_name="checkpoints")
    parent = models.ForeignKey("self", models.PROTECT, null=True, related_name="children")
    reference = models.TextField()
    dataset = models.ForeignKey("FrozenDataset", models.PROTECT, null=True, related_name="checkpoints")
    removed = models.BooleanField(default=False, help_text="Its weights were cleaned up.")

    @property
    def label(self) -> str:
        return f"c{self.number}"


class Round(models.Model):
    """Round 0 is the baseline: it only measures."""

    class Phase(models.TextChoices):
        FLYWHEEL = "flywheel"
        COLLECT = "collect"
        EVOLVE = "evolve"
        CURATE = "curate"
        TRAIN = "train"
        GATE = "gate"
        REVIEW = "review"
        MEASURE = "measure"
        DONE = "done"

    experiment = models.ForeignKey(Experiment, models.CASCADE, related_name="rounds")
    number = models.IntegerField()
    half = models.CharField(max_length=10, default="", help_text="harness, model, or empty when measuring or done.")
    phase = models.CharField(max_length=10, choices=Phase)
    timeline = models.JSONField(default=list, help_text="{half, phase, at} for each phase entered; `at` is ISO 8601.")
    start_harness = models.ForeignKey(HarnessVersion, models.PROTECT, related_name="+")
    start_checkpoint = models.ForeignKey(Checkpoint, models.PROTECT, related_name="+")
    end_harness = models.ForeignKey(HarnessVersion, models.PROTECT, null=True, related_name="+")
    end_checkpoint = models.ForeignKey(Checkpoint, models.PROTECT, null=True, related_name="+")
    collected = models.ForeignKey("Run", models.PROTECT, null=True, related_name="+", help_text="For the current half.")
    cells = models.JSONField(
        default=dict,
        help_text="Test run ids under base, harness, model and both: what had changed. Cells may share a run.",
    )
    started_at = models.DateTimeField(auto_now_add=True)
    finished_at = models.DateTimeField(null=True)

    class Meta:
        ordering = ["number"]
        constraints = [models.UniqueConstraint(fields=["experiment", "number"], name="round_number")]


class AuditEvent(models.Model):
    """Append-only, enforced by the database."""

    experiment = models.ForeignKey(Experiment, models.PROTECT, null=True, related_name="events")
    actor = models.CharField(max_length=100)
    action = models.CharField(max_length=50, help_text="Such as proposal.approve.")
    message = models.TextField()
    data = models.JSONField(default=dict, help_text="Ids of the proposal, job or round concerned.")
    created_at = models.DateTimeField(auto_now_add=True)


class Delivery(models.Model):
    """An event on its way to the experiment's webhook."""

    event = models.OneToOneField(AuditEvent, models.PROTECT)
    tries = models.IntegerField(default=0)
    due_at = models.DateTimeField(null=True, db_index=True, help_text="Null once delivered or given up.")
    error = models.TextField(default="")
