"""The template context of a task that a test runs, and the XComs of the tasks before it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from types import SimpleNamespace
from typing import Any

import pendulum

from airflow_provider_agents.compat.templates import accessors
from airflow_provider_agents.compat.xcom import stored_form
from airflow_provider_agents.recordings.recording import RUN_TIMES, Inputs, XCom

RETURN_VALUE = "return_value"
_ABSENT: Any = object()


class Upstream:
    """The XComs of other tasks, by task id, key and map index.

    :param load: Makes a value from how a recording stores it. Without it, they are the values themselves.
    """

    def __init__(
        self, values: Mapping[tuple[str, str, int], Any] | None = None, load: Callable[[Any], Any] | None = None
    ) -> None:
        self.values = dict(values or {})
        self.are_stored = load is not None
        self._load = load or (lambda value: value)
        self._by_key: dict[tuple[str, str], dict[int, Any]] = {}
        for (task_id, key, index), value in sorted(self.values.items(), key=lambda item: item[0]):
            self._by_key.setdefault((task_id, key), {})[index] = value

    @classmethod
    def of(cls, given: Mapping[Any, Any]) -> Upstream:
        """Read `run_task`'s argument."""
        names = (name if isinstance(name, tuple) else (name, RETURN_VALUE) for name in given)
        return cls({(task_id, key, -1): value for (task_id, key), value in zip(names, given.values(), strict=True)})

    def pull(self, task_ids: str | Iterable[str] | None, key: str, map_index: Any, default: Any) -> Any:
        if task_ids is None:
            task_ids = next((task_id for task_id, name in self._by_key if name == key), "")
        if not isinstance(task_ids, str):
            return [self.pull(task_id, key, map_index, default) for task_id in task_ids]
        if (found := self._by_key.get((task_ids, key))) is None:
            whole = self._by_key.get((task_ids, RETURN_VALUE), {}).get(-1)  # As with multiple_outputs=True.
            return self._load(whole[key]) if isinstance(whole, dict) and key in whole else default
        if -1 in found:
            return self._load(found[-1])
        if isinstance(map_index, int):
            return self._load(found[map_index]) if map_index in found else default
        return [self._load(value) for index, value in found.items() if map_index is None or index in map_index]

    def argument(self, source: Any, key: str, task: Any, map_index: int) -> Any:
        """Return what another task's output comes to as an argument of `task`."""
        group = source.get_closest_mapped_task_group()
        is_beside = group is not None and not source.is_mapped and group is task.get_closest_mapped_task_group()
        value = self.pull(source.task_id, key, map_index if is_beside else None, _ABSENT)
        if value is _ABSENT:
            name = source.task_id if key == RETURN_VALUE else (source.task_id, key)
            raise LookupError(f"The task takes an output of {source.task_id!r}. Give it: upstream={{{name!r}: ...}}.")
        return value


def template_context(task: Any, run_id: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return what Airflow would give the task's templates, as far as it follows from `given`."""
    times = {name: given[name] for name in RUN_TIMES if isinstance(given.get(name), datetime)}
    with suppress(KeyError, ValueError):
        times.setdefault("logical_date", pendulum.instance(datetime.fromisoformat(str(given["ds"]))))
    context: dict[str, Any] = {"task": task, "run_id": run_id, **accessors()}
    if moment := times.get("logical_date"):
        context |= {"ds": f"{moment:%Y-%m-%d}", "ds_nodash": f"{moment:%Y%m%d}", "ts": moment.isoformat()}
        context |= {"ts_nodash": f"{moment:%Y%m%dT%H%M%S}", "ts_nodash_with_tz": f"{moment:%Y%m%dT%H%M%S%z}"}
        context |= dict.fromkeys(("data_interval_start", "data_interval_end"), moment)
    conf = dict(given.get("params") or {})
    ids = {"dag_id": task.dag_id, "run_id": given.get("run_id", run_id), "run_type": given.get("run_type", "manual")}
    context["dag_run"] = SimpleNamespace(**ids, conf=conf, **dict.fromkeys(RUN_TIMES) | times)
    context["dag"] = task.get_dag()
    context |= {**times, **given}
    defaults = {**(context["dag"].params.dump() if context["dag"] else {}), **task.params.dump()}
    return context | {"params": defaults | dict(getattr(context["dag_run"], "conf", None) or {}) | conf}


def as_inputs(given: Mapping[str, Any], upstream: Upstream) -> Inputs:
    """Return what of a test's context and XComs is data."""
    inputs = Inputs(context={}, upstream=[])
    for name, value in given.items():
        with suppress(TypeError):
            is_time = name in RUN_TIMES and isinstance(value, datetime)
            inputs.context[name] = value.isoformat() if is_time else stored_form(value)
    for (task_id, key, index), value in upstream.values.items():
        stored = value if upstream.are_stored else stored_form(value)
        inputs.upstream.append(XCom(task_id=task_id, key=key, map_index=index, value=stored))
    return inputs


def with_times(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Return a recording's context with its times as Airflow gives them."""
    context = dict(recorded)
    for name in context.keys() & RUN_TIMES:
        try:
            moment = datetime.fromisoformat(context[name])
        except (TypeError, ValueError):
            continue  # A test may have given anything.
        context[name] = pendulum.instance(moment) if moment.tzinfo else moment
    return context
