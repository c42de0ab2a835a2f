"""One real round of the demo's experiment for each training method, or for each half over three seeds.

python benchmarks/training/run.py methods FOLDER [--parallel N]
python benchmarks/training/run.py halves FOLDER [--parallel N]

It prints a JSON line for each round. Run again on the same folder, it skips what is done.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

DEMO = Path(__file__).resolve().parents[2] / "fixtures" / "demo"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
METHODS = ("rejection", "supervised", "grpo", "care", "trajectory-aware", "mira", "cold-start", "cross-harness-grpo")
EXPERIMENT = """
name = "{name}"
tasks = "{demo}/tasks.jsonl"
harness = "{harness}"
model = "{model}"
rounds = {rounds}
seed = {seed}
[rollout]
function = "jobs:solve"
concurrency = 80
deterministic = true
options = {{ environment = "phone", temperature = 0.7 }}
[gate]
smoke_tasks = 4
allowed_regressions = 6
[evolve]
enabled = {evolve}
function = "coevolve.agent.evolver:propose"
collect = {{ tasks = 39, repeats = 1 }}
candidates = 3
digest_tokens = 60_000
"""
TRAIN = """
[train]
function = "jobs:{function}"
method = "{method}"
collect = {{ tasks = {tasks}, repeats = {repeats} }}
[train.options]
epochs = 10
max_tokens = 12_000
batch_size = {batch}
learning_rate = {rate}
layers = 18
balance = "skill"
"""


def train_table(method: str, tasks: int, repeats: int) -> str:
    imitates = method in ("rejection", "cold-start", "supervised")
    return TRAIN.format(
        function="train_on_scripts" if method == "supervised" else "train",
        method="rejection" if method == "supervised" else method,
        tasks=tasks,
        repeats=repeats,
        batch=6 if imitates else 4,
        rate=1e-3 if imitates else 2e-4,
    )


class Bench:
    def __init__(self, folder: Path, parallel_count: int) -> None:
        self.folder = folder
        self.executor = ThreadPoolExecutor(parallel_count)
        (folder / "rollouts").mkdir(parents=True, exist_ok=True)

    def cli(self, *arguments: object, check: bool = True) -> str:
        command = [sys.executable, "-m", "coevolve.cli", *map(str, arguments)]
        environment = {**os.environ, "COEVOLVE_HOME": str(self.folder / "home")}
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=check).stdout

    def run(self, name: str, train: str = "", **values: object) -> dict:
        folder = self.folder / name
        if not (folder / "report.json").exists():
            folder.mkdir(exist_ok=True)
            shutil.copy(Path(__file__).with_name("jobs.py"), folder)
            defaults = {"harness": DEMO / "harness", "model": MODEL, "rounds": 1, "seed": 0, "evolve": "true"}
            (folder / "experiment.toml").write_text(
                EXPERIMENT.format(name=name, demo=DEMO, **defaults | values) + train
            )
            self.cli("run", folder, "--auto-approve", "--port", 0, check=False)
            (folder / "report.json").write_text(self.cli("report", name, "--json"))
        return json.loads((folder / "report.json").read_text())

    def methods(self) -> None:
        """Each starts from the harness that round 1 of the demo evolves. Cross-harness GRPO evolves it itself."""
        show("start", self.run("harness-0"))
        self.cli("pull", "harness-0", self.folder / "evolved", "--force")
        # The first method runs alone, so that the others read its rollouts and do not sample their own.
        self.measure_method(METHODS[0])
        list(self.executor.map(self.measure_method, METHODS[1:]))

    def measure_method(self, method: str) -> None:
        evolved = self.folder / "evolved"
        start = {} if method == "cross-harness-grpo" else {"harness": evolved, "evolve": "false"}
        report = self.run(method, train_table(method, 65, 4), **start)
        trained = json.loads((self.folder / method / "trained.json").read_text())
        # Weights that the gate refused are measured too.
        measured = self.run(f"{method}-test", harness=evolved, model=trained["checkpoint"], rounds=0)
        show(method, report, trained=measured["baseline"], training_cpu_seconds=round(trained["cpu_seconds"]))

    def halves(self) -> None:
        list(self.executor.map(self.measure_halves, range(3)))

    def measure_halves(self, seed: int) -> None:
        arms = {
            "harness": ("", "true"),
            "both": (train_table("rejection", 130, 1), "true"),
            "model": (train_table("rejection", 130, 1), "false"),
            "scripts": (train_table("supervised", 1, 1), "false"),
        }
        for arm, (train, evolve) in arms.items():
            show(f"{arm}-{seed}", self.run(f"{arm}-{seed}", train, seed=seed, evolve=evolve))


def show(name: str, report: dict, **more: object) -> None:
    (last,) = report["rounds"]
    verdicts = [proposal["verdict"] for proposal in last["proposals"]]
    line = {"name": name, "status": report["status"], "reason": report["reason"], "verdicts": verdicts}
    print(json.dumps(line | {"in_force": last["cells"]["both"], **more}), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["methods", "halves"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--parallel", type=int, default=1, help="how many experiments run at once")
    arguments = parser.parse_args()
    bench = Bench(arguments.folder.absolute(), arguments.parallel)
    try:
        getattr(bench, arguments.table)()
    finally:
        bench.cli("stop", check=False)
