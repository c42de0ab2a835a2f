"""What a home holds, read through the API, in the terms that no later version may change."""

from urllib.parse import quote

RUN = ("trajectories", "steps", "tasks", "scored", "mean_reward", "mean_reward_unscored_as_zero", "pass_hat_k")
# These have unfinished jobs in a stored home, so they change as soon as a server starts.
ACTIVE_EXPERIMENTS = ("queued-job", "exited-job")
IMPORTED_RUNS = ("imported-chats", "imported-scores")
COMPARISON_KEYS = ("verdict", "shared_tasks", "mean_difference", "interval", "tasks_fixed", "tasks_broken", "only_in_a")


def every(server, path, key="results"):
    found, url = [], f"/api/v1/{path}"
    while url:
        page = server.get(f"{server.url}{url}")
        found, url = found + page[key], page.get("next")
    return found


def pick(row, *keys):
    return {key: row[key] for key in keys}


def list_stable_rows(server, path, key="experiment"):
    """The rows of the list at `path`, without those whose `key` names one of ACTIVE_EXPERIMENTS."""
    return [row for row in every(server, path) if row[key] not in ACTIVE_EXPERIMENTS]


def scores(server):
    found = {run["run"]: pick(run, *RUN) for run in list_stable_rows(server, "runs")}
    for name in (experiment["name"] for experiment in list_stable_rows(server, "experiments", "name")):
        report = server.get(f"experiments/{name}/report")
        found[f"experiment {name}"] = {
            "baseline": pick(report["baseline"], "test_score", "trials", "scored"),
            "rounds": [pick(each, "number", "harness", "test_score") for each in report["rounds"]],
            "proposals": [pick(each, "summary", "verdict", "evidence", "decision") for each in server.proposals(name)],
        }
    return found


def steps(server, run, key):
    return every(server, f"runs/{run}/trajectories/{quote(key)}", "steps")


def contents(server):
    """With a trajectory of each run whole, and more of the run named `outside`."""
    trajectories = {
        f"{run}/{row['id']}": [pick(row, "task_id", "reward", "tags"), steps(server, run, row["id"])]
        for run in (each["run"] for each in list_stable_rows(server, "runs"))
        for row in server.get(f"runs/{run}/trajectories", limit=4 if run == "outside" else 1)["results"]
    }
    jobs = {str(job["id"]): pick(job, "kind", "state") for job in list_stable_rows(server, "jobs")}
    return {"scores": scores(server), "trajectories": trajectories, "jobs": jobs}


def read_imported_runs(server):
    """The trajectories of IMPORTED_RUNS, the results of searching them, and their comparison."""
    chats, score_table = IMPORTED_RUNS
    trajectories = {
        f"{run}/{row['id']}": [pick(row, "task_id", "reward", "tags"), steps(server, run, row["id"])]
        for run in IMPORTED_RUNS
        for row in every(server, f"runs/{run}/trajectories")
    }
    searches = {
        query: [row["task_id"] for row in server.get(f"runs/{chats}/trajectories", q=query)["results"]]
        for query in ("parcel", "RESUME", '"order 3"', "包裹", "absent")
    }
    comparison = pick(server.get(f"runs/{chats}/compare/{score_table}"), *COMPARISON_KEYS)
    return {"trajectories": trajectories, "searches": searches, "comparison": comparison}
