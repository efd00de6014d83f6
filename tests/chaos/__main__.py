"""Injects faults into agent tasks on a real cluster, and prints what came of them. `short` is the form for CI."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import boto3
import httpx

from airflow_provider_agents.compat.running import SETTLE
from tests.chaos import faults, model
from tests.chaos.cluster import Cluster
from tests.support.airflow import until

MUST_BE_ZERO = ("Wrong results", "Finished steps repeated", "Questions asked twice", "Sandboxes left")


class Run:
    def __init__(self, cluster, dag_id, **conf):
        self.cluster, self.path = cluster, f"/dags/{dag_id}/dagRuns/{dag_id}"
        self.answers = Counter()
        until(lambda: cluster.client.get(f"/api/v2/dags/{dag_id}").is_success, f"the Dag {dag_id}")
        cluster.api("POST", f"/dags/{dag_id}/dagRuns", dag_run_id=dag_id, logical_date=None, conf=conf)

    def get(self, path):
        return self.cluster.client.get(f"/api/v2{self.path}{path}").raise_for_status().json()

    def tasks(self):
        pages = (self.get(f"/taskInstances?task_id=work&limit=100&offset={n}&order_by=map_index") for n in (0, 100))
        return [ti for page in pages for ti in page["task_instances"]]

    def output(self, index):
        with suppress(httpx.HTTPStatusError):
            return self.get(f"/taskInstances/work/xcomEntries/return_value?map_index={index}")["value"]

    def review_until_it_ends(self, choose):
        """Be the reviewer, who answers whatever is open once the task has had time to park."""
        seen = {}

        def ended():
            time.sleep(2)
            self.cluster.check()
            with suppress(httpx.HTTPError):  # The API server is being restarted.
                for ti in self.tasks():
                    if ti["state"] != "awaiting_input":
                        seen.pop(ti["map_index"], None)
                    elif datetime.now(UTC) > seen.setdefault(ti["map_index"], datetime.now(UTC)) + SETTLE:
                        del seen[ti["map_index"]]
                        self.answer(ti["map_index"], choose)
                return self.get("")["state"] in ("success", "failed")

        until(ended, "the Dag run", seconds=3000)

    def answer(self, index, choose):
        question = self.get(f"/taskInstances/work/state-store/agents/question?map_index={index}")["value"]
        form = {"chosen_options": [choose(question)], "params_input": {"code": question["code"], "comment": "More."}}
        url = f"/api/v2{self.path}/taskInstances/work/{index}/hitlDetails"
        self.cluster.client.patch(url, json=form).raise_for_status()
        self.answers[index, question["subject"]] += 1


def fault_run(cluster, dag_id, planned, tasks):
    (board := faults.Board(dag_id)).begin(planned)
    run = Run(cluster, dag_id, tasks=tasks)
    run.review_until_it_ends(lambda asked: "Request changes" if "output 1" in asked["subject"] else "Approve")
    began, finished, figures = set(), set(), Counter()
    for task, event, what in board.events():
        if event == "began":
            figures["Finished steps repeated"] += (task, what) in finished
            figures["Steps in flight that ran again"] += (task, what) in began - finished
            began.add((task, what))
        elif event == "finished":
            finished.add((task, what))
    s3 = boto3.client("s3", "us-east-1", endpoint_url=cluster.s3, aws_access_key_id="a", aws_secret_access_key="b")

    def is_right(ti):
        index = ti["map_index"]
        if ti["state"] != "success" or run.output(index) != model.expected(index):
            return False
        return s3.get_object(Bucket="chaos", Key=f"exports/{dag_id}/{index}")["Body"].read().decode() == model.LOG

    instances = run.tasks()
    return {
        "Tasks": len(instances),
        "Faults planned": len(planned),
        "Faults injected": sum(event == "fault" for _, event, _ in board.events()),
        "Tries": sum(ti["try_number"] for ti in instances),
        "Wrong results": tasks - sum(map(is_right, instances)),
        "Finished steps repeated": figures["Finished steps repeated"],
        "Questions asked twice": sum(count > 1 for count in run.answers.values()),
        "Sandboxes left": len(cluster.sandboxes()),
        "Steps in flight that ran again": figures["Steps in flight that ran again"],
    }


def crowd(cluster):
    run = Run(cluster, "crowd")

    def states():
        time.sleep(5)
        found = Counter(ti["state"] for ti in run.tasks())
        return found.keys() <= {"success", "failed", "awaiting_input"} and found

    held = until(states, "200 tasks to end or wait", seconds=3000)
    slots = cluster.api("GET", "/pools/default_pool")["occupied_slots"]
    run.review_until_it_ends(lambda asked: "Approve")
    right = sum(run.output(n) == f"Task {n}." for n in range(200))
    print(
        f"\nOf 200 mapped tasks, {held['awaiting_input']} waited for a person, in {slots} slots. {right} ended right."
    )
    return (held["awaiting_input"], slots, right) == (50, 0, 200)


def main(folder, short, seed):
    os.environ["CHAOS_FOLDER"] = str(folder)
    with Cluster(folder).running() as cluster:
        rounds, tasks = (1, 6) if short else (3, 18)
        runs = {"durable=True": fault_run(cluster, "chaos", faults.plan(seed, rounds, tasks), tasks)}
        struck = [{"task": 0, "phase": "after execute", "signal": "SIGKILL", "at": 1}]
        runs["durable=False"] = fault_run(cluster, "control", *((struck, 1) if short else (faults.plan(seed, 1, 6), 6)))
        print(f"| Seed {seed} | {' | '.join(runs)} |", "|---|---|---|", sep="\n")
        for name in (ours := runs["durable=True"]):
            print(f"| {name} | {' | '.join(str(run[name]) for run in runs.values())} |", flush=True)
        kept = not any(ours[name] for name in MUST_BE_ZERO) and ours["Faults injected"] == ours["Faults planned"]
        return kept and runs["durable=False"]["Finished steps repeated"] > 0 and (short or crowd(cluster))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the cluster is stopped.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("form", nargs="?", choices=["short"])
    parser.add_argument("--seed", type=int, default=1)
    args, folder = parser.parse_args(), Path(tempfile.mkdtemp(prefix="agents-chaos-"))
    print(f"Logs are in {folder}, which stays if the run fails.", file=sys.stderr)
    if not main(folder, args.form == "short", args.seed):
        sys.exit("The promise was not kept, or the check did not show that it can fail.")
    shutil.rmtree(folder)
