"""The link from a task instance to its run page."""

from typing import Any

from airflow.sdk import BaseOperatorLink

from airflow_provider_agents import address


class AgentRunLink(BaseOperatorLink):
    """The "Agent run" button of a task instance."""

    name = "Agent run"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return address.page_url(ti_key)
