"""The stored form of steps, checked against a plain model, and what each database must keep."""

import json
import os
import random
import sqlite3
import threading
from compression import zstd
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest.mock import patch
from urllib.parse import quote

import pytest

from tests.support.cases import run_case
from tests.support.services import ON_POSTGRES

ODD_TEXT = "a\0b \uffff0 \uffff 'q' \\u0000 %s 😀"


def store(run, *updates):
    from coevolve.schema.trajectories import TrajectoryBatch
    from coevolve.server.access import OWNER
    from coevolve.server.actions.ingest import ingest

    return ingest([(OWNER, TrajectoryBatch(run, list(updates)))])[0].steps


def tidy():
    from coevolve.server.actions.indexing import catch_up
    from coevolve.server.actions.packing import merge_chunks
    from coevolve.server.queries.search import indexed_up_to

    while catch_up() or merge_chunks(indexed_up_to()):
        pass


@patch.multiple("coevolve.server.actions.packing", CHUNK_STEPS=6, CHUNK_BYTES=1_500)
@patch("coevolve.server.actions.indexing.BATCH_STEPS", 10)
@patch("coevolve.server.queries.steps.WINDOW_STEPS", 4)
def any_order_of_writes_reads_as_the_model_does():
    from django.db import transaction

    from coevolve.schema.trajectories import Step, TrajectoryUpdate
    from coevolve.server import models
    from coevolve.server.actions import deleting, indexing
    from coevolve.server.queries import steps as reading
    from coevolve.server.queries.sql import POSTGRESQL, fetch
    from coevolve.server.queries.trajectories import Filters, find_trajectories

    rng = random.Random(0)
    store("model", *map(TrajectoryUpdate, "abc"))
    ids = dict(models.Trajectory.objects.filter(run__name="model").values_list("key", "pk"))
    model, watched, cursors = ({key: empty() for key in ids} for empty in (dict, dict, int))

    def new_step(seq):
        words = f"w{rng.randrange(40)}x w{rng.randrange(4)}x"
        return Step(seq, "user", f"{words}\n{'-' * rng.choice([0, 0, 0, 300, 2_000])}", tokens_in=rng.randrange(9))

    def check(key):
        pk, expected = ids[key], [model[key][seq] for seq in sorted(model[key])]
        row = models.Trajectory.objects.get(pk=pk)
        assert (row.step_count, row.tokens_in) == (len(expected), sum(step.tokens_in for step in expected))
        assert reading.steps_of([pk])[pk] == expected
        assert reading.last_steps([pk], 3)[pk] == [Step(s.seq, s.role, s.content[:1_000]) for s in expected[-3:]]
        pages = [reading.read_steps(pk, None, 7, 2_500)]
        while pages[-1].cursor is not None:
            pages.append(reading.read_steps(pk, pages[-1].cursor, 7, 2_500))
        assert [step for page in pages for step in page.results] == expected
        while (fresh := reading.steps_after(pk, cursors[key], 0, 99))[0]:
            watched[key].update((step.seq, step) for step in fresh[0])
            cursors[key] = fresh[1]
        assert watched[key].items() >= model[key].items()
        for words in ([f"w{rng.randrange(40)}x"], [f"w{rng.randrange(40)}x", "w1x"]):
            has = [k for k in "abc" if any(set(words) <= set(step.content.split()) for step in model[k].values())]
            assert [row.id for row in find_trajectories(Filters(run="model", text=" ".join(words))).results] == has

    for _ in range(80):
        key, chance = rng.choice("abc"), rng.random()
        if chance < 0.1:
            first = rng.randrange(40)
            transaction.atomic(deleting.drop_steps)(ids[key], first)
            model[key] = {seq: step for seq, step in model[key].items() if seq < first}
        elif chance < 0.3:
            rng.choice([tidy, indexing.catch_up])()
        else:
            sent = [[new_step(rng.randrange(40)) for _ in range(rng.choice([1, 1, 8]))] for _ in range(2)]
            before = len(model[key])
            for step in sent[0] + sent[1]:
                model[key].setdefault(step.seq, step)
            assert store("model", *(TrajectoryUpdate(key, steps=steps) for steps in sent)) == len(model[key]) - before
        check(key)

    tidy()
    transaction.atomic(deleting.prune_trajectories)([ids["a"]])
    assert store("model", TrajectoryUpdate("a", steps=[new_step(77)])) == 0
    assert models.Trajectory.objects.get(pk=ids["a"]).step_count == len(model["a"]) > 0
    model["a"] = {}
    check("b")
    transaction.atomic(deleting.delete_trajectories)(list(ids.values()))
    assert not any(table.objects.exists() for table in (models.Chunk, models.Passage, models.Dictionary))
    assert not fetch("SELECT rowid FROM server_search" + ("" if POSTGRESQL else " WHERE server_search MATCH 'w*'"))


