"""Where the run page is. Every Airflow process loads this."""

from airflow.sdk import conf

MOUNT = "/agents"
ROUTE = "/dags/{dag_id}/runs/{run_id}/tasks/{task_id}"


def base_url() -> str:
    return (conf.get("api", "base_url", fallback="") or "").rstrip("/")
