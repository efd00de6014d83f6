"""What names a task instance, and where its run page is. Every Airflow process loads this."""

from typing import Any
from urllib.parse import quote

from airflow.sdk import conf

IDENTITY = ("dag_id", "run_id", "task_id", "map_index")
MOUNT = "/agents"
ROUTE = "/dags/{dag_id}/runs/{run_id}/tasks/{task_id}"


def identity(ti: Any) -> dict[str, Any]:
    found = {name: getattr(ti, name) for name in IDENTITY}
    return found | {"map_index": -1} if ti.map_index is None else found


def title(ti: Any) -> str:
    index = f"[{ti.map_index}]" if ti.map_index >= 0 else ""
    return f"{ti.dag_id}.{ti.task_id}{index} in {ti.run_id}"


def base_url() -> str:
    return (conf.get("api", "base_url", fallback="") or "").rstrip("/")


def page_path(ti: Any) -> str:
    return MOUNT + ROUTE.format(**{name: quote(getattr(ti, name), safe="") for name in ("dag_id", "run_id", "task_id")})


def page_url(ti: Any) -> str:
    return base_url() + page_link(ti)


def page_link(ti: Any) -> str:
    return page_path(ti) + ("" if ti.map_index in (None, -1) else f"?map_index={ti.map_index}")