def a_reader_outlasts_a_merge():
    from coevolve.schema.trajectories import Step, TrajectoryUpdate
    from coevolve.server.models import Chunk, Trajectory
    from coevolve.server.queries import steps as reading

    steps = [Step(seq, "user", f"step {seq}") for seq in range(5)]
    for step in steps:
        store("merging", TrajectoryUpdate("streamed", steps=[step]))
    pk = Trajectory.objects.get(key="streamed").pk
    places = sorted(reading._places(pk, 2, 4))
    tidy()
    assert Chunk.objects.filter(trajectory=pk).count() == 1
    assert reading._read(places, 1_000) == steps[2:]


def repeats_are_stored_once():
    from coevolve.schema.errors import Invalid
    from coevolve.schema.trajectories import Step, TrajectoryUpdate
    from coevolve.server.queries.sql import fetch

    def stored_bytes(run):
        return fetch(
            "SELECT sum(length(body)) FROM server_chunk c, server_trajectory t, server_run r"
            " WHERE c.trajectory_id = t.id AND t.run_id = r.id AND r.name = %s",
            [run],
        )[0][0]

    rng = random.Random(0)
    prompt = Step(0, "system", rng.randbytes(5_000).hex())
    store("prompts", *(TrajectoryUpdate(str(number), steps=[prompt]) for number in range(20)))
    assert stored_bytes("prompts") < len(prompt.content) / 4
    tokens = [rng.randrange(50_000) for _ in range(8_000)]
    store("tokens", TrajectoryUpdate("t", steps=[Step(0, "user", "a short start " * 30)]))
    for seq in range(1, 16):
        store("tokens", TrajectoryUpdate("t", steps=[Step(seq, "user", prompt_token_ids=tokens[: 5_000 + 200 * seq])]))
    tidy()
    assert stored_bytes("tokens") < len(json.dumps(tokens))
    with pytest.raises(Invalid, match=r"cannot be stored.*logprobs"):
        store("tokens", TrajectoryUpdate("t", steps=[Step(99, "user", logprobs=[float("-inf")])]))


def codec_rejects_a_truncated_chunk():
    from coevolve.server.queries.chunks import Codec

    codec = Codec(b"a sample")
    body = codec.compress(b"a step " * 100)
    assert codec.expand(body) == b"a step " * 100
    with pytest.raises(zstd.ZstdError, match="incomplete"):
        codec.expand(body[:-1])


def columns_keep_any_text_and_json():
    from django.db import IntegrityError

    from coevolve.server.models import AuditEvent

    # Recent SQLite compares a JSON path with each key only up to the key's first NUL, so "a" would match ODD_TEXT.
    data = {"z": ODD_TEXT, "half": "\ud83d", ODD_TEXT: [1.0, 1e22, 2**70], "b": {"n": 2, "face": "😀"}}
    events = AuditEvent.objects.filter(actor=ODD_TEXT * 50)
    AuditEvent.objects.bulk_create(AuditEvent(actor=ODD_TEXT * 50, message=text, data=data) for text in "aB_")
    assert [(event.message, repr(event.data)) for event in events.order_by("message")] == [
        (text, repr(data)) for text in "B_a"
    ]
    assert list(events.filter(data__b__n__gt=1).values_list("data__b__face", flat=True).distinct()) == ["😀"]
    for change in (lambda: events.update(message=""), lambda: events._raw_delete("default")):
        with pytest.raises(IntegrityError, match="append-only"):
            change()


def transactions_take_turns():
    from django.db import connection, transaction

    from coevolve.server.models import Run

    def count_up(_):
        for _ in range(15):
            with transaction.atomic():
                Run.objects.create(name=f"turn-{Run.objects.filter(name__startswith='turn-').count()}")
        connection.close()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count_up, range(4)))
    assert Run.objects.filter(name="turn-59").exists()


