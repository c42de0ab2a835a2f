from types import SimpleNamespace

import pytest

from coevolve import training


@pytest.fixture
def job(monkeypatch):
    """The current job of the built-in trainer. It records losses and progress."""
    job = SimpleNamespace(options={}, seed=0, round=1, losses=[], done=[])
    job.info = SimpleNamespace(settings={"method": "rejection"})
    job.log_metrics = lambda step, loss, **_: job.losses.append(loss)
    job.progress = lambda *progress: job.done.append(progress)
    monkeypatch.setattr(training, "current_job", lambda: job)
    return job
