from django.db import models

from coevolve.server.models.chunks import Dictionary
from coevolve.server.models.experiments import Checkpoint, Experiment, HarnessVersion, Round

STAGING = "."
"""Starts the name of a run that an import is still filling, as no other run's name can."""


class PublishedRuns(models.Manager["Run"]):
    def get_queryset(self) -> models.QuerySet[Run]:
        return super().get_queryset().exclude(name__startswith=STAGING)


class Run(models.Model):
    """A run outside any experiment has only a name."""

    name = models.CharField(max_length=200, unique=True)
    experiment = models.ForeignKey(Experiment, models.CASCADE, null=True, related_name="runs")
    round = models.ForeignKey(Round, models.CASCADE, null=True, related_name="runs", help_text="The first to use it.")
    harness = models.ForeignKey(HarnessVersion, models.PROTECT, null=True, related_name="runs")
    checkpoint = models.ForeignKey(Checkpoint, models.PROTECT, null=True, related_name="runs")
    purpose = models.CharField(max_length=10, default="", help_text="collect or smoke (train split), gate or test.")
    scope = models.CharField(max_length=64, default="", help_text="Runs of one pair and scope share their trials.")
    dictionary = models.ForeignKey(Dictionary, models.SET_NULL, null=True, related_name="+")
    created_at = models.DateTimeField(auto_now_add=True)

    objects = PublishedRuns()
    with_staged = models.Manager["Run"]()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["harness", "checkpoint", "scope"], name="run_scope")]

    @property
    def full_reward(self) -> float:
        return self.experiment.settings.rollout.reward_range[1] if self.experiment else 1.0


class Trajectory(models.Model):
    """Times are seconds since the Unix epoch, which ingest writes without conversion."""

    run = models.ForeignKey(Run, models.CASCADE, related_name="trajectories")
    key = models.CharField(max_length=500, help_text="Its `id` in the API.")
    parent_key = models.CharField(max_length=500, default="", help_text="Empty for a root; only roots are scored.")
    name = models.TextField(default="")
    task_key = models.CharField(max_length=500, default="")
    status = models.CharField(max_length=10, default="running", help_text="running, idle or done.")
    reward = models.FloatField(null=True, help_text="As reported.")
    passed = models.BooleanField(null=True, help_text="Whether it earned the full reward; null when unscored.")
    error = models.TextField(default="")
    excluded = models.CharField(max_length=12, default="", help_text="steered or superseded: it counts in no score.")
    failure_mode = models.CharField(max_length=20, default="", help_text="Set in the background once it has failed.")
    incomplete = models.BooleanField(default=False, help_text="Some of its spans have not arrived.")
    pruned = models.BooleanField(default=False, db_default=False, help_text="Its steps were removed; counts stay.")
    step_count = models.IntegerField(default=0)
    received = models.IntegerField(default=0, help_text="Steps ever stored. It never falls, and is the live cursor.")
    dictionary = models.ForeignKey(Dictionary, models.PROTECT, null=True, related_name="+")
    tokens_in = models.BigIntegerField(default=0)
    tokens_out = models.BigIntegerField(default=0)
    cost = models.FloatField(default=0)
    started_at = models.FloatField()
    updated_at = models.FloatField()

    class Meta:
        constraints = [models.UniqueConstraint(fields=["run", "key"], name="trajectory_key")]
        indexes = [
            models.Index(fields=["task_key"]),
            models.Index(fields=["status", "updated_at"]),
            models.Index(fields=["run", "parent_key"]),
            models.Index(fields=["id"], condition=models.Q(passed=False, failure_mode=""), name="unclassified"),
        ]


class Tag(models.Model):
    trajectory = models.ForeignKey(Trajectory, models.CASCADE, related_name="tags", db_index=False)
    key = models.TextField()
    value = models.TextField(help_text="A task's tag `a:b` is key `a`, value `b`; a plain tag has an empty value.")

    class Meta:
        constraints = [models.UniqueConstraint(fields=["trajectory", "key", "value"], name="tag_once")]


class Annotation(models.Model):
    trajectory = models.ForeignKey(Trajectory, models.CASCADE, related_name="annotations")
    seq = models.IntegerField(null=True)
    author = models.CharField(max_length=100)
    label = models.CharField(max_length=100, default="")
    comment = models.TextField(default="")
    created_at = models.DateTimeField(auto_now_add=True)


class Command(models.Model):
    """Undelivered for good if its trajectory ends first."""

    trajectory = models.ForeignKey(Trajectory, models.CASCADE, related_name="commands")
    kind = models.CharField(max_length=10, help_text="steer, follow_up or stop.")
    text = models.TextField(default="")
    author = models.CharField(max_length=100)
    created_at = models.DateTimeField(auto_now_add=True)
    delivered_at = models.DateTimeField(null=True, db_index=True)
