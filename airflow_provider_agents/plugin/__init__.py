"""What the API server gains. Every Airflow process loads its plugins, so the page is imported on its first request."""

from typing import Any, ClassVar
from urllib.parse import urlsplit

from airflow.plugins_manager import AirflowPlugin

from airflow_provider_agents import address
from airflow_provider_agents.plugin.middleware import KeepDecisions


class _LazyApp:
    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        from airflow_provider_agents.plugin.app import app

        await app(scope, receive, send)


_ROOT = urlsplit(address.base_url()).path + address.MOUNT
_TAB = address.ROUTE.format(dag_id="{DAG_ID}", run_id="{RUN_ID}", task_id="{TASK_ID}") + "?map_index={MAP_INDEX}"


class AgentsPlugin(AirflowPlugin):
    """The Airflow plugin that adds the Agent tab, the Agents page, and the middleware that keeps answers."""

    name = "agents"
    fastapi_apps: ClassVar[list[Any]] = [{"name": "Agent runs", "app": _LazyApp(), "url_prefix": address.MOUNT}]  # type: ignore[misc]
    fastapi_root_middlewares: ClassVar[list[Any]] = [{"name": "Agent decisions", "middleware": KeepDecisions}]  # type: ignore[misc]
    external_views: ClassVar[list[Any]] = [  # type: ignore[misc]
        {
            "name": "Agent",
            "href": _ROOT + _TAB,
            "destination": "task_instance",
            "url_route": "agent",
        },
        {"name": "Agents", "href": f"{_ROOT}/", "destination": "nav", "url_route": "agents", "nav_top_level": True},
    ]
