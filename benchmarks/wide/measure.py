"""Times pages, routes, SDK calls and commands on a home that build.py made.

python benchmarks/wide/measure.py FOLDER [--ingest STEPS_PER_SECOND] [--only TEXT] [--import FILE ...]

It adds rounds, runs and comments to that home.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
from calls import calls
from prometheus_client.parser import text_string_to_metric_families

from coevolve.sdk import Run

PROGRAM = str(Path(sys.executable).with_name("coevolve"))
REPEATS, BATCH, MORE_ROUNDS = 40, 25, 3


def ingest(url: str, token: str, folder: Path, rate: int, sent: multiprocessing.Value) -> None:
    chats = json.loads((folder / "messages.json").read_text(encoding="utf-8"))
    steps = [{"seq": seq, **message} for seq, message in enumerate((chats[0] * 20)[:20])]
    began, run = time.monotonic(), f"load-{time.time_ns()}"
    with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=60) as api:
        while True:
            rows = [{"id": str(sent.value + number), "steps": steps, "reward": 1} for number in range(BATCH)]
            api.post("/api/v1/trajectories", json={"run": run, "trajectories": rows}).raise_for_status()
            sent.value += BATCH * len(steps)
            time.sleep(max(began + sent.value / rate - time.monotonic(), 0))


@contextmanager
def ingesting(url: str, token: str, folder: Path, rate: int) -> Iterator[None]:
    sent, began = multiprocessing.Value("q", 0), time.monotonic()
    load = multiprocessing.Process(target=ingest, args=(url, token, folder, rate, sent), daemon=True)
    if rate:
        load.start()
    yield
    if rate:
        print(f"Ingest meanwhile: {sent.value / (time.monotonic() - began):,.0f} steps/s")
        load.terminate()


def milliseconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    if isinstance(answer := call(), httpx.Response):
        answer.raise_for_status()
    return (time.perf_counter() - began) * 1_000


def show(name: str, times: list[float]) -> None:
    p95 = sorted(times)[round(len(times) * 0.95) - 1]
    print(f"{statistics.median(times):9.2f} {p95:9.2f} {times[0]:9.2f} ms  {name}", flush=True)


def repeat(name: str, call: Callable[[], object]) -> None:
    show(name, [milliseconds(call) for _ in range(REPEATS)])


def time_running(api: httpx.Client) -> None:
    """More rounds: the controls, pages whose data keeps changing, and the job protocol by the server's own clock."""
    route = "/api/v1/experiments/wide"
    report = api.get(f"{route}/report").json()
    prompt = api.get(f"{route}/harnesses/current").json()["files"]["prompt.md"]
    for method, path, body in [
        ("POST", "rollback", {"checkpoint": "c0"}),
        ("POST", "rollback", {"checkpoint": f"c{report['in_force']['checkpoint_number']}"}),
        ("PUT", "budget", {"rounds": report["rounds_planned"] + MORE_ROUNDS, "budget": {}}),
        ("POST", "control", {"action": "pause"}),
        ("POST", "control", {"action": "resume"}),
        ("POST", "proposals", {"summary": "Add a rule", "files": {"prompt.md": f"{prompt}Be brief.\n"}}),
    ]:
        show(f"{method} {route}/{path}", [milliseconds(partial(api.request, method, f"{route}/{path}", json=body))])
    pages = {path: [] for path in ("/", "/live", "/jobs", "/experiments/wide", "/experiments/wide/report")}
    while api.get(route).json()["status"] == "running":
        for path, times in pages.items():
            times.append(milliseconds(partial(api.get, path)))
    for path, times in pages.items():
        show(f"GET {path}, {len(times)} times while rounds run", times)
    families = text_string_to_metric_families(api.get("/metrics").text)
    samples = next(family.samples for family in families if family.name == "coevolve_http_request_seconds")
    totals = {(sample.name.rpartition("_")[2], sample.labels["route"]): sample.value for sample in samples}
    for (kind, path), count in totals.items():
        if kind == "count" and path.startswith("/api/v1/job/"):
            print(f"{totals['sum', path] / count * 1_000:9.2f} ms  {path}, the mean of {count:.0f}")


def time_sdk(url: str, token: str) -> None:
    def stored_run() -> None:
        with Run("sdk", url=url, token=token) as run, run.trace() as trace:
            trace.step("user", "Hello")

    with Run("sdk", url=url, token=token) as run, run.trace() as trace:
        repeat("trace.step", lambda: trace.step("assistant", "A reply. " * 110))
        repeat("trace.tag", lambda: trace.tag(harness="v2"))
        repeat("trace.messages", trace.messages)
        repeat("trace.child and finish", lambda: trace.child("helper").finish())
        repeat("run.trace and finish", lambda: run.trace().finish(1))
    repeat("Run, from opening until stored", stored_run)


def main(folder: Path, rate: int, only: str, files: list[Path]) -> None:
    environment = {**os.environ, "COEVOLVE_HOME": str(folder / "home")}

    def cli(*words: str, cwd: str | None = None) -> str:
        return subprocess.check_output([PROGRAM, *words], env=environment, cwd=cwd, text=True).strip()

    token = cli("token", "create", f"bench-{time.time_ns()}", "--role", "admin")
    with subprocess.Popen([PROGRAM, "serve", "--port", "0"], env=environment, stdout=subprocess.PIPE) as server:
        try:
            url = server.stdout.readline().decode().split()[-1]
            with httpx.Client(base_url=url, headers={"Authorization": f"Bearer {token}"}, timeout=300) as api:
                api.get(cli("login"))
                cold = milliseconds(partial(api.get, "/experiments/wide"))
                print(f"The experiment's page, first after a start: {cold:.0f} ms\n   median       p95     first")
                wanted = calls(api)
                with ingesting(url, token, folder, rate):
                    for method, path, body in [*(("GET", path, None) for path in wanted.reads), *wanted.writes]:
                        if only in path:
                            repeat(f"{method} {path}", partial(api.request, method, path, json=body))
                    if only in "running":
                        time_running(api)
            if only in "sdk":
                time_sdk(url, token)
            imports = [["import", str(file.absolute()), "--run", f"file-{time.time_ns()}"] for file in files]
            with tempfile.TemporaryDirectory() as scratch:
                for words in (*map(str.split, wanted.commands), *imports):
                    if only in (name := " ".join(["coevolve", *words])):
                        print(f"{milliseconds(partial(cli, *words, cwd=scratch)):9.0f} ms  {name}", flush=True)
        finally:
            server.terminate()
            server.communicate()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ingest", type=int, default=0, metavar="STEPS_PER_SECOND")
    parser.add_argument("--only", default="", metavar="TEXT")
    parser.add_argument("--import", dest="files", type=Path, nargs="+", default=[], metavar="FILE")
    arguments = parser.parse_args()
    main(arguments.folder.absolute(), arguments.ingest, arguments.only, arguments.files)
