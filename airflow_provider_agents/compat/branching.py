"""Skipping the tasks that a branch did not pick."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from airflow.sdk.bases.skipmixin import XCOM_SKIPMIXIN_FOLLOWED, XCOM_SKIPMIXIN_KEY, SkipMixin
from airflow.sdk.exceptions import AirflowSkipException

from airflow_provider_agents.compat.running import AIRFLOW


def follow(branch: Any, ti: Any, chosen: list[str]) -> None:
    gate_mapped_group(branch)  # `dag.test()` runs tasks that no Dag bag has prepared.
    SkipMixin().skip_all_except(ti, chosen)


def gate_mapped_group(branch: Any) -> None:
    """Airflow 3.3 ignores a branch inside a mapped group, so there each task after it checks for itself."""
    if AIRFLOW >= (3, 4) or branch.get_closest_mapped_task_group() is None:
        return
    for task in branch.downstream_list:
        if task.is_teardown:
            continue
        if not isinstance(task._pre_execute_hook, _Gate):
            task._pre_execute_hook = _Gate(set(), task._pre_execute_hook)
            if task.inherits_from_empty_operator:  # Without a callback it would succeed and never reach a worker.
                task.on_execute_callback = [*task.on_execute_callback, id]
        task._pre_execute_hook.branches.add(branch.task_id)


@dataclass
class _Gate:
    branches: set[str]
    then: Any

    def __call__(self, context: Any) -> None:
        ti = context["ti"]
        for branch in self.branches:
            decision = ti.xcom_pull(branch, key=XCOM_SKIPMIXIN_KEY, map_indexes=ti.map_index)
            if decision and ti.task_id not in decision[XCOM_SKIPMIXIN_FOLLOWED]:
                raise AirflowSkipException(f"{branch} did not pick this task.")
        if self.then:
            self.then(context)