def the_log_stays_short_and_is_checkpointed_only_while_nobody_can_write():
    from django.db import connection

    from coevolve.schema.trajectories import Step, TrajectoryUpdate
    from coevolve.server.database.sqlite.base import LOG_BYTES
    from coevolve.server.queries.sql import fetch

    path, connect, refusals = connection.settings_dict["NAME"], sqlite3.connect, []

    class Watched(sqlite3.Connection):
        def execute(self, statement):
            assert "wal_checkpoint" in statement
            with closing(connect(path, timeout=0)) as writer, pytest.raises(sqlite3.OperationalError, match="locked"):
                writer.execute("BEGIN IMMEDIATE")
            refusals.append(statement)
            return super().execute(statement)

    assert fetch("PRAGMA wal_autocheckpoint") == [(0,)] and fetch("PRAGMA synchronous") == [(2,)]
    sqlite3.connect = lambda name: connect(name, factory=Watched)
    for number in range(15):
        store("log", TrajectoryUpdate(str(number), steps=[Step(0, "user", os.urandom(400_000).hex())]))
        assert os.stat(f"{path}-wal").st_size < LOG_BYTES + 1_000_000
    assert len(refusals) >= 2

    # A connection that is not the last must leave the log alone when it closes.
    store("log", TrajectoryUpdate("unchecked"))
    sqlite3.connect, before = connect, os.stat(path).st_mtime_ns
    other = threading.Thread(target=lambda: (fetch("SELECT count(*) FROM server_run"), connection.close()))
    other.start()
    other.join()
    assert os.stat(path).st_mtime_ns == before and os.stat(f"{path}-wal").st_size > 0
    assert fetch("PRAGMA integrity_check") == [("ok",)]
    connection.close()
    assert not os.path.exists(f"{path}-wal")


def storage():
    any_order_of_writes_reads_as_the_model_does()
    a_reader_outlasts_a_merge()
    repeats_are_stored_once()
    codec_rejects_a_truncated_chunk()
    columns_keep_any_text_and_json()
    transactions_take_turns()
    if not ON_POSTGRES:
        the_log_stays_short_and_is_checkpointed_only_while_nobody_can_write()


def test_storage(home):
    run_case(home, storage)


def test_nul_and_long_values_survive_everywhere_in_a_report(server):
    long = random.Random(0).randbytes(5_000).hex()
    fields = {"id": ODD_TEXT, "task_id": ODD_TEXT, "name": ODD_TEXT, "error": ODD_TEXT, "tags": {ODD_TEXT: long}}
    step = {"seq": 0, "role": ODD_TEXT, "content": ODD_TEXT, "meta": {"z": 2**70, ODD_TEXT: ODD_TEXT}}
    for new in (1, 0):
        assert server.post("trajectories", run="odd-text", trajectories=[{**fields, "steps": [step]}])["steps"] == new
    (row,) = server.get("runs/odd-text/trajectories", task=ODD_TEXT, tag=ODD_TEXT, q="b")["results"]
    assert row.items() >= fields.items()
    assert server.get(f"runs/odd-text/trajectories/{quote(ODD_TEXT)}")["steps"] == [step]


def test_nan_is_unscored_and_half_a_character_is_kept_as_an_escape(server):
    rewards = [1, 0, float("nan"), float("inf"), float("-inf"), "NaN", "-Infinity"]
    step = {"seq": 0, "role": "tool", "content": "cut \ud83d off 😀", "reward": float("nan"), "cost": float("nan")}
    rows = [{"id": f"{number}\udc00", "reward": reward, "steps": [step]} for number, reward in enumerate(rewards)]
    assert server.api.post("trajectories", content=json.dumps({"run": "nan", "trajectories": rows})).status_code == 200
    summary = server.get("runs/nan")
    assert (summary["mean_reward"], summary["scored"], summary["unscored"]) == (0.5, 2, 5)
    assert server.get("runs/nan/trajectories/0%5Cudc00")["steps"][0]["content"] == "cut \\ud83d off 😀"
    for body, cause in (
        ('{"run": "nan", "trajectories": [{"id": "x", "reward": "high"}]}', "trajectories[0].reward"),
        ('{"run": "nan", "trajectories": [{"id": "x", "reward": NaN, "steps": [7]}]}', "steps[0]"),
        ('{"run": "nan", "trajectories": [{"id": "x", "reward": NaN', "malformed"),
    ):
        refusal = server.api.post("trajectories", content=body)
        assert refusal.status_code == 400 and cause in refusal.json()["error"]


def test_a_bad_request_spares_those_that_share_its_commit(server):
    api = server.api

    def post(number):
        steps = [{"seq": number // 2 * 10 + offset, "role": "user"} for offset in range(number % 5 + 1)]
        row = {"id": f"t{number % 2}", "steps": steps, "reward": 1e200 if number % 7 == 3 else 1}
        return api.post("trajectories", json={"run": f"shared-commit-{number % 3}", "trajectories": [row]})

    with ThreadPoolExecutor(16) as threads:
        answers = [answer.json().get("steps") for answer in threads.map(post, range(80))]
    assert answers == [None if number % 7 == 3 else number % 5 + 1 for number in range(80)]
    assert sum(server.get(f"runs/shared-commit-{n}")["steps"] for n in range(3)) == sum(filter(None, answers))
